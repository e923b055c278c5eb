// How float32 vectors fit float16, which has TF32's ten bits of mantissa but not its range.
//
// With kScaledCopies, a pass multiplies float16 copies of its vectors. Each key head's are scaled
// by powers of two, which sample.cu chooses. narrow.cu makes the copies and measures their rows,
// and judge.cu leaves out the heads whose rows do not all fit. Kernels with kRedoesHeads follow,
// and run just those heads from the float32 vectors.
#pragma once

#include "common/call.h"

namespace sdpa {

constexpr bool kScaledCopies = kHeadRanges && kSame<MatmulElement, f16>;
constexpr bool kRedoesHeads = kHeadRanges && !kScaledCopies;

// As a result, the first three stand for their gradients. As an input, the last stands for dO.
enum Vector { kVectorQ, kVectorK, kVectorV, kVectorO, kVectorKinds };

// Weights are multiplied by these powers of two, so that small ones keep their bits. The forward
// pass leaves more room above them, because its row max is lazy.
constexpr int kWeightLift = kScaledCopies ? 6 : 0, kProbabilityLift = kScaledCopies ? 14 : 0;

// The least nonzero one of some magnitudes, and the greatest. NaN is above all others.
struct Extremes {
  u32 least, greatest;

  static DEVICE Extremes none() { return {~0u, 0}; }

  DEVICE void take(float x) {
    u32 bits = __float_as_uint(x) & ~0u >> 1;
    least = min(least, bits ? bits : ~0u), greatest = max(greatest, bits);
  }

  // The whole warp calls it.
  DEVICE void merge_into(Extremes& all) const {
    u32 low = __reduce_min_sync(kAllLanes, least), high = __reduce_max_sync(kAllLanes, greatest);
    if (lane_index() == 0 && low < __ldcg(&all.least)) atomicMin(&all.least, low);
    if (lane_index() == 1 && high > __ldcg(&all.greatest)) atomicMax(&all.greatest, high);
  }
};

// A sum in fixed point is the same in any order, and so is the verdict.
constexpr float kReciprocalUnit = 0x1p24f;

// What is known of one key head and its query heads. All but the scales is of the scaled vectors.
struct HeadRange {
  float scales[kVectorKinds];
  Extremes squares[kVectorKinds];  // of the rows' norms
  u64 value_reciprocals;           // the sum of those of the values' norms, times kReciprocalUnit
  Extremes deltas;
  Extremes bare_deltas;         // of rows whose only cotangent is the residual's
  float factors[kVectorKinds];  // what brings each result back to its true size
  float gain;                   // see score_gradient_gain
  int is_left_out;

  static DEVICE HeadRange& of(const Call& call, const Batch& batch, int key_head) {
    return *reinterpret_cast<HeadRange*>(batch.at<u32>(call.head_ranges, key_head));
  }

  DEVICE void leave_out(const Call& call) {
    is_left_out = true;
    *static_cast<int*>(call.has_redo.data) = true;
  }
};

// Whether this kernel has nothing to do for a key head.
DEVICE bool is_passed_over(const Call& call, const Batch& batch, int key_head) {
  if constexpr (!kHeadRanges) return false;
  return bool(__ldcg(&HeadRange::of(call, batch, key_head).is_left_out)) == kScaledCopies;
}

DEVICE bool passes_over_all(const Call& call) {
  return kRedoesHeads && !__ldg(static_cast<const int*>(call.has_redo.data));
}

// A factor of a result, made to undo the scales too.
DEVICE float unscaled(float x, Vector result, const Call& call, const Batch& batch, int key_head) {
  if constexpr (!kScaledCopies) return x;
  return x * __ldg(&HeadRange::of(call, batch, key_head).factors[result]);
}

// A row's delta in the units of dP. The whole warp calls it, for rows of one key head.
DEVICE float scaled_delta(const Call& call, const Batch& batch, int key_head, float delta,
                          bool is_bare) {
  HeadRange& range = HeadRange::of(call, batch, key_head);
  delta = delta * __ldg(&range.scales[kVectorV]) * __ldg(&range.scales[kVectorO]);
  Extremes own = Extremes::none();
  own.take(delta);
  own.merge_into(range.deltas);
  if (warp_any(is_bare)) (is_bare ? own : Extremes::none()).merge_into(range.bare_deltas);
  return delta;
}

// With less than this root mean square, a scaled row would lose bits to float16's subnormals.
constexpr float kLeastSize = 0x1p-12f;

// Gives the value that rounds to float16 as TF32 rounds, with ties away from zero.
DEVICE float without_ties(float x) { return __uint_as_float(__float_as_uint(x) | 1); }

}  // namespace sdpa
