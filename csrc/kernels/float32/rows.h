// Reads rows of float32 vectors, for the kernels that measure and narrow them.
#pragma once

#include "common/visibility.h"
#include "float32/ranges.h"

namespace sdpa {

constexpr int kRowLanes = 8, kRowsAtOnce = 32 / kRowLanes;

// The rows of one Vector.
template <Vector kVector>
struct Rows {
  static constexpr bool kOfQueries = kVector == kVectorQ || kVector == kVectorO;
  static constexpr int kColumns = kVector <= kVectorK ? kHeadDim : kValueDim;

  static DEVICE int tokens(const Call& call) { return kOfQueries ? call.queries : call.keys; }
  static DEVICE int group(const Call& call) { return kOfQueries ? call.group : 1; }

  static DEVICE int live(const Call& call, const Batch& batch) {
    Visibility visibility = Visibility::of(call, batch);
    return kOfQueries ? visibility.queries : visibility.keys;
  }
};

// A lane's share of a row that kRowLanes lanes read.
template <int kColumns>
struct RowShare {
  static constexpr int kFours = ceil_div(kColumns, 4 * kRowLanes);
  float values[4 * kFours];

  static DEVICE int column(int i) {
    return 4 * (i / 4 * kRowLanes + lane_index() % kRowLanes) + i % 4;
  }

  // A row that is not live is zeros.
  DEVICE void read(const float* row, bool is_live) {
#pragma unroll
    for (int i = 0; i < 4 * kFours; i += 4) {
      float4 x = {};
      if (is_live && column(i) < kColumns)
        x = __ldg(reinterpret_cast<const float4*>(row + column(i)));
      values[i] = x.x, values[i + 1] = x.y, values[i + 2] = x.z, values[i + 3] = x.w;
    }
  }

  // These order as the magnitudes do, with NaN on top.
  DEVICE u32 magnitude_bits(int i) const { return __float_as_uint(values[i]) & ~0u >> 1; }
};

}  // namespace sdpa
