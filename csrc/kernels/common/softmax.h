// The online softmax of a thread's two rows.
#pragma once

#include "common/scores.h"

namespace sdpa {

// Folding a row's row max or logsumexp into one multiply-add rounds `x * rate`, which shows when
// that is large. In such a far row, logits are rounded to float32 and subtracted first, in both
// passes.
DEVICE bool is_far(float x, float rate) { return fabsf(x * rate) > 256; }

// The logit of a row's sink, or -infinity.
DEVICE float sink_of(const Call& call, const Batch& batch, int head) {
  return batch.value_or(call.sinks, -infinity(), head);
}

// A row's weights add up to `sum`, relative to the logit `max`.
struct alignas(8) RowSums {
  float max, sum;
};

// The row max is lazy (conditional rescaling): it moves only when a value passes it by a wide
// margin, so most blocks need no maximum across lanes and no rescaling. A row's result never
// depends on other rows.
//
// Both ways to add a block take the values that Scores::apply leaves. They return, alike in
// the whole warp, whether what was accumulated so far must be multiplied by `factor`.
struct Softmax {
  float row_max[2];
  float sum[2];     // this thread's part
  float offset[2];  // see prepare
  // Also this thread's parts: the sum of the weights as the matmul gets them, with
  // kSumsRoundedWeights, and the exact row max, with kMaxLogit.
  float rounded_sum[2], largest[2];

  DEVICE void reset() {
    row_max[0] = row_max[1] = -infinity();
    sum[0] = sum[1] = rounded_sum[0] = rounded_sum[1] = 0;
    largest[0] = largest[1] = -infinity();
  }

  // Call it before `try_update<false>`. It needs no values, so it can run while their matmul does.
  DEVICE void prepare(const Call& call) { set_offsets(Scores::rate_of(call), kOverflow); }

  // Turns the values into weights in place.
  template <bool kFirst = false, int kCount>
  DEVICE bool update(const Call& call, float (&values)[kCount], float (&factor)[2]) {
    float rate = Scores::rate_of(call);
    float margin = kHeadroom * ptx::reciprocal(rate);
    if constexpr (kFirst) reset();
    note_largest(values);
    bool moved = kFirst || warp_any(may_pass_max(values, rate, margin));
    if (moved) move_max(call, values, {margin, margin}, factor);
    set_offsets(rate, 0);
    add_weights(values, rate, sum, rounded_sum, [&](int i, float first, float second) {
      values[i] = first, values[i + 1] = second;
    });
    return moved;
  }

  // Hands the weights to `take(i, weight i, weight i + 1)`. With the values still there it needs
  // no maximum beforehand: if a weight turns out too large, it moves the row max and starts again.
  template <bool kFirst, int kCount, class Take>
  DEVICE bool try_update(const Call& call, float (&values)[kCount], float (&factor)[2], Take take) {
    float rate = Scores::rate_of(call);
    if constexpr (kFirst) guess_max(values), set_offsets(rate, kOverflow);
    note_largest(values);
    float added[2] = {sum[0], sum[1]}, rounded[2] = {rounded_sum[0], rounded_sum[1]};
    add_weights(values, rate, added, rounded, take);
    bool too_large[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // Only a huge logit can be so low that it escapes the overflow.
      too_large[r] =
          added[r] - sum[r] > kLargestWeight || (kHugeLogits && is_far(row_max[r], rate));
    }
    if (!warp_any(too_large[0] || too_large[1])) {
      sum[0] = added[0], sum[1] = added[1];
      rounded_sum[0] = rounded[0], rounded_sum[1] = rounded[1];
      return false;
    }
    auto margin = [&](int r) { return quad_max(too_large[r]) ? 0 : infinity(); };
    move_max(call, values, {margin(0), margin(1)}, factor);
    set_offsets(rate, 0);
    add_weights(values, rate, sum, rounded_sum, take);
    return true;
  }

  // The whole warp calls these three. Even lanes get the upper row's, and odd lanes the lower's.
  DEVICE RowSums own_sums(float unit) const {
    return {__fmul_rn(lane_index() % 2 ? row_max[1] : row_max[0], unit), own_sum(sum)};
  }

  DEVICE float own_max_logit(float unit) const {
    if constexpr (!kMaxLogit) return 0;
    float upper = quad_max(largest[0]), lower = quad_max(largest[1]);
    return __fmul_rn(lane_index() % 2 ? lower : upper, unit);
  }

  // A further factor of the row's output, which makes it an exact mean of the values by the rounded
  // weights. Without it, rounding a peak's weight moves the output by more than all other keys do.
  DEVICE float own_correction() const {
    if constexpr (!kSumsRoundedWeights) return 1;
    float rounded = own_sum(rounded_sum), exact = own_sum(sum);
    return rounded > 0 ? exact / rounded : 1;  // a padded query may be NaN
  }

