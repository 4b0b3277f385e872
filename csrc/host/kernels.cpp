// Compiled once per instruction set, with TS_KERNELS naming the table. Every build does the same IEEE
// operations on each element, in the same order.
// See Note [One copy per instruction set] before including or calling anything new.
#include "host/kernels.h"

#include "adam_rule.h"
#include "host/formats.h"
#include "host/simd.h"

namespace ts {
namespace {

// The loops advance by a block: one cache line of 16-bit elements, and two of floats.
constexpr int kBlock = 32;
constexpr int kVectors = kBlock / kWidth;

// Elements ahead. The arithmetic fills the reorder window, which keeps the core from reading ahead itself.
constexpr int kPrefetchDistance = 128;
constexpr int kCacheLine = 64;

template <class Stored>
TS_INLINE void prefetch(const Stored* block) {
  // An integer, since the address may lie past the end of the buffer. That is harmless in a prefetch.
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + kPrefetchDistance * sizeof(Stored);
  for (size_t offset = 0; offset < kBlock * sizeof(Stored); offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset));
  }
}

// The elements after the last whole block, padded with zeros to one, so that the same code serves them.
template <class Stored>
class Tail {
 public:
  Tail(const Stored* source, int64_t size) : bytes_(size * sizeof(Stored)) { memcpy(block, source, bytes_); }
  void copy_to(Stored* target) const { memcpy(target, block, bytes_); }

  Stored block[kBlock] = {};

 private:
  size_t bytes_;
};

template <class Function>
auto with_format(Dtype dtype, Function function) {
  if (dtype == Dtype::kBFloat16) return function(BFloat16{});
  if (dtype == Dtype::kFloat16) return function(Float16{});
  return function(Float32{});
}

// A float32 master is its own weight.
template <class Format>
constexpr bool kHasWeight = sizeof(typename Format::Stored) < sizeof(float);

template <class Format>
struct VectorMath {
  TS_INLINE Floats round(Floats values) { return round_to(Format{}, values); }
  TS_INLINE Floats square_root(Floats values) { return ts::square_root(values); }
};

// The master to update: the weight itself, where somebody changed it since it was rounded from `master`.
template <class Format>
TS_INLINE Floats adopt_weight(Format format, Floats master, Floats weight) {
  return Bits(round_to(format, master)) == Bits(weight) ? master : weight;
}

// Goes through the block one buffer at a time. Buffers that lie a large power of two apart evict each other
// from the first-level cache, which makes going back and forth between them within a line slow.
template <class Format, class Stored = typename Format::Stored>
TS_INLINE void adamw_block(Format format, const AdamRule& rule, bool adopt, float* master, float* exp_avg,
                           float* exp_avg_sq, const Stored* grad, Stored* weight) {
  AdamState<Floats> state[kVectors];
  for (int v = 0; v < kVectors; ++v) state[v].master = load(Float32{}, master + v * kWidth);
  for (int v = 0; v < kVectors; ++v) state[v].exp_avg = load(Float32{}, exp_avg + v * kWidth);
  for (int v = 0; v < kVectors; ++v) state[v].exp_avg_sq = load(Float32{}, exp_avg_sq + v * kWidth);
  if (kHasWeight<Format> && adopt) {
    for (int v = 0; v < kVectors; ++v)
      state[v].master = adopt_weight(format, state[v].master, load(format, weight + v * kWidth));
  }
  for (int v = 0; v < kVectors; ++v)
    state[v] = adam_update<VectorMath<Format>>(rule, state[v], load(format, grad + v * kWidth));
  for (int v = 0; v < kVectors; ++v) store(Float32{}, exp_avg + v * kWidth, state[v].exp_avg);
  for (int v = 0; v < kVectors; ++v) store(Float32{}, exp_avg_sq + v * kWidth, state[v].exp_avg_sq);
  for (int v = 0; v < kVectors; ++v) store(Float32{}, master + v * kWidth, state[v].master);
  if (kHasWeight<Format>) {
    for (int v = 0; v < kVectors; ++v) store(format, weight + v * kWidth, state[v].master);
  }
}

