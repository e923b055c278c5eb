// A warp's matmuls in a sweep: by wgmma on SharedTiles, and by mma.sync on MmaTiles. Those by
// mma.sync are finished when they return.
#pragma once

#include "sparse/products.h"

namespace sdpa {

// Starts the dot products, over kTerms, of the warp's rows of `own`, from `row` on, with those of
// `block`.
template <int kTerms, int kCount, class Own>
DEVICE void start_dots(float (&result)[1][kCount], Own& own, int row, auto& block,
                       bool accumulate = false) {
  if constexpr (kForWgmma<Own>) {
    start_matmul<kTerms>(result[0], own.rows_from(row / 64 * 64), block.rows_from(0), accumulate);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) result[0][i] = accumulate ? result[0][i] : 0;
    multiply(result, rows_of(own, row), rows_of(block));
  }
}

// A strip of weights, rounded as the left operand of a matmul.
template <bool kWgmma, int kCount>
struct PackedWeights {
  Held<QElement, 1, 2 * kCount / kStepDepth<QElement>, kSame<QElement, float>> held;

  DEVICE void pack(const float (&values)[1][kCount]) { held = from_values<QElement>(values); }
  DEVICE void start_sum(auto& sum, auto& block) { multiply(sum, held, columns_of(block)); }
};

template <int kCount>
struct PackedWeights<true, kCount> {
  u32 words[kCount / 2];

  DEVICE void pack(const float (&values)[1][kCount]) { pack_values<QElement>(words, values[0]); }
  DEVICE void start_sum(auto& sum, auto& block) {
    start_matmul(sum[0], words, block.columns_from(0), true);
  }
};

// A sum over the blocks of the tangent of `weights block`, for a strip that is kWidth wide.
//
// Weights can leave float16's range at either end while the sum is inside it. So there a row's are
// multiplied by a power of two, its gain, which falls whenever one of them would overflow.
template <bool kWgmma, int kWidth, int kCount, bool kBlockMoves>
class TangentSum {
 public:
  float values[1][round_up(kWidth, 16) / 2];

  DEVICE void clear() {
#pragma unroll
    for (float& x : values[0]) x = 0;
    exponent_[0] = exponent_[1] = kMostExponent;
  }

  DEVICE float gain(int r) const { return kHasGain ? power(exponent_[r]) : 1; }
  DEVICE float over_gain(int r) const { return kHasGain ? power(-exponent_[r]) : 1; }

  // Multiplies a block's weights by the gain. `rescale(r, factor)` hears when that falls.
  DEVICE void apply_gain(float (&weights)[kCount], float (&tangents)[kCount], auto rescale) {
    if constexpr (kHasGain) {
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float own = fmaxf(fabsf(tangents[i]), kBlockMoves ? fabsf(weights[i]) : 0);
        largest[row_of(i)] = fmaxf(largest[row_of(i)], own);
      }
      if (warp_any(fmaxf(largest[0] * gain(0), largest[1] * gain(1)) > 1 << 15)) {
        float factor[2];
        for_both_rows([&](int r) {
          int room = 14 + 127 - (__float_as_int(quad_max(largest[r])) >> 23);
          int exponent = clamp(room, -kMostExponent, exponent_[r]);
          factor[r] = power(exponent - exponent_[r]), exponent_[r] = exponent;
          rescale(r, factor[r]);
        });
        scale_rows(values[0], factor);
      }
      scale_rows(weights, {gain(0), gain(1)});
      scale_rows(tangents, {gain(0), gain(1)});
    }
  }

  DEVICE void pack(const float (&weights)[1][kCount], const float (&tangents)[1][kCount]) {
    tangents_.pack(tangents);
    if constexpr (kBlockMoves) weights_.pack(weights);
  }

  // `block` points to a tile and, with kBlockMoves, its tangent.
  DEVICE void start(auto* block) {
    tangents_.start_sum(values, block[0]);
    if constexpr (kBlockMoves) weights_.start_sum(values, block[1]);
  }

  // It waits for all the warpgroup's matmuls.
  DEVICE void finish() {
    if constexpr (kWgmma) {
      finish_matmuls<0>(values[0], tangents_.words);
      if constexpr (kBlockMoves) ptx::pin(weights_.words);
    }
  }

 private:
  static constexpr bool kHasGain = kSame<QElement, f16>;
  static constexpr int kMostExponent = 60;

  static DEVICE float power(int exponent) { return __int_as_float((127 + exponent) << 23); }

  PackedWeights<kWgmma, kCount> weights_, tangents_;
  int exponent_[2];
};

}  // namespace sdpa
