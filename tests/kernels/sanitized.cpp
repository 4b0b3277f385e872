// Runs the pool, the host kernels and the emulated CUDA kernels on buffers of exact size, for the
// sanitizers to watch, and compares the two kinds of kernel. Exits with 1 if they differ.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "cuda/exports.h"
#include "host/instruction_sets.h"
#include "host/jobs.h"

using namespace ts;

namespace {

const AdamOptions kOptions{1e-2, 0.9, 0.99, 1e-8, 0.1, 3, 1, false, true};
std::mt19937 generator;

double run(Workers& workers, const std::shared_ptr<Job>& job) {
  workers.submit(job);
  while (!workers.wait_for(*job, std::chrono::milliseconds(50))) {
  }
  return job->value();
}

// Any bits below 1 will do, in each of the formats.
template <class Stored>
std::vector<Stored> random_bits(int64_t size) {
  std::vector<Stored> bits(size);
  for (Stored& each : bits) each = generator() % (Stored{0x3c} << (8 * sizeof(Stored) - 8));
  return bits;
}

template <class Stored>
struct Tensor {
  // Weights and gradients start one element in, like a rank's part of them.
  Tensor(int64_t size, int skip) : size(size), skip(skip) {}
  int64_t size;
  int skip;
  std::vector<Stored> weight = random_bits<Stored>(size + skip), grad = random_bits<Stored>(size + skip);
  std::vector<uint32_t> master = random_bits<uint32_t>(size), exp_avg = random_bits<uint32_t>(size),
                        exp_avg_sq = random_bits<uint32_t>(size);
  bool operator==(const Tensor&) const = default;
};

template <class Stored>
bool kernels_agree(Workers& workers, const Kernels& host, Dtype dtype, bool runs_cuda) {
  constexpr bool kHasMaster = sizeof(Stored) == 2;
  std::vector<Tensor<Stored>> ours;
  for (const int64_t size : {1, 3, 31, 33, 1023, 1024, 1025, 70001}) {
    for (const int skip : {0, 1}) ours.emplace_back(size, skip);
  }
  std::vector<Tensor<Stored>> theirs = ours;
  const double factor = 0.5;
  AdamOptions scaled = kOptions;
  scaled.grad_scale = factor;
  std::vector<AdamItem> items;
  std::vector<TsUpdate> updates;
  for (size_t i = 0; i < ours.size(); ++i) {
    Tensor<Stored>&a = ours[i], &b = theirs[i];
    void* const master = kHasMaster ? static_cast<void*>(a.master.data()) : &a.weight[a.skip];
    items.push_back({static_cast<float*>(master), a.exp_avg.data(), a.exp_avg_sq.data(), &a.grad[a.skip],
                     kHasMaster ? &a.weight[a.skip] : nullptr, dtype, Dtype::kFloat32, a.size, 0,
                     make_adam_rule(scaled)});
    updates.push_back({{&b.weight[b.skip], kHasMaster ? b.master.data() : nullptr, b.exp_avg.data(),
                        b.exp_avg_sq.data(), &b.grad[b.skip]},
                       0,
                       &factor,
                       b.size,
                       kOptions});
  }
  run(workers, adamw_job(host, items, true));
  const Tensor<Stored>& last = ours.back();
  const double squares = run(workers, squared_norm_job(host, dtype, &last.grad[1], last.size));
  std::vector<Stored> total = last.weight;
  run(workers, accumulate_job(host, dtype, &total[1], &last.grad[1], last.size, 0.5f));
  if (!runs_cuda) return true;

  const auto code = static_cast<TsDtype>(dtype);
  ts_adamw(0, nullptr, code, updates.data(), updates.size());
  std::vector<double> workspace(ts_norm_workspace());
  double sum = 0;
  ts_squared_norm(0, nullptr, code, &last.grad[1], last.size, workspace.data(), &sum);
  return ours == theirs && std::abs(sum - squares) <= 1e-12 * squares;
}

void update_compact_moments(Workers& workers, const Kernels& host, int64_t size) {
  const int64_t block_bytes = (size + kBlock - 1) / kBlock * kInt8BlockBytes;
  for (const Dtype moments : {Dtype::kBFloat16, Dtype::kInt8Blocks}) {
    std::vector<float> weight(size, 1), grad(size, 0.25f);
    std::vector<char> first(moments == Dtype::kBFloat16 ? 2 * size : block_bytes), second = first;
    const AdamItem item{weight.data(),   first.data(), second.data(), grad.data(), nullptr,
                        Dtype::kFloat32, moments,      size,          0,           make_adam_rule(kOptions)};
    run(workers, adamw_job(host, {item}, false));
    if (moments == Dtype::kInt8Blocks) {
      host.decode(moments, first.data(), weight.data(), size);
      host.encode(moments, first.data(), weight.data(), size);
    }
  }
}

// Several threads submit at once, and the pool is closed with their last jobs still queued.
void crowd(const Kernels& host) {
  const std::vector<float> values(200000, 1);
  Workers workers(3);
  std::vector<std::jthread> submitters;
  for (int i = 0; i < 3; ++i) {
    submitters.emplace_back([&] {
      for (int j = 0; j < 20; ++j)
        run(workers, squared_norm_job(host, Dtype::kFloat32, values.data(), j * 10000));
      workers.submit(squared_norm_job(host, Dtype::kFloat32, values.data(), values.size()));
    });
  }
}

}  // namespace

int main() {
  Workers workers(3);
  bool agree = true;
  for (const std::string& name : instruction_sets()) {
    const Kernels& host = kernels_for(name);
    const bool runs_cuda = name == "portable";
    agree &= kernels_agree<uint32_t>(workers, host, Dtype::kFloat32, runs_cuda);
    agree &= kernels_agree<uint16_t>(workers, host, Dtype::kBFloat16, runs_cuda);
    agree &= kernels_agree<uint16_t>(workers, host, Dtype::kFloat16, runs_cuda);
    for (const int64_t size : {1, 33, 70001}) update_compact_moments(workers, host, size);
    crowd(host);
  }
  std::puts(agree ? "the kernels agree" : "the kernels differ");
  return !agree;
}
