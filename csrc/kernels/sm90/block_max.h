// The RowMax (common/softmax.h) for weights in e4m3, which spans a factor of only 2^18: each
// block's weights are relative to the block's own maximum.
#pragma once

#include "common/row_max.h"

namespace sdpa {

class BlockMax {
 public:
  static constexpr bool kIsOptimistic = false;
  static constexpr int kWeightsInWord = 4;

  // A value's logit in powers of two is this times it. The kernel sets it.
  float scale_log2[2];

  DEVICE void reset() { lowest_[0] = lowest_[1] = origin_[0] = origin_[1] = -3e38f; }

  DEVICE float exponent(const Call&, float value, int r) const {
    return fmaf(value, scale_log2[r], offset_[r]);
  }

  template <int kCount, class Rescale>
  DEVICE bool move(const Call&, float (&values)[kCount], Rescale rescale) {
    // The integer maximum takes three operands. Of floats, it is right unless all are negative, and
    // then their unsigned minimum is.
    int top[2];
    float next[2];
    auto place = [&](int r) {
      next[r] = fmaxf(__fmul_rn(__int_as_float(top[r]), scale_log2[r]), lowest_[r]);
      offset_[r] = kGain - next[r];
    };
    for_both_rows([&](int r) {
      top[r] = reduce(values, r, [](int a, int b) { return max(a, b); });
      place(r);
    });
    // One branch for both rare cases, because the exponentials wait for it.
    if (warp_any(min(top[0], top[1]) < 0 || is_far(next[0], 1) || is_far(next[1], 1))) {
      for_both_rows([&](int r) {
        int least = reduce(values, r, [](u32 a, u32 b) { return int(min(a, b)); });
        if (top[r] < 0) top[r] = least;
        place(r);
      });
      if (warp_any(is_far(next[0], 1) || is_far(next[1], 1))) subtract(values, next);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rescale(r, ptx::exp2(origin_[r] - next[r]));
      origin_[r] = next[r];
      lowest_[r] = fmaxf(lowest_[r], next[r] - kDepth);
    }
    return true;
  }

  DEVICE float own_logit(float) const {
    return ((lane_index() % 2 ? origin_[1] : origin_[0]) - kGain) * kLn2;
  }

 private:
  // Of the bits of a row's values.
  template <int kCount, class Pick>
  static DEVICE int reduce(const float (&values)[kCount], int r, Pick pick) {
    int parts[2] = {__float_as_int(values[2 * r]), __float_as_int(values[2 * r + 1])};
#pragma unroll
    for (int i = 4 + 2 * r; i < kCount; i += 4) {
      int& part = parts[i / 4 % 2];
      part = pick(pick(part, __float_as_int(values[i])), __float_as_int(values[i + 1]));
    }
    int own = pick(parts[0], parts[1]);
    own = pick(own, __shfl_xor_sync(kAllLanes, own, 1));
    return pick(own, __shfl_xor_sync(kAllLanes, own, 2));
  }

  // For far rows (see is_far).
  template <int kCount>
  DEVICE void subtract(float (&values)[kCount], const float (&exponent)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int r = row_of(i);
      values[i] =
          (__fmul_rn(values[i], scale_log2[r]) - exponent[r]) * ptx::reciprocal(scale_log2[r]);
    }
    offset_[0] = offset_[1] = kGain;
  }

  // In powers of two: the largest weight, and how far the origin may lie below the row max.
  static constexpr float kGain = 8, kDepth = 32;

  // Base-2 logits: the latest block's origin, and the least that the next one's may be.
  float origin_[2], lowest_[2];
  float offset_[2];
};

}  // namespace sdpa
