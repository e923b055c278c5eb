// Tensor cores truncate as they add, so a sum over many blocks comes out too small. Where that
// matters, each block's product is found apart, and ordinary additions join the blocks.
#pragma once

#include "sm90/tiles.h"

namespace sdpa {

// Adds a product to `result`, or replaces that, a slab of 64 columns at a time. `start(slab, nth)`
// starts the matmul of `a` with the right operand's nth slab. This and all earlier matmuls are
// finished when it returns.
template <int kCount, int kWords, class Start>
DEVICE void add_by_slabs(float (&result)[kCount], u32 (&a)[kWords], bool accumulate, Start start) {
  constexpr int kSlab = kCount < 32 ? kCount : 32;
  float slab[kSlab];
  auto add = [&]<int kOwn>(float (&own)[kOwn], int first) {
    start(own, first / 32);
    finish_matmuls<0>(own, a);
#pragma unroll
    for (int i = first; i < min(first + kOwn, kCount); ++i)
      result[i] = own[i - first] + (accumulate ? result[i] : 0);
  };
  // A narrower matmul for the last columns needs registers of its own, which wide heads lack.
  constexpr int kRest = kCount < 64 ? kCount % kSlab : 0;
#pragma unroll
  for (int first = 0; first < kCount - kRest; first += kSlab) add(slab, first);
  if constexpr (kRest > 0) {
    float rest[kRest];
    add(rest, kSlab);
  }
}

}  // namespace sdpa
