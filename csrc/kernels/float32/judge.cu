// Decides which key heads float16 can serve without losing bits that TF32 would keep, and finds
// the factors of their results (float32/ranges.h). A thread takes a head.
#include "float32/ranges.h"

namespace sdpa {

// Weights too small for float16 are lost, and must not meet rows that are this many times larger
// than others.
constexpr float kWidestSpread = 0x1p14f;

// Below this, subnormals would take more from a row's dS than rounding its other factors does.
constexpr float kLeastGradient = 0x1p-15f;

// Of magnitudes that are all zero, the least is infinite.
DEVICE float least_of(Extremes x) { return x.greatest ? __uint_as_float(x.least) : infinity(); }
DEVICE float greatest_of(Extremes x) { return __uint_as_float(x.greatest); }

DEVICE bool are_normal(Extremes squares, int columns) {
  return greatest_of(squares) < infinity() &&
         least_of(squares) >= kLeastSize * kLeastSize * columns;
}

DEVICE bool rows_fit(Extremes squares, int columns) {
  return are_normal(squares, columns) &&
         greatest_of(squares) <= least_of(squares) * (kWidestSpread * kWidestSpread);
}

DEVICE int exponent_of(float x) { return int(__float_as_uint(x) >> 23) - 127; }

// Tells whether the factor leaves room for those that it is multiplied by.
DEVICE bool set_factor(HeadRange& range, Vector result, int exponent) {
  range.factors[result] = __int_as_float((127 + clamp(exponent, -126, 126)) << 23);
  return -100 <= exponent && exponent <= 100;
}

DEVICE bool judge_backward(const Params& params, HeadRange& range) {
  Extremes values = range.squares[kVectorV], d_out = range.squares[kVectorO];
  // By Cauchy-Schwarz no dS is above `bound`, which the gain puts just under float16's largest.
  float bound = sqrtf(greatest_of(values) * greatest_of(d_out)) * params.call.dropout_gain +
                greatest_of(range.deltas);
  int gain = clamp(15 - exponent_of(1.01f * bound), -60, 40);
  range.gain = __int_as_float((127 + gain - kProbabilityLift) << 23);

  // dS is least where a row spreads its weight evenly. Over any n keys, the root mean square of
  // the values' norms, divided by n, is at least `share`.
  float share = fmaxf(sqrtf(least_of(values)) / params.keys_seen,
                      kReciprocalUnit / (float(range.value_reciprocals) + 1));
  float least = fminf(sqrtf(least_of(d_out) / kValueDim) * share,
                      least_of(range.bare_deltas) / params.keys_seen);
  bool fits = gain > -60 && are_normal(d_out, kValueDim) &&
              least * range.gain * (1 << kProbabilityLift) >= kLeastGradient;

  auto scale = [&](Vector of) { return exponent_of(range.scales[of]); };
  // The call's scale lacks the scales of both the queries and the keys.
  int of_ds = scale(kVectorV) + scale(kVectorO) + kProbabilityLift;
  fits &= set_factor(range, kVectorQ, scale(kVectorQ) - of_ds);
  fits &= set_factor(range, kVectorK, scale(kVectorK) - of_ds);
  return fits & set_factor(range, kVectorV, -scale(kVectorO) - kProbabilityLift);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  for (int item = blockIdx.x * Config::kThreads + threadIdx.x;
       item < call.batch_size * call.key_heads; item += gridDim.x * Config::kThreads) {
    HeadRange& range =
        HeadRange::of(call, Batch(call, item / call.key_heads), item % call.key_heads);
    bool fits = !range.is_left_out && rows_fit(range.squares[kVectorQ], kHeadDim) &&
                rows_fit(range.squares[kVectorK], kHeadDim) &&
                rows_fit(range.squares[kVectorV], kValueDim);
    if (params.is_backward) {
      fits &= judge_backward(params, range);
    } else {
      fits &= set_factor(range, kVectorO, -exponent_of(range.scales[kVectorV]) - kWeightLift);
    }
    if (!fits) range.leave_out(call);
  }
}
