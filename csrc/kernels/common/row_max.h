// The lazy row max of the online softmax (conditional rescaling). It moves only when a value passes
// it by a wide margin, so most blocks need no maximum across lanes and no rescaling. A row's result
// never depends on other rows.
#pragma once

#include "common/scores.h"

namespace sdpa {

// Folding a row's row max or logsumexp into one multiply-add rounds `x * scale_log2`, which shows
// when that is large. In such a far row, logits are rounded to float32 and subtracted first, in
// both passes.
DEVICE bool is_far(float x, float scale_log2) { return fabsf(x * scale_log2) > 256; }

// A RowMax of common/softmax.h. Unless kOptimistic, it looks at a block's values before their
// weights are found. Otherwise the weights are tried first, which needs the values to outlive them.
template <bool kOptimistic>
class LazyRowMax {
 public:
  static constexpr bool kIsOptimistic = kOptimistic;
  static constexpr int kWeightsInWord = 2;

  DEVICE void reset() { row_max_[0] = row_max_[1] = -infinity(); }

  // With kOptimistic, call it before each block but the first. It needs no values, so it can run
  // while their matmul does.
  DEVICE void prepare(const Call& call) { set_offsets(call, kOverflow); }

  // Any visible value will do as a first row max, and the two ends of a block usually have one.
  // Under a score_mod they may lie far below the rest. The true maximum is what a row would get if
  // its tile began with blocks that it does not see, so batch invariance needs that.
  template <int kCount>
  DEVICE void guess(const Call& call, const float (&values)[kCount]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      row_max_[r] = block_max<(kScoreMod || kBatchInvariant ? 4 : kCount - 4)>(values, r);
    }
    if (warp_any(fminf(row_max_[0], row_max_[1]) == -infinity())) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float top = block_max(values, r);
        if (row_max_[r] == -infinity()) row_max_[r] = top;
      }
    }
    prepare(call);
  }

  DEVICE float exponent(const Call& call, float value, int r) const {
    return fmaf(value, Scores::scale_log2_of(call), offset[r]);
  }

  // Whether the weights that were tried will do, given what they added to each row's sum.
  DEVICE bool accepts(const Call& call, const float (&added)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // Only a huge logit can be so low that it escapes the overflow.
      too_large_[r] = added[r] > kLargestWeight ||
                      (kHugeLogits && is_far(row_max_[r], Scores::scale_log2_of(call)));
    }
    return !warp_any(too_large_[0] || too_large_[1]);
  }

  template <int kCount, class Rescale>
  DEVICE bool move(const Call& call, float (&values)[kCount], Rescale rescale) {
    bool moves = true;
    if constexpr (kOptimistic) {
      auto margin = [&](int r) { return quad_max(too_large_[r]) ? 0 : infinity(); };
      move_past(call, values, {margin(0), margin(1)}, rescale);
    } else {
      float scale_log2 = Scores::scale_log2_of(call);
      float margin = kHeadroom * ptx::reciprocal(scale_log2);
      moves = warp_any(may_pass(values, scale_log2, margin));
      if (moves) move_past(call, values, {margin, margin}, rescale);
    }
    set_offsets(call, 0);
    return moves;
  }

  DEVICE float own_logit(float unit) const {
    return __fmul_rn(lane_index() % 2 ? row_max_[1] : row_max_[0], unit);
  }

  float offset[2];  // what is added to each row's exponents

 private:
  // With this offset, a row with no usable row max overflows as soon as it sees anything.
  static constexpr float kOverflow = 3e38f;
  static constexpr float kHeadroom = 8;  // in powers of two, well inside fp16's range
  // So high that peaked logits seldom reach it, yet sums of values up to 2^50 stay finite.
  static constexpr float kLargestWeight = kScaledCopies            ? 65504
                                          : kSame<OutElement, f16> ? 0x1p14f
                                                                   : 0x1p56f;

  // The greatest of every kStep-th value of a row.
  template <int kStep = 4, int kCount>
  static DEVICE float block_max(const float (&values)[kCount], int r) {
    float even = values[2 * r], odd = values[2 * r + 1];
#pragma unroll
    for (int i = kStep + 2 * r; i < kCount; i += kStep) {
      even = fmaxf(even, values[i]);
      odd = fmaxf(odd, values[i + 1]);
    }
    return quad_max(fmaxf(even, odd));
  }

  DEVICE float logit(int r, float unit) const { return __fmul_rn(row_max_[r], unit); }

  // Never false when a value passes the margin. Floats compare as integers against a bound that
  // is not negative, and the integer maximum takes three operands.
  template <int kCount>
  DEVICE bool may_pass(const float (&values)[kCount], float scale_log2, float margin) const {
    bool may = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int top = 0;
#pragma unroll
      for (int i = 2 * r; i < kCount; i += 4) {
        top = max(max(top, __float_as_int(values[i])), __float_as_int(values[i + 1]));
      }
      may |= top > __float_as_int(row_max_[r] + margin) || is_far(row_max_[r], scale_log2);
    }
    return may;
  }

  DEVICE void set_offsets(const Call& call, float far_offset) {
    float scale_log2 = Scores::scale_log2_of(call);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      offset[r] = is_far(row_max_[r], scale_log2) ? far_offset : -row_max_[r] * scale_log2;
      if constexpr (kScaledCopies) offset[r] += kWeightLift;
    }
  }

  // A far row max is exact, and is also subtracted from its values.
  template <int kCount, class Rescale>
  DEVICE void move_past(const Call& call, float (&values)[kCount], const float (&margin)[2],
                        Rescale rescale) {
    float unit = Scores::unit_of(call), scale_log2 = Scores::scale_log2_of(call);
    bool shifts[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = block_max(values, r), before = logit(r, unit);
      bool passes = top > row_max_[r] + (is_far(row_max_[r], scale_log2) ? 0 : margin[r]);
      if (passes) row_max_[r] = top;
      rescale(r, passes ? ptx::exp2((before - logit(r, unit)) * kLog2E) : 1);
      shifts[r] = is_far(row_max_[r], scale_log2) && row_max_[r] != -infinity();
    }
    if (!warp_any(shifts[0] || shifts[1])) return;
    float over_unit = ptx::reciprocal(unit);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float below = relative_to(__fmul_rn(values[i], unit), logit(row_of(i), unit));
      if (shifts[row_of(i)]) values[i] = kHugeLogits ? below : below * over_unit;
    }
  }

  float row_max_[2];
  bool too_large_[2];
};

}  // namespace sdpa
