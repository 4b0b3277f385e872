// The Adam update of one element, free of anything that ties it to the host.
#pragma once

#include <math.h>

#include "formats.h"
#include "inline.h"

namespace ts {

struct AdamOptions {
  double lr, beta1, beta2, eps, weight_decay;
  double step;  // counts the step being taken, so it starts at 1
  double grad_scale;
  bool maximize;
  bool decoupled;  // AdamW's decay of the weight; otherwise Adam's L2 term in the gradient
};

// The scalars of one step, worked out in double and rounded once, as torch does.
struct AdamRule {
  float grad_scale;  // negated to maximize
  float l2_decay;
  float weight_factor;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float inverse_sqrt_correction2;
  float eps;
  float step_size;
};

struct AdamElement {
  float master, exp_avg, exp_avg_sq;
};

TS_INLINE AdamRule make_adam_rule(const AdamOptions& options) {
  AdamRule rule;
  rule.grad_scale = options.maximize ? -options.grad_scale : options.grad_scale;
  rule.l2_decay = options.decoupled ? 0 : options.weight_decay;
  rule.weight_factor = options.decoupled ? 1 - options.lr * options.weight_decay : 1;
  rule.one_minus_beta1 = 1 - options.beta1;
  rule.beta2 = options.beta2;
  rule.one_minus_beta2 = 1 - options.beta2;
  rule.inverse_sqrt_correction2 = 1 / sqrt(1 - pow(options.beta2, options.step));
  rule.eps = options.eps;
  rule.step_size = options.lr / (1 - pow(options.beta1, options.step));
  return rule;
}

// torch.lerp, which starts from the nearer end and so is exact at both.
TS_INLINE float interpolate(float start, float end, float weight) {
  const bool near_start = weight < 0.5f;
  return (near_start ? start : end) + (near_start ? weight : weight - 1) * (end - start);
}

// `Format` is the gradient's: the scaled gradient is rounded to it, as `grad.mul_(scale)` would leave it.
template <class Format>
TS_INLINE AdamElement adam_update(Format format, const AdamRule& rule, AdamElement old, float raw_grad) {
  const float scaled = round_to(format, raw_grad * rule.grad_scale);
  // Without the test, an infinite weight times no decay would put a NaN in the moments.
  const float grad = rule.l2_decay != 0 ? scaled + rule.l2_decay * old.master : scaled;
  const float exp_avg = interpolate(old.exp_avg, grad, rule.one_minus_beta1);
  const float exp_avg_sq = old.exp_avg_sq * rule.beta2 + rule.one_minus_beta2 * grad * grad;
  const float denominator = sqrtf(exp_avg_sq) * rule.inverse_sqrt_correction2 + rule.eps;
  return {old.master * rule.weight_factor - rule.step_size * exp_avg / denominator, exp_avg, exp_avg_sq};
}

// The master to update: the weight itself, if somebody changed it since it was rounded from `master`.
template <class Format>
TS_INLINE float adopt_weight(Format format, float master, typename Format::Packed weight) {
  return narrow(format, master) == weight ? master : widen(format, weight);
}

}  // namespace ts
