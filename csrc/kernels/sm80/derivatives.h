// What the backward kernel and those on terms.h share: the derivatives of a block of
// scores. Keys are rows and queries columns.
#pragma once

#include "common/score_gradient.h"
#include "sm80/bias.h"

namespace sdpa {

// How a CTA's warps share a matmul's result: in equal parts of whole bundles, as many as can be,
// and as square as can be, which reads the least shared memory.
template <int kThreads, int kRows, int kColumns>
struct WarpGrid {
  struct Shape {
    int down, across;
  };
  static DEVICE constexpr Shape best() {
    auto cost = [](Shape x) { return kRows / x.down + kColumns / x.across; };
    Shape best = {1, 1};
    for (int down = 1; down <= kThreads / 32; ++down) {
      for (int across = 1; down * across <= kThreads / 32; ++across) {
        if (kRows % (16 * down) || kColumns % (16 * across)) continue;
        int more = down * across - best.down * best.across;
        if (more > 0 || (more == 0 && cost({down, across}) < cost(best))) best = {down, across};
      }
    }
    return best;
  }
  static constexpr int kDown = best().down, kAcross = best().across;
  static constexpr int kStrips = kRows / kDown / 16, kWidth = kColumns / kAcross;
  using Part = float[kStrips][kWidth / 2];

  u32 warp;

  DEVICE bool has_part() const {
    return kDown * kAcross == kThreads / 32 || warp < kDown * kAcross;
  }
  DEVICE int row() const { return warp % kDown * 16 * kStrips; }
  DEVICE int column() const { return kAcross == 1 ? 0 : warp / kDown * kWidth; }
};

// `tiles` holds a block's `keys`, `values`, `queries`, `d_out` and `stats` in shared memory. These
// load the rows from `first` on of one head's arrays, which have `live` rows. Kernels fill the
// stats themselves.
template <int kThreads>
DEVICE void load_keys(auto& tiles, const Call& call, const KVElement* key, const KVElement* value,
                      int first, int live) {
  tiles.keys.template load<kThreads>(threadIdx.x,
                                     strided_rows(key, call.key.row_stride, first, live));
  tiles.values.template load<kThreads>(threadIdx.x,
                                       strided_rows(value, call.value.row_stride, first, live));
}

template <int kThreads>
DEVICE void load_queries(auto& tiles, const Call& call, const QElement* query,
                         const OutElement* d_out, int first, int live) {
  tiles.queries.template load<kThreads>(threadIdx.x,
                                        strided_rows(query, call.query.row_stride, first, live));
  // The output and its cotangent have one shape.
  tiles.d_out.template load<kThreads>(threadIdx.x,
                                      strided_rows(d_out, call.out.row_stride, first, live));
}

template <int kThreads>
DEVICE void round_tiles(auto&... tiles) {
  (tiles.template round<kThreads>(threadIdx.x), ...);
}

// Where a block of scores lies, and how much of it is visible.
struct ScoreBlock {
  int head, first_query, first_key;
  Cover cover;

  DEVICE Fragment<true> fragment(int row, int column) const {
    int key = first_key + row;
    return {{key + strip_row(0), key + strip_row(1)}, {head, head}, first_query + column};
  }
};

// P and dS of a warp's part of a block, from `row` and `column` on.
template <Wanted kWanted, bool kFarRows, int kStrips, int kCount>
struct Derivatives {
  float p[kStrips][kCount] = {};  // after dropout, without its gain
  float ds[kStrips][kCount] = {};
  float mod_inputs[kStrips][kCount];  // with Wanted::kModResults

  template <class Tiles, class Bias>
  DEVICE Derivatives(const Call& call, const Batch& batch, const Visibility& visibility,
                     const Scores& scores, const ScoreBlock& block, Tiles& tiles, const Bias& bias,
                     int row, int column, float gain) {
    multiply<true>(p, rows_of(tiles.keys, row), rows_of(tiles.queries, column));
    multiply(ds, rows_of(tiles.values, row), rows_of(tiles.d_out, column));
    auto stat = [&](Stat which, int i) { return tiles.stats.of_slot(which, slot_of(i), column); };
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      ScoreSite<true> site = {call, batch, block.fragment(row + 16 * strip, column)};
      ScoreGradient<kCount, kWanted, kFarRows> gradient;
      gradient.to_probabilities(
          p[strip], scores, site,
          bias.template strip<kCount>(site, visibility, row + 16 * strip, column), stat);
      gradient.draw_dropout(site);
      gradient.to_gradients(ds[strip], p[strip], call, stat, gain);
      gradient.drop(p[strip]);
#pragma unroll
      for (int i = 0; i < kCount * (kWanted == Wanted::kModResults); ++i) {
        mod_inputs[strip][i] = gradient.mod_input(i);
      }
    }
    // Hiding comes last, so that the code above has no branch and overlaps with the matmuls.
    if (block.cover == Cover::kFull) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Bits<kCount> visible = visibility.visible<kCount>(
          call, batch, block.fragment(row + 16 * strip, column), block.cover);
      if constexpr (kWanted != Wanted::kProductsAndP) {
        // The bias's tile serves many lengths, so it holds what lies past the live queries, even
        // NaN.
        auto live = Bits<kCount>::before(visibility.queries - block.first_query - column);
        visible = {{visible.row[0] & live, visible.row[1] & live}};
      }
      visible.fill_unset(p[strip], 0);
      visible.fill_unset(ds[strip], 0);
    }
  }
};

}  // namespace sdpa
