// With kMatmulSums, the matmul for the output also sums the weights as it gets them
// (common/softmax.h), by eight more columns that hold ones. Unpacking and adding the weights would
// take half as many instructions again as the rest of the softmax.
//
// Tensor cores cut off what is small beside their sum so far, which is all but a sink's weight. So
// the steps of the matmul use different even columns, and after each block ordinary additions move
// those to the odd ones. The first step, where a sink most often is, has its column to itself.
#pragma once

#include "sm90/tiles.h"

namespace sdpa {

// Sixteen rows of a SharedTile. The nth chunk of each has a one in column 2n.
template <class T>
struct alignas(1024) Ones {
  u32 words[16 * kRowBytes / 4];

  // The whole CTA calls it, before a fence_async_shared and its first barrier.
  DEVICE void init() {
    if (threadIdx.x >= 16 * 8) return;
    int chunk = threadIdx.x % 8 ^ threadIdx.x / 8 % 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) words[4 * threadIdx.x + i] = ptx::pack<T>(chunk == i, 0);
  }

  // In units of 16 bytes.
  DEVICE u32 start(int step) const {
    return ptx::shared_address(words) / 16 + (step ? 1 + step % 3 : 0);
  }
};

// Starts result += p values, or result = p values. The last four of `result` get the sums.
template <int kCount, int kWords, class T, int kSlabBytes>
DEVICE void start_matmul_with_sums(float (&result)[kCount], u32 (&p)[kWords],
                                   Operand<T, true, kSlabBytes> values, const Ones<T>& ones,
                                   bool accumulate) {
  // The ones can be the second slab of a matmul that has only one of its own.
  constexpr int kJoined = (kCount - 4) % 32 == 0 ? 32 : 0, kApart = kCount - 4 - kJoined;
  auto& last = reinterpret_cast<float (&)[kJoined + 4]>(result[kApart]);
  ptx::pin(result);
  ptx::pin(p);
  ptx::wgmma_fence();
  if constexpr (kApart > 0) {
#pragma unroll
    for (int step = 0; step < kWords / 4; ++step) {
      ptx::wgmma<T, true>(reinterpret_cast<float (&)[kApart]>(result), p + 4 * step,
                          values.at(step), accumulate || step > 0);
    }
  }
  Operand<T, true, 0> slab = {values.from_slab(kApart / 32).start};
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step) {
    u64 own = slab.at(step);
    u64 right = kJoined ? own + u32((ones.start(step) - u32(own)) << 16)
                        : Operand<T, true, 0>{ones.start(step)}.at(0);
    ptx::wgmma<T, true>(last, p + 4 * step, right, accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

// Call it when that has finished.
template <int kCount>
DEVICE void move_sums(float (&result)[kCount]) {
  for_both_rows([&](int r) {
    float* pair = result + kCount - 4 + 2 * r;
    // A constant zero would make ptxas copy the accumulators, and serialise the matmuls.
    pair[1] += pair[0], pair[0] *= 0;
  });
}

// The thread's parts of its rows' sums.
template <int kCount>
DEVICE float2 sums_in(const float (&result)[kCount]) {
  return make_float2(result[kCount - 3], result[kCount - 1]);
}

}  // namespace sdpa
