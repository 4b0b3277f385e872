// The Adam update, free of anything that ties it to the host. `Value` is a float or a vector of floats.
#pragma once

#include <math.h>
#include <stdint.h>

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
  float lerp_weight;
  float beta2;
  float one_minus_beta2;
  float inverse_sqrt_correction2;
  float eps;
  float step_size;
  uint32_t step;  // seeds the rounding of compact moments
  // Decided here, since comparing floats in the loop competes with its arithmetic.
  bool scales_grad;
  bool has_l2_decay;
  bool lerps_from_grad;
};

template <class Value>
struct AdamState {
  Value master, exp_avg, exp_avg_sq;
};

TS_INLINE AdamRule make_adam_rule(const AdamOptions& options) {
  AdamRule rule;
  rule.grad_scale = options.maximize ? -options.grad_scale : options.grad_scale;
  rule.l2_decay = options.decoupled ? 0 : options.weight_decay;
  rule.weight_factor = options.decoupled ? 1 - options.lr * options.weight_decay : 1;
  // Like torch.lerp, start from the nearer end, so that the result is exact at both.
  const float one_minus_beta1 = 1 - options.beta1;
  rule.lerps_from_grad = one_minus_beta1 >= 0.5f;
  rule.lerp_weight = rule.lerps_from_grad ? one_minus_beta1 - 1 : one_minus_beta1;
  rule.beta2 = options.beta2;
  rule.one_minus_beta2 = 1 - options.beta2;
  rule.inverse_sqrt_correction2 = 1 / sqrt(1 - pow(options.beta2, options.step));
  rule.eps = options.eps;
  rule.step_size = options.lr / (1 - pow(options.beta1, options.step));
  rule.step = fmin(options.step, double{UINT32_MAX});
  rule.scales_grad = rule.grad_scale != 1;
  rule.has_l2_decay = rule.l2_decay != 0;
  return rule;
}

// `Math` supplies `square_root`, and `round` to the gradient's dtype: the scaled gradient is what
// `grad.mul_(scale)` would leave.
template <class Math, class Value>
TS_INLINE AdamState<Value> adam_update(const AdamRule& rule, AdamState<Value> old, Value grad) {
  if (rule.scales_grad) grad = Math::round(grad * rule.grad_scale);
  if (rule.has_l2_decay) grad += rule.l2_decay * old.master;
  const Value exp_avg = (rule.lerps_from_grad ? grad : old.exp_avg) + rule.lerp_weight * (grad - old.exp_avg);
  const Value exp_avg_sq = old.exp_avg_sq * rule.beta2 + rule.one_minus_beta2 * grad * grad;
  const Value denominator = Math::square_root(exp_avg_sq) * rule.inverse_sqrt_correction2 + rule.eps;
  return {old.master * rule.weight_factor - rule.step_size * exp_avg / denominator, exp_avg, exp_avg_sq};
}

}  // namespace ts
