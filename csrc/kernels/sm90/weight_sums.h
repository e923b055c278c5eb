// With kMatmulSums, the matmul for the output also sums the weights as it gets them
// (common/softmax.h), by eight more columns that hold ones. Unpacking and adding the weights would
// take half as many instructions again as the rest of the softmax.
//
// Tensor cores cut off what is small beside their sum so far, which is all but a sink's weight. So
// each step of the matmul has a column of its own, and each block starts from zero.
#pragma once

#include "sm90/tiles.h"

namespace sdpa {

// Sixteen rows of a SharedTile. The nth chunk of each has a one in its nth column.
template <class T>
struct alignas(1024) Ones {
  u32 words[16 * kRowBytes / 4];

  // The whole CTA calls it, before a fence_async_shared and its first barrier.
  DEVICE void init() {
    if (threadIdx.x >= 16 * 8) return;
    int chunk = threadIdx.x % 8 ^ threadIdx.x / 8 % 8;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[4 * threadIdx.x + i] = ptx::pack<T>(chunk == 2 * i, chunk == 2 * i + 1);
  }

  // In units of 16 bytes.
  DEVICE u32 start(int step) const { return ptx::shared_address(words) / 16 + step % 8; }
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
  Operand<T, true, 0> slab = {values.start + kApart / 32 * kSlabBytes / 16};
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step) {
    u64 own = slab.at(step);
    u64 right = kJoined ? own + u32((ones.start(step) - u32(own)) << 16)
                        : Operand<T, true, 0>{ones.start(step)}.at(0);
    ptx::wgmma<T, true>(last, p + 4 * step, right, (kJoined && accumulate) || step > 0);
  }
  ptx::wgmma_commit();
}

}  // namespace sdpa