  // Adds up a row's parts. Even lanes get the upper row's.
  static DEVICE float own_sum(const float (&parts)[2]) {
    bool is_odd = lane_index() % 2;
    float own = (is_odd ? parts[1] : parts[0]) +
                __shfl_xor_sync(kAllLanes, is_odd ? parts[0] : parts[1], 1);
    return own + __shfl_xor_sync(kAllLanes, own, 2);
  }

 private:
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

  DEVICE float origin(int r, float unit) const { return __fmul_rn(row_max[r], unit); }

  template <int kCount>
  DEVICE void note_largest(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount * kMaxLogit; ++i) {
      largest[row_of(i)] = fmaxf(largest[row_of(i)], values[i]);
    }
  }

  // With this offset, a row with no usable row max overflows as soon as it sees anything.
  static constexpr float kOverflow = 3e38f;
  static constexpr float kHeadroom = 8;  // in powers of two, well inside fp16's range
  // So high that peaked logits seldom reach it, yet sums of values up to 2^50 stay finite.
  static constexpr float kLargestWeight = kSame<OutElement, f16> ? 0x1p14f : 0x1p56f;

  // Never false when a value passes the margin. Floats compare as integers against a bound that
  // is not negative, and the integer maximum takes three operands.
  template <int kCount>
  DEVICE bool may_pass_max(const float (&values)[kCount], float rate, float margin) const {
    bool may = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int top = 0;
#pragma unroll
      for (int i = 2 * r; i < kCount; i += 4) {
        top = max(max(top, __float_as_int(values[i])), __float_as_int(values[i + 1]));
      }
      may |= top > __float_as_int(row_max[r] + margin) || is_far(row_max[r], rate);
    }
    return may;
  }

  // Any visible value will do as a first row max, and the two ends of a block usually have one.
  // Under a score_mod they may lie far below the rest. The true maximum is what a row would get if
  // its tile began with blocks that it does not see, so batch invariance needs that.
  template <int kCount>
  DEVICE void guess_max(const float (&values)[kCount]) {
    reset();
#pragma unroll
    for (int r = 0; r < 2; ++r)
      row_max[r] = block_max<(kScoreMod || kBatchInvariant ? 4 : kCount - 4)>(values, r);
    if (warp_any(fminf(row_max[0], row_max[1]) == -infinity())) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float top = block_max(values, r);
        if (row_max[r] == -infinity()) row_max[r] = top;
      }
    }
  }

  // What is added to each row's exponents: `far_offset` where the row max is far.
  DEVICE void set_offsets(float rate, float far_offset) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      offset[r] = is_far(row_max[r], rate) ? far_offset : -row_max[r] * rate;
    }
  }

  template <int kCount, class Take>
  DEVICE void add_weights(const float (&values)[kCount], float rate, float (&total)[2],
                          float (&rounded_total)[2], Take take) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      float first = ptx::exp2(fmaf(values[i], rate, offset[row_of(i)]));
      float second = ptx::exp2(fmaf(values[i + 1], rate, offset[row_of(i)]));
      total[row_of(i)] = total[row_of(i)] + first + second;
      if constexpr (kSumsRoundedWeights) {
        float2 pair = as_operand<OutElement>(first, second);
        rounded_total[row_of(i)] += pair.x + pair.y;
      }
      take(i, first, second);
    }
  }

  // A far row max is exact, and is also subtracted from its values.
  template <int kCount>
  DEVICE void move_max(const Call& call, float (&values)[kCount], const float (&margin)[2],
                       float (&factor)[2]) {
    float unit = Scores::unit_of(call), rate = Scores::rate_of(call);
    bool shifts[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = block_max(values, r), before = origin(r, unit);
      bool passes = top > row_max[r] + (is_far(row_max[r], rate) ? 0 : margin[r]);
      if (passes) row_max[r] = top;
      factor[r] = passes ? ptx::exp2((before - origin(r, unit)) * kLog2E) : 1;
      sum[r] *= factor[r];
      rounded_sum[r] *= factor[r];
      shifts[r] = is_far(row_max[r], rate) && row_max[r] != -infinity();
    }
    if (!warp_any(shifts[0] || shifts[1])) return;
    float over_unit = ptx::reciprocal(unit);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float below = __fmul_rn(values[i], unit) - origin(row_of(i), unit);
      if (shifts[row_of(i)]) values[i] = kHugeLogits ? below : below * over_unit;
    }
  }
};

}  // namespace sdpa
