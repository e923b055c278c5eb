// The running softmax of a thread's two rows.
#pragma once

#include "common/call.h"
#include "common/fragment.h"

namespace sdpa {

// Folding a row's peak or logsumexp into one multiply-add rounds `x * rate`, which shows when that
// is large. In such a far row, logits are rounded to float32 and subtracted first, in both passes.
DEVICE bool is_far(float x, float rate) { return fabsf(x * rate) > 256; }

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
  if (call.lse_error.data) *batch.at<float>(call.lse_error, head, query) = total.lse_error;
}

// Weights are relative to a peak that moves only when a value passes it by a wide margin, so most
// blocks need no maximum across lanes and no rescaling. A row's result never depends on other rows.
//
// Both ways to add a block take values whose logits are `unit` times them. They return, alike in
// the whole warp, whether what was accumulated so far must be multiplied by `factor`.
struct Softmax {
  float peak[2];
  float sum[2];  // this thread's part

  DEVICE void reset() {
    peak[0] = peak[1] = -infinity();
    sum[0] = sum[1] = 0;
  }

  // Turns the values into weights in place.
  template <bool kFirst = false, int kCount>
  DEVICE bool update(float (&values)[kCount], float unit, float (&factor)[2]) {
    float rate = unit * kLog2E;
    float margin = kHeadroom * ptx::reciprocal(rate);
    if constexpr (kFirst) reset();
    bool moved = kFirst || agreed(may_pass_peak(values, rate, margin));
    if (moved) move_peak(values, unit, {margin, margin}, factor);
    add_weights(values, rate, 0, sum, [&](int i, float first, float second) {
      values[i] = first, values[i + 1] = second;
    });
    return moved;
  }

  // Hands the weights to `take(i, weight i, weight i + 1)`. With the values still there it needs
  // no maximum beforehand: if a weight turns out too large, it moves the peak and starts again.
  template <bool kFirst, int kCount, class Take>
  DEVICE bool try_update(float (&values)[kCount], float unit, float (&factor)[2], Take take) {
    float rate = unit * kLog2E;
    if constexpr (kFirst) guess_peak(values);
    // A row with no usable peak overflows as soon as it sees anything.
    constexpr float kOverflow = 3e38f;
    float added[2] = {sum[0], sum[1]};
    add_weights(values, rate, kOverflow, added, take);
    bool too_large[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // Only a bias makes logits so low that they escape the overflow.
      too_large[r] = added[r] - sum[r] > kLargestWeight || (kBias && is_far(peak[r], rate));
    }
    if (!agreed(too_large[0] || too_large[1])) {
      sum[0] = added[0], sum[1] = added[1];
      return false;
    }
    auto margin = [&](int r) { return quad_max(too_large[r]) ? 0 : infinity(); };
    move_peak(values, unit, {margin(0), margin(1)}, factor);
    add_weights(values, rate, 0, sum, take);
    return true;
  }

  DEVICE float peak_logit(int r, float unit) const { return __fmul_rn(peak[r], unit); }

  // The whole warp calls it.
  DEVICE RowTotal finish(int r, float unit, float sink) const {
    return total_of(peak_logit(r, unit), quad_sum(sum[r]), sink);
  }

 private:
  static constexpr float kHeadroom = 8;  // in powers of two, well inside fp16's range
  static constexpr float kLargestWeight = kSame<Element, f16> ? 1 << 14 : 1 << 24;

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

  // The greatest of every kStep-th value of a row.
  template <int kStep = 4, int kCount>
  static DEVICE float row_max(const float (&values)[kCount], int r) {
    float even = values[2 * r], odd = values[2 * r + 1];
#pragma unroll
    for (int i = kStep + 2 * r; i < kCount; i += kStep) {
      even = fmaxf(even, values[i]);
      odd = fmaxf(odd, values[i + 1]);
    }
    return quad_max(fmaxf(even, odd));
  }

  // Any visible value will do as a first peak, and the two ends of a block usually have one.
  template <int kCount>
  DEVICE void guess_peak(const float (&values)[kCount]) {
    reset();
#pragma unroll
    for (int r = 0; r < 2; ++r) peak[r] = row_max<kCount - 4>(values, r);
    if (agreed(fminf(peak[0], peak[1]) == -infinity())) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float top = row_max(values, r);
        if (peak[r] == -infinity()) peak[r] = top;
      }
    }
  }

  // `far_offset` is added to the exponents of a row whose peak is far.
  template <int kCount, class Take>
  DEVICE void add_weights(const float (&values)[kCount], float rate, float far_offset,
                          float (&total)[2], Take take) const {
    float offset[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) offset[r] = is_far(peak[r], rate) ? far_offset : -peak[r] * rate;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      float first = ptx::exp2(fmaf(values[i], rate, offset[row_of(i)]));
      float second = ptx::exp2(fmaf(values[i + 1], rate, offset[row_of(i)]));
      total[row_of(i)] = total[row_of(i)] + first + second;
      take(i, first, second);
    }
  }

  // A far peak is the row's maximum, and is also subtracted from its values.
  template <int kCount>
  DEVICE void move_peak(float (&values)[kCount], float unit, const float (&margin)[2],
                        float (&factor)[2]) {
    float rate = unit * kLog2E;
    bool shifts[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = row_max(values, r), before = peak_logit(r, unit);
      bool passes = top > peak[r] + (is_far(peak[r], rate) ? 0 : margin[r]);
      if (passes) peak[r] = top;
      factor[r] = passes ? ptx::exp2((before - peak_logit(r, unit)) * kLog2E) : 1;
      sum[r] *= factor[r];
      shifts[r] = is_far(peak[r], rate) && peak[r] != -infinity();
    }
    if (!agreed(shifts[0] || shifts[1])) return;
    float over_unit = ptx::reciprocal(unit);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float below = __fmul_rn(values[i], unit) - peak_logit(row_of(i), unit);
      if (shifts[row_of(i)]) values[i] = kBias ? below : below * over_unit;
    }
  }
};

}  // namespace sdpa
