// The backward half of the score pipeline, for every backward kernel: from S to P, and with dP on
// to dS. A thread has kCount scores of one block.
#pragma once

#include "common/gradients.h"

namespace sdpa {

// What dS is the gradient of, and whether the kernel needs P too.
enum class Wanted {
  kModResults,    // the score_mod's results, as its captures need
  kBias,          // the scores that the bias was added to
  kProducts,      // the scaled dot products, as dQ and dK need
  kProductsAndP,  // and P, for dV
};

// `stat(which, i)` gives a Stat of value i's query. kFarRows is `has_far_rows`.
template <int kCount, Wanted kWanted, bool kFarRows>
class ScoreGradient {
 public:
  // This needs no scores, so it can run while their matmul does.
  template <bool kTransposed, int kAlignment>
  DEVICE void draw_dropout(const ScoreSite<kTransposed, kAlignment>& site) {
    if constexpr (kDropout) kept_ = kept_by_dropout<kCount>(site);
  }

  // Turns dot products into the forward pass's probabilities, hidden ones too. Unless P is wanted,
  // they are multiplied by the slope at once, which frees its registers.
  template <bool kTransposed, int kAlignment, class Bias, class Stats>
  DEVICE void to_probabilities(float (&values)[kCount], const Scores& scores,
                               const ScoreSite<kTransposed, kAlignment>& site, Bias&& bias,
                               Stats stat) {
    scores.apply<kAuxiliary>(values, site, bias, auxiliary_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float value = values[i];
      if constexpr (kHugeLogits) {
        value = relative_to(value, stat(kShift, i));
      } else if constexpr (kFarRows) {
        float below = fminf(relative_to(__fmul_rn(value, scores.unit), stat(kShift, i)), 0);
        if (stat(kShift, i) != 0) value = below * ptx::reciprocal(scores.unit);
      }
      values[i] = ptx::exp2(fmaf(value, Scores::scale_log2_of(site.call), stat(kOffset, i)));
      if constexpr (kSlopeComesFirst) values[i] = with_slope(values[i], auxiliary_[i]);
    }
  }

  // Turns dP into dS in place. `gain` is `score_gradient_gain`.
  template <class Stats>
  DEVICE void to_gradients(float (&dp)[kCount], const float (&p)[kCount], const Call& call,
                           Stats stat, float gain) const {
    drop(dp);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float factor = weight(p, i);
      float centred = (kDropout ? dp[i] * call.dropout_gain : dp[i]) - stat(kDelta, i);
      dp[i] = with_gain(factor * centred, gain);
    }
  }

  // What multiplies dP less delta: the probability, times its slope.
  DEVICE float weight(const float (&p)[kCount], int i) const {
    return kHasSlope && kWanted == Wanted::kProductsAndP ? with_slope(p[i], auxiliary_[i]) : p[i];
  }

  // Applies dropout, without its gain.
  DEVICE void drop(float (&values)[kCount]) const {
    if constexpr (kDropout) kept_.fill_unset(values, 0);
  }

  // With kModResults, the score that the score_mod got.
  DEVICE float mod_input(int i) const { return auxiliary_[i]; }

 private:
  static constexpr Auxiliary kAuxiliary = kWanted == Wanted::kModResults ? Auxiliary::kModInput
                                          : kWanted == Wanted::kBias     ? Auxiliary::kBiasSlope
                                                                         : Auxiliary::kSlope;
  static constexpr bool kSlopeComesFirst =
      kWanted == Wanted::kProducts ? kHasSlope : kWanted == Wanted::kBias && kScoreModHasSlope;

  Bits<kCount> kept_;
  float auxiliary_[kCount];
};

}  // namespace sdpa
