// The running softmax of a thread's two rows.
#pragma once

#include "common/call.h"
#include "common/fragment.h"

namespace sdpa {

// A finished row.
struct RowTotal {
  float factor;  // normalises the row's output; 0 for a row that saw nothing
  float lse;
  float lse_error;  // what rounding lse to float32 lost
};

// Finishes a row whose weights, relative to the logit `top`, add up to `sum`. `sink` is one more
// logit with no value, or -infinity.
DEVICE RowTotal total_of(float top, float sum, float sink) {
  float share = sum == 0 ? 0 : 1;
  if (sink != -infinity()) {
    float highest = sum == 0 ? sink : fmaxf(top, sink);
    if (sum != 0) share = ptx::exp2((top - highest) * kLog2E);
    sum = fmaf(sum, share, ptx::exp2((sink - highest) * kLog2E));
    top = highest;
  }
  if (sum == 0) return {0, -infinity(), 0};
  float logarithm = ptx::log2(sum) * kLn2;
  float lse = top + logarithm;
  return {share * ptx::reciprocal(sum), lse, (top - lse) + logarithm};
}

DEVICE float sink_of(const Call& call, const Batch& batch, int head) {
  return call.sinks.data ? __ldg(batch.at<const float>(call.sinks, head)) : -infinity();
}

DEVICE void store_lse(const Call& call, const Batch& batch, int head, int query,
                      const RowTotal& total) {
  *batch.at<float>(call.lse, head, query) = total.lse;
  if constexpr (kBias) *batch.at<float>(call.lse_error, head, query) = total.lse_error;
}

// 2^x to 1e-4 without the special function unit, and exactly 0 for x <= -127.
DEVICE float polynomial_exp2(float x) {
  constexpr float kRounder = 12582912;  // adding it leaves the nearest integer in the low bits
  x = fmaxf(x, -127);
  float rounded = x + kRounder;
  float rest = x - (rounded - kRounder);
  float power = fmaf(fmaf(fmaf(0.05500893f, rest, 0.24221096f), rest, 0.69328293f), rest, 1);
  return __uint_as_float(__float_as_uint(power) + (__float_as_uint(rounded) << 23));
}

// Weights are relative to a peak that moves only when a value passes it by a wide margin, so most
// blocks need no maximum across lanes and no rescaling. A row's result never depends on other rows.
struct Softmax {
  float peak[2];
  float sum[2];  // this thread's part

  DEVICE void reset() {
    peak[0] = peak[1] = -infinity();
    sum[0] = sum[1] = 0;
  }

  // Turns values, whose logits are `unit` times them, into weights. Returns, alike in the whole
  // warp, whether what was accumulated so far must be multiplied by `factor`.
  template <bool kFirst = false, int kCount>
  DEVICE bool update(float (&values)[kCount], float unit, float (&factor)[2]) {
    bool moved = follow<kFirst>(values, unit, factor);
    weigh(values, unit);
    return moved;
  }

  // The first half of `update`: it moves the peak if need be.
  template <bool kFirst, int kCount>
  DEVICE bool follow(float (&values)[kCount], float unit, float (&factor)[2]) {
    float rate = unit * kLog2E;
    float margin = kHeadroom * ptx::reciprocal(rate);
    if constexpr (kFirst) reset();
    bool moved = kFirst || agreed(may_pass_peak(values, rate, margin));
    if (moved) move_peak(values, rate, margin, factor);
    return moved;
  }

  // The second half.
  template <int kPolynomial = 0, int kCount>
  DEVICE void weigh(float (&values)[kCount], float unit) {
    float rate = unit * kLog2E;
    float offset[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) offset[r] = is_far(peak[r], rate) ? 0 : -peak[r] * rate;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float exponent = fmaf(values[i], rate, offset[row_of(i)]);
      bool by_polynomial = kPolynomial && i % max(kPolynomial, 1) == 0;
      values[i] = by_polynomial ? polynomial_exp2(exponent) : ptx::exp2(exponent);
      sum[row_of(i)] += values[i];
    }
  }

  // The whole warp calls it.
  DEVICE RowTotal finish(int r, float unit, float sink) const {
    return total_of(peak[r] * unit, quad_sum(sum[r]), sink);
  }

 private:
  static constexpr float kHeadroom = 8;  // in powers of two, well inside fp16's range

  // Folding the peak into one multiply-add rounds peak * rate, which shows when that is large.
  static DEVICE bool is_far(float peak, float rate) { return fabsf(peak * rate) > 256; }

  // Never false when a value passes the margin. Floats compare as integers against a bound that
  // is not negative, and the integer maximum takes three operands.
  template <int kCount>
  DEVICE bool may_pass_peak(const float (&values)[kCount], float rate, float margin) const {
    bool may = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int top = 0;
#pragma unroll
      for (int i = 2 * r; i < kCount; i += 4) {
        top = max(max(top, __float_as_int(values[i])), __float_as_int(values[i + 1]));
      }
      may |= top > __float_as_int(peak[r] + margin) || is_far(peak[r], rate);
    }
    return may;
  }

  template <int kCount>
  DEVICE void move_peak(float (&values)[kCount], float rate, float margin, float (&factor)[2]) {
    float shift[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = values[2 * r], odd = values[2 * r + 1];
#pragma unroll
      for (int i = 4 + 2 * r; i < kCount; i += 4) {
        even = fmaxf(even, values[i]);
        odd = fmaxf(odd, values[i + 1]);
      }
      float top = quad_max(fmaxf(even, odd));
      bool passes = top > peak[r] + margin;
      factor[r] = passes ? ptx::exp2((peak[r] - top) * rate) : 1;
      if (passes) peak[r] = top;
      sum[r] *= factor[r];
      shift[r] = is_far(peak[r], rate) && peak[r] != -infinity() ? peak[r] : 0;
    }
    if (__any_sync(kAllLanes, shift[0] != 0 || shift[1] != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] -= shift[row_of(i)];
    }
  }
};

}  // namespace sdpa