template <class Format>
void adamw_range(Format format, const AdamItem& item, bool adopt, int64_t i, int64_t end) {
  using Stored = typename Format::Stored;
  // Locals, since the compiler must assume that any store can change `item`.
  const AdamRule rule = item.rule;
  float* const master = item.master;
  float* const exp_avg = item.exp_avg;
  float* const exp_avg_sq = item.exp_avg_sq;
  const auto* const grad = static_cast<const Stored*>(item.grad);
  auto* const weight = static_cast<Stored*>(kHasWeight<Format> ? item.weight : master);

  for (; i + kBlock <= end; i += kBlock) {
    prefetch(master + i);
    prefetch(exp_avg + i);
    prefetch(exp_avg_sq + i);
    prefetch(grad + i);
    if (kHasWeight<Format>) prefetch(weight + i);
    adamw_block(format, rule, adopt, master + i, exp_avg + i, exp_avg_sq + i, grad + i, weight + i);
  }
  if (i == end) return;
  const int64_t size = end - i;
  Tail master_tail(master + i, size), exp_avg_tail(exp_avg + i, size), exp_avg_sq_tail(exp_avg_sq + i, size);
  Tail grad_tail(grad + i, size), weight_tail(weight + i, size);
  adamw_block(format, rule, adopt, master_tail.block, exp_avg_tail.block, exp_avg_sq_tail.block,
              grad_tail.block, weight_tail.block);
  master_tail.copy_to(master + i);
  exp_avg_tail.copy_to(exp_avg + i);
  exp_avg_sq_tail.copy_to(exp_avg_sq + i);
  if (kHasWeight<Format>) weight_tail.copy_to(weight + i);
}

void adamw(const AdamItem& item, bool adopt, int64_t begin, int64_t end) {
  with_format(item.dtype, [&](auto format) { adamw_range(format, item, adopt, begin, end); });
}

// Each position in a block has its own sum whatever the vector width, which fixes the order of additions.
class SumOfSquares {
 public:
  template <class Format>
  void add_block(Format format, const typename Format::Stored* block) {
    for (int v = 0; v < kVectors; ++v) {
      const Doubles values = __builtin_convertvector(load(format, block + v * kWidth), Doubles);
      HalfDoubles halves[2];
      memcpy(halves, &values, sizeof values);
      sums_[2 * v] += halves[0] * halves[0];
      sums_[2 * v + 1] += halves[1] * halves[1];
    }
  }

  double total() const {
    double sums[kBlock], total = 0;
    memcpy(sums, sums_, sizeof sums);
    for (const double sum : sums) total += sum;
    return total;
  }

 private:
  typedef double Doubles __attribute__((vector_size(8 * kWidth)));
  typedef double HalfDoubles __attribute__((vector_size(4 * kWidth)));
  HalfDoubles sums_[2 * kVectors] = {};
};

template <class Format, class Stored = typename Format::Stored>
double squared_norm_range(Format format, const Stored* values, int64_t i, int64_t end) {
  SumOfSquares sum;
  for (; i + kBlock <= end; i += kBlock) {
    prefetch(values + i);
    sum.add_block(format, values + i);
  }
  sum.add_block(format, Tail(values + i, end - i).block);
  return sum.total();
}

double squared_norm(Dtype dtype, const void* values, int64_t begin, int64_t end) {
  return with_format(dtype, [=](auto format) {
    using Stored = typename decltype(format)::Stored;
    return squared_norm_range(format, static_cast<const Stored*>(values), begin, end);
  });
}

template <class Format, class Stored = typename Format::Stored>
TS_INLINE void accumulate_block(Format format, Stored* total, const Stored* addend, float scale) {
  Floats sums[kVectors];
  for (int v = 0; v < kVectors; ++v) sums[v] = load(format, total + v * kWidth);
  if (scale != 1) {
    for (int v = 0; v < kVectors; ++v) sums[v] = round_to(format, sums[v] * scale);
  }
  for (int v = 0; v < kVectors; ++v) sums[v] += load(format, addend + v * kWidth);
  for (int v = 0; v < kVectors; ++v) store(format, total + v * kWidth, sums[v]);
}

template <class Format, class Stored = typename Format::Stored>
double accumulate_range(Format format, Stored* total, const Stored* addend, float scale, int64_t i,
                        int64_t end) {
  SumOfSquares sum;
  for (; i + kBlock <= end; i += kBlock) {
    prefetch(total + i);
    prefetch(addend + i);
    accumulate_block(format, total + i, addend + i, scale);
    sum.add_block(format, total + i);
  }
  Tail tail(total + i, end - i);
  accumulate_block(format, tail.block, Tail(addend + i, end - i).block, scale);
  tail.copy_to(total + i);
  // Padded afresh: a scale that is not finite has turned the old padding into NaNs.
  sum.add_block(format, Tail(total + i, end - i).block);
  return sum.total();
}

double accumulate(Dtype dtype, void* total, const void* addend, float scale, int64_t begin, int64_t end) {
  return with_format(dtype, [=](auto format) {
    using Stored = typename decltype(format)::Stored;
    return accumulate_range(format, static_cast<Stored*>(total), static_cast<const Stored*>(addend), scale,
                            begin, end);
  });
}

}  // namespace

const Kernels TS_KERNELS = {adamw, accumulate, squared_norm};

}  // namespace ts
