// The score pipeline (common/scores.h) as its operands move: the tangents of the logits, and those
// of the gradients on the way back.
#pragma once

#include "common/scores.h"
#include "second/stats.h"

namespace sdpa {

// A score_mod's captures, and after them their tangents (trace/tangents.py).
template <int kCaptures, class Places = ScoreCaptures>
struct MovingCaptures {
  Captures<Places> captures;
  const Tensor& tangents;

  template <class T>
  DEVICE const T* data(int n) const {
    if (n < kCaptures) return captures.template data<T>(n);
    return captures.batch.template at<const T>(tangents) + Places::start(n - kCaptures);
  }
};

// A thread's scores in 16 columns of a strip. C has the fields of SweepConfig.
template <class C>
class MovingScores {
 public:
  static constexpr int kCount = 8;
  using Site = ScoreSite<C::kOwnsKeys>;

  // `moves` has the operands' tangents. The other arguments are the dot products' and theirs.
  DEVICE MovingScores(const Site& site, const Visibility& visibility, const auto& moves,
                      const Scores& rules, float scale_tangent, const float* dots,
                      const float* dot_tangents)
      : rules_(rules),
        mod_site_(site.call, site.batch, site.fragment),
        captures_{{site.call, site.batch}, moves.float_captures} {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = dots[i];
    rules.apply<Auxiliary::kModInput>(values_, site, BiasReader(site, visibility), mod_inputs_);
    BiasReader bias_tangent(site, visibility, moves.bias);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float moved = dot_tangents[i] * rules.scale;
      if constexpr (C::kScaleTangent) moved = fmaf(dots[i], scale_tangent, moved);
      if constexpr (kSoftCap) {
        float squashed = Scores::tanh(dots[i] * rules.over_cap);
        float slope = fmaf(-squashed, squashed, 1);
        moved *= slope;
        cap_slopes_[i] = {slope, squashed * moved * (-2 * ptx::reciprocal(rules.cap))};
      }
      if constexpr (C::kBiasTangent) moved += bias_tangent(i);
      input_tangents_[i] = moved;
    }
  }

  DEVICE float logit(int i) const { return __fmul_rn(values_[i], rules_.unit); }

  DEVICE float logit_tangent(int i) const {
    if constexpr (kScoreMod) {
      return at(i, [&](auto... x) { return score_mod_tangent(x..., input_tangents_[i]); });
    } else {
      return input_tangents_[i];
    }
  }

  // From the gradient of a logit to that of the score which the bias was added to.
  DEVICE Dual before_mod(int i, Dual gradient) const {
    if constexpr (kScoreMod) {
      return at(i, [&](auto... x) -> Dual {
        float slope;
        score_mod(x..., slope);
        return {
            gradient.value * slope,
            score_mod_gradient_tangent(x..., input_tangents_[i], gradient.value, gradient.tangent)};
      });
    } else {
      return gradient;
    }
  }

  // And from there to that of the scaled dot product.
  DEVICE Dual before_cap(int i, Dual gradient) const {
    if constexpr (!kSoftCap) return gradient;
    Dual slope = cap_slopes_[i];
    return {gradient.value * slope.value,
            fmaf(gradient.tangent, slope.value, gradient.value * slope.tangent)};
  }

  // Calls `add(site, capture, index, change)` for each load that has a gradient.
  DEVICE void to_captures(int i, Dual gradient, auto add) const {
    at(i, [&](auto... x) {
      score_mod_capture_tangents(x..., input_tangents_[i], gradient.value, gradient.tangent, add);
    });
  }

 private:
  // Calls `function` with the score_mod's arguments for value i.
  DEVICE auto at(int i, auto function) const {
    int r = row_of(i), slot = slot_of(i);
    return function(captures_, mod_inputs_[i], mod_site_.b, mod_site_.h[r], mod_site_.q(r, slot),
                    mod_site_.kv(r, slot));
  }

  Scores rules_;
  ModSite<C::kOwnsKeys, 1> mod_site_;
  MovingCaptures<C::kScoreCaptures> captures_;
  float values_[kCount], mod_inputs_[kCount], input_tangents_[kCount];
  Dual cap_slopes_[kCount];
};

}  // namespace sdpa
