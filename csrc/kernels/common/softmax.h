// The online softmax of a thread's two rows, for every forward kernel.
#pragma once

#include "common/row_max.h"

namespace sdpa {

// The logit of a row's sink, or -infinity.
DEVICE float sink_of(const Call& call, const Batch& batch, int head) {
  return batch.value_or(call.sinks, -infinity(), head);
}

// A row's weights add up to `sum`, relative to the logit `max`.
struct alignas(8) RowSums {
  float max, sum;
};

// RowMax decides what the weights are relative to (common/row_max.h, sm90/block_max.h):
//
//   exponent(call, value, r)     the base-2 logarithm of a value's weight
//   move(call, values, rescale)  makes room for a block, and tells whether anything moved. If so,
//                                it has called `rescale(r, factor)` for both rows.
//   own_logit(unit)              the logit whose weight is 1, as in `own_sums`
//   kWeightsInWord               2, or 4 for weights in eight bits
//   kIsOptimistic                whether to try the weights first, and move only if `accepts` fails
//
// With kSumsLate, the kernel itself keeps the sums of the rounded weights, and calls `correct`.
template <class RowMax, bool kSumsLate = false>
class Softmax {
 public:
  RowMax row_max;

  DEVICE void reset() {
    row_max.reset();
    sum_[0] = sum_[1] = rounded_sum_[0] = rounded_sum_[1] = 0;
    largest_[0] = largest_[1] = -infinity();
  }

  // Adds a block of the values that Scores::apply leaves, and hands their weights to
  // `take(word, weights)`, perhaps twice, by the words of a matmul's left operand. Tells, alike in
  // the whole warp, whether what was accumulated so far must be multiplied by `factor`. With kFirst
  // it starts anew.
  template <bool kFirst = false, int kCount, class Take>
  DEVICE bool update(const Call& call, float (&values)[kCount], float (&factor)[2], Take take) {
    if constexpr (kFirst) reset(), row_max.guess(call, values);
#pragma unroll
    for (int i = 0; i < kCount * kMaxLogit; ++i) {
      largest_[row_of(i)] = fmaxf(largest_[row_of(i)], values[i]);
    }
    if constexpr (RowMax::kIsOptimistic) {
      float sum[2] = {sum_[0], sum_[1]}, rounded[2] = {rounded_sum_[0], rounded_sum_[1]};
      add_weights(call, values, sum, rounded, take);
      if (row_max.accepts(call, {sum[0] - sum_[0], sum[1] - sum_[1]})) {
        sum_[0] = sum[0], sum_[1] = sum[1];
        rounded_sum_[0] = rounded[0], rounded_sum_[1] = rounded[1];
        return false;
      }
    }
    bool moved = row_max.move(call, values, [&](int r, float by) {
      factor[r] = by, sum_[r] *= by, rounded_sum_[r] *= by;
    });
    add_weights(call, values, sum_, rounded_sum_, take);
    return moved;
  }

  // The same, with the weights in the values' place.
  template <int kCount>
  DEVICE bool update(const Call& call, float (&values)[kCount], float (&factor)[2]) {
    static_assert(!RowMax::kIsOptimistic);
    return update(call, values, factor, [&](int word, float2 pair) {
      values[2 * word] = pair.x, values[2 * word + 1] = pair.y;
    });
  }

  // The whole warp calls these three. Even lanes get the upper row's, and odd lanes the lower's.
  DEVICE RowSums own_sums(float unit) const {
    float logit = row_max.own_logit(unit), sum = own_sum(sum_);
    return {logit, kScaledCopies ? sum / (1 << kWeightLift) : sum};
  }

  DEVICE float own_max_logit(float unit) const {
    if constexpr (!kMaxLogit) return 0;
    float upper = quad_max(largest_[0]), lower = quad_max(largest_[1]);
    return __fmul_rn(lane_index() % 2 ? lower : upper, unit);
  }

  // A further factor of the row's output, which makes it an exact mean of the values by the rounded
  // weights. Without it, rounding a peak's weight moves the output by more than all other keys do.
  DEVICE float own_correction() const {
    return kSumsRoundedWeights && !kSumsLate ? correction(rounded_sum_) : 1;
  }

  // Applies it to both rows, given the thread's parts of those sums.
  DEVICE void correct(float (&factor)[2], float2 rounded) const {
    float own = correction({rounded.x, rounded.y});
    float other = __shfl_xor_sync(kAllLanes, own, 1);
    for_both_rows([&](int r) { factor[r] *= lane_index() % 2 == r ? own : other; });
  }

 private:
  DEVICE float correction(const float (&parts)[2]) const {
    float rounded = own_sum(parts), exact = own_sum(sum_);
    return rounded > 0 ? exact / rounded : 1;  // a padded query may be NaN
  }

  // Adds up a row's parts. Even lanes get the upper row's.
  static DEVICE float own_sum(const float (&parts)[2]) {
    bool is_odd = lane_index() % 2;
    float own = (is_odd ? parts[1] : parts[0]) +
                __shfl_xor_sync(kAllLanes, is_odd ? parts[0] : parts[1], 1);
    return own + __shfl_xor_sync(kAllLanes, own, 2);
  }

  template <int kCount, class Take>
  DEVICE void add_weights(const Call& call, const float (&values)[kCount], float (&sum)[2],
                          float (&rounded_sum)[2], Take take) const {
#pragma unroll
    for (int word = 0; word < kCount / RowMax::kWeightsInWord; ++word) {
      int r = word % 2, i = word / 2 * 2 * RowMax::kWeightsInWord + 2 * r;
      auto weight = [&](int j) { return ptx::exp2(row_max.exponent(call, values[i + j], r)); };
      float first = weight(0), second = weight(1);
      if constexpr (RowMax::kWeightsInWord == 4) {
        float third = weight(4), fourth = weight(5);
        sum[r] += (first + second) + (third + fourth);
        take(word, make_float4(first, second, third, fourth));
      } else {
        sum[r] = sum[r] + first + second;
        if constexpr (kSumsRoundedWeights && !kSumsLate) {
          float2 pair = as_operand<MatmulElement>(first, second);
          rounded_sum[r] += pair.x + pair.y;
        }
        take(word, make_float2(first, second));
      }
    }
  }

  // This thread's parts: the sum of the weights, their sum as the matmul gets them, with
  // kSumsRoundedWeights, and the exact row max, with kMaxLogit.
  float sum_[2], rounded_sum_[2], largest_[2];
};

}  // namespace sdpa
