// Turns a logit into its probability, given the forward pass's logsumexp.
#pragma once

#include "common/scores.h"

namespace sdpa {

// A query's logsumexp, in the two parts that its probabilities need.
struct Normalizer {
  float shift, offset;

  // A row that is not live, or sees nothing, has no weights, even if its logits are NaN.
  static DEVICE Normalizer of(const Call& call, const Batch& batch, int head, int query,
                              bool is_live) {
    auto read = [&](const Tensor& rows) { return __ldg(batch.at<const float>(rows, head, query)); };
    float lse = is_live ? read(call.residual) : -infinity();
    if (lse == -infinity()) return {infinity(), -infinity()};
    return {lse, -read(call.residual_error) * kLog2E};
  }

  DEVICE bool is_empty() const { return shift == infinity(); }

  // The logit is rounded first, as the forward pass does in a far row.
  DEVICE float probability(float logit) const {
    return ptx::exp2(fmaf(fminf(relative_to(logit, shift), 0), kLog2E, offset));
  }

  DEVICE float of_sink(const Call& call, const Batch& batch, int head) const {
    return call.sinks.data ? probability(batch.value_or(call.sinks, 0.f, head)) : 0;
  }
};

}  // namespace sdpa
