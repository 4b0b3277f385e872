// Compiled once per instruction set, with TS_KERNELS naming the table. The loops are plain C++ that the
// compiler vectorises, so every build does the same operations in the same order.
// See Note [One copy per instruction set] before including or calling anything new.
#include "host/kernels.h"

#include "adam_rule.h"
#include "formats.h"

namespace ts {
namespace {

// What an update does with the 16-bit weight.
enum class Weight { kNone, kWrite, kAdoptAndWrite };

template <class Format, Weight kWeight, class Stored = typename Format::Stored>
void adamw_loop(float* __restrict master, float* __restrict exp_avg, float* __restrict exp_avg_sq,
                const Stored* __restrict grad, Stored* __restrict weight, const AdamRule rule, int64_t begin,
                int64_t end) {
  constexpr Format format;
  for (int64_t i = begin; i < end; ++i) {
    AdamElement element{master[i], exp_avg[i], exp_avg_sq[i]};
    if constexpr (kWeight == Weight::kAdoptAndWrite) {
      element.master = adopt_weight(format, element.master, weight[i]);
    }
    element = adam_update(format, rule, element, widen(format, grad[i]));
    master[i] = narrow(Float32{}, element.master);
    exp_avg[i] = narrow(Float32{}, element.exp_avg);
    exp_avg_sq[i] = narrow(Float32{}, element.exp_avg_sq);
    if constexpr (kWeight != Weight::kNone) weight[i] = narrow(format, element.master);
  }
}

template <class Format, Weight kWeight>
void adamw_as(const AdamItem& item, int64_t begin, int64_t end) {
  using Stored = typename Format::Stored;
  adamw_loop<Format, kWeight>(item.master, item.exp_avg, item.exp_avg_sq,
                              static_cast<const Stored*>(item.grad), static_cast<Stored*>(item.weight),
                              item.rule, begin, end);
}

void adamw(const AdamItem& item, bool adopt, int64_t begin, int64_t end) {
  switch (item.dtype) {
    case Dtype::kFloat32:
      return adamw_as<Float32, Weight::kNone>(item, begin, end);
    case Dtype::kBFloat16:
      return adopt ? adamw_as<BFloat16, Weight::kAdoptAndWrite>(item, begin, end)
                   : adamw_as<BFloat16, Weight::kWrite>(item, begin, end);
    case Dtype::kFloat16:
      return adopt ? adamw_as<Float16, Weight::kAdoptAndWrite>(item, begin, end)
                   : adamw_as<Float16, Weight::kWrite>(item, begin, end);
  }
}

// Element i goes to lane i % kLanes whatever the vector width, which fixes the order of the additions.
constexpr int kLanes = 32;

template <class Element>
double sum_of_squares(int64_t begin, int64_t end, Element element) {
  double lanes[kLanes] = {};
  const auto add_row = [&](int64_t start, int64_t count) {
    for (int64_t lane = 0; lane < count; ++lane) {
      const double value = element(start + lane);
      lanes[lane] += value * value;
    }
  };
  for (; end - begin >= kLanes; begin += kLanes) add_row(begin, kLanes);
  add_row(begin, end - begin);
  double sum = 0;
  for (const double lane : lanes) sum += lane;
  return sum;
}

template <class Format, class Stored = typename Format::Stored>
double squared_norm_loop(Format format, const Stored* values, int64_t begin, int64_t end) {
  return sum_of_squares(begin, end, [=](int64_t i) { return widen(format, values[i]); });
}

template <class Format, class Stored = typename Format::Stored>
void accumulate_loop(Format format, Stored* __restrict total, const Stored* __restrict addend, float scale,
                     int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    total[i] = narrow(format, round_to(format, widen(format, total[i]) * scale) + widen(format, addend[i]));
  }
}

template <class Function>
auto with_format(Dtype dtype, Function function) {
  if (dtype == Dtype::kBFloat16) return function(BFloat16{});
  if (dtype == Dtype::kFloat16) return function(Float16{});
  return function(Float32{});
}

double squared_norm(Dtype dtype, const void* values, int64_t begin, int64_t end) {
  return with_format(dtype, [=](auto format) {
    using Stored = typename decltype(format)::Stored;
    return squared_norm_loop(format, static_cast<const Stored*>(values), begin, end);
  });
}

double accumulate(Dtype dtype, void* total, const void* addend, float scale, int64_t begin, int64_t end) {
  with_format(dtype, [=](auto format) {
    using Stored = typename decltype(format)::Stored;
    accumulate_loop(format, static_cast<Stored*>(total), static_cast<const Stored*>(addend), scale, begin,
                    end);
  });
  // A range is one chunk, which is still in the cache.
  return squared_norm(dtype, total, begin, end);
}

}  // namespace

const Kernels TS_KERNELS = {adamw, accumulate, squared_norm};

}  // namespace ts
