// A block of the bias, by way of shared memory where its rows allow aligned copies.
#pragma once

#include "common/scores.h"
#include "sm80/tiles.h"

namespace sdpa {

// The biases of a thread's kCount values of a strip.
template <int kCount>
struct StripBias {
  u32 words[kCount * sizeof(BiasElement) / 4];

  template <class T = BiasElement>
  DEVICE float operator()(int i) const {
    if constexpr (kSame<T, float>) {
      return __uint_as_float(words[i / 4 * 4 + i % 2 * 2 + row_of(i)]);
    } else {
      float2 pair = unpack<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }
};

// Unless kStaged there is no tile, and each bias is read from global memory.
template <bool kStaged, class Tile>
struct BiasBlock {
  Tile* tile;

  // kThreads threads call it. `rows` gives each query's biases from `first_key` on.
  template <int kThreads, class Rows>
  DEVICE void load(const Call& call, int first_key, Rows&& rows) const {
    if constexpr (kStaged) tile->template load<kThreads>(threadIdx.x, rows, call.keys - first_key);
  }

  // The `bias` of Scores::apply for the strip at `row` and `column` of the block. A left
  // operand in paired order has the layout of a result.
  template <int kCount, bool kTransposed>
  DEVICE auto strip(const ScoreSite<kTransposed>& site, const Visibility& visibility, int row,
                    int column) const {
    if constexpr (kStaged) {
      StripBias<kCount> bias;
#pragma unroll
      for (int step = 0; step < 2 * kCount / kStepDepth<BiasElement>; ++step) {
        u32 words[4];
        if constexpr (kTransposed) {
          columns_of(*tile, row, column).template fetch<Side::kLeft, 1, true>(words, 0, step);
        } else {
          rows_of(*tile, row).template fetch<Side::kLeft, 1, true>(words, 0, step);
        }
#pragma unroll
        for (int w = 0; w < 4; ++w) bias.words[4 * step + w] = words[w];
      }
      return bias;
    } else {
      return BiasReader(site, visibility);
    }
  }
};

template <bool kStaged, class Tile>
DEVICE BiasBlock<kStaged, Tile> bias_block(Tile* tile) {
  return {tile};
}

}  // namespace sdpa
