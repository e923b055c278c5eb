// wgmma on floats in parts (float32/parts.h). A product is that of each two parts whose sizes
// matter, the smallest first, so that the tensor cores' truncation takes least from it.
//
// These stand in for a SharedTile and its `start_matmul`s, so the kernels' main loops are those of
// 16-bit calls.
#pragma once

#include "float32/block_sums.h"
#include "float32/parts.h"

namespace sdpa {

template <class Part, int kPartBytes>
struct SplitOperand {
  Part first;

  DEVICE u64 at(int part, int step, int bytes = 0) const {
    return Part{first.start + (part * kPartBytes + bytes) / 16}.at(step);
  }
};

// A row's parts lie side by side, each in whole slabs.
template <class T, int kRows, int kColumns>
struct SplitTile : SharedTile<T, kRows, kFloatParts * round_up(kColumns, 64)> {
  using Whole = typename SplitTile::SharedTile;

  DEVICE auto rows_from(int row) const { return split(Whole::rows_from(row)); }
  DEVICE auto columns_from(int column) const { return split(Whole::columns_from(column)); }

 private:
  template <class Part>
  static DEVICE SplitOperand<Part, Whole::kBytes / kFloatParts> split(Part first) {
    return {first};
  }
};

// Starts all products of parts, by `multiply(left part, right part, step, accumulate)`. Those with
// a gain are awaited and divided by it, so float16 parts cannot `accumulate`.
template <int kSteps, int kCount, class Multiply>
DEVICE void start_products(float (&result)[kCount], bool accumulate, Multiply multiply) {
  ptx::pin(result);
  ptx::wgmma_fence();
#pragma unroll
  for (int order = kFloatParts - 1; order >= 0; --order) {
    if (kLowPartGain != 1 && order == 0) {
      ptx::wgmma_commit();
      finish_matmuls<0>(result);
#pragma unroll
      for (float& x : result) x *= 1 / kLowPartGain;
      ptx::pin(result);
      ptx::wgmma_fence();
    }
#pragma unroll
    for (int i = 0; i < (order + 1) * kSteps; ++i) {
      multiply(i / kSteps, order - i / kSteps, i % kSteps,
               accumulate || i > 0 || order < kFloatParts - 1);
    }
  }
}

// Starts a product that is summed over a head dim.
template <int kTerms, bool kCommits = true, int kCount, class A, int kBytesA, class B, int kBytesB>
DEVICE void start_matmul(float (&result)[kCount], HeldColumns<0>&, SplitOperand<A, kBytesA> a,
                         SplitOperand<B, kBytesB> b, bool accumulate = false) {
  start_products<ceil_div(kTerms, 16)>(
      result, accumulate, [&](int left, int right, int step, bool adds) {
        ptx::wgmma<MatmulElement, false, false>(result, a.at(left, step), b.at(right, step), adds);
      });
  if constexpr (kCommits) ptx::wgmma_commit();
}

template <int kTerms, int kCount, class A, int kBytesA, class B, int kBytesB>
DEVICE void start_matmul(float (&result)[kCount], SplitOperand<A, kBytesA> a,
                         SplitOperand<B, kBytesB> b, bool accumulate = false) {
  HeldColumns<0> none;
  start_matmul<kTerms>(result, none, a, b, accumulate);
}

// A product that is summed over a block of tokens. This and all earlier matmuls are finished when
// it returns.
template <int kCount, int kWords, int kSlabBytes, int kBytes>
DEVICE void start_matmul(float (&result)[kCount], u32 (&a)[kWords],
                         SplitOperand<Operand<MatmulElement, true, kSlabBytes>, kBytes> b,
                         bool accumulate = false) {
  constexpr int kSteps = kWords / 4 / kFloatParts;
  add_by_slabs(result, a, accumulate, [&](auto& slab, int nth) {
    ptx::pin(a);
    start_products<kSteps>(slab, false, [&](int left, int right, int step, bool adds) {
      ptx::wgmma<MatmulElement, true>(slab, a + 4 * (left * kSteps + step),
                                      b.at(right, step, nth * kSlabBytes), adds);
    });
    ptx::wgmma_commit();
  });
}

}  // namespace sdpa
