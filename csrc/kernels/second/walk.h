// The tiles of a sweep (sweep.h), and the blocks that each visits. A tile's rows are one head's
// queries or keys, and a block's columns are the others.
#pragma once

#include "common/scheduler.h"
#include "second/stats.h"

namespace sdpa {

struct SweepTile {
  Visibility visibility;
  Batch batch;
  int head, first_row;
  int first_column;         // of its first block
  int first_visit, visits;  // a tile of keys visits each block once for each head of its group
  int split;
};

// One visit. An empty cover ends the kernel.
struct alignas(16) SweepStep {
  Cover cover;
  int is_last;  // of its tile
  int head, first_column;
};

// C has the fields of SweepConfig (cuda/kernels/second/config.py).
template <class C>
struct SweepWalk {
  using Params = typename C::Params;
  using Tile = SweepTile;

  static_assert(!C::kOwnsKeys || C::kColumns <= kLeadingPositions);

  static DEVICE void describe(const Params& params, Tile& tile, int ticket) {
    const Call& call = params.call;
    TileIndex index = tile_index_of(params.order, ticket);
    tile.batch = Batch(call, index.batch_head / params.heads);
    tile.head = index.batch_head % params.heads;
    tile.split = index.tile % params.splits;
    // Early keys and late queries come first: a causal call gives them most work.
    int nth = index.tile / params.splits;
    tile.first_row = (C::kOwnsKeys ? nth : params.last_tile - nth) * C::kRows;
    Visibility visibility = tile.visibility = Visibility::of(call, tile.batch);
    Span rows = {tile.first_row, tile.first_row + C::kRows};
    Span seen = C::kOwnsKeys ? visibility.queries_seeing(rows) : visibility.keys_seen_by(rows);
    // No block reaches past the live length, where a NaN would spoil even a product with zero.
    // Blocks of queries are whole strips of stats.
    int end = seen.end + (C::kOwnsKeys ? (visibility.queries - seen.end) % 16 : 0);
    int blocks = seen.empty() ? 0 : ceil_div(end - seen.begin, C::kColumns);
    tile.first_column = end - blocks * C::kColumns;
    int visits = blocks * (C::kOwnsKeys ? call.group : 1);
    int each = (visits + params.splits.value - 1) / params.splits;
    tile.first_visit = tile.split * each;
    tile.visits = clamp(visits - tile.first_visit, 0, each);
  }

  // A tile that sees nothing gets one block of zeros, and then ends as any other does.
  static DEVICE auto blocks(const Params& params, const Tile& tile) {
    auto walk = walk_blocks(uniform(tile.visits), [&](int first, int last) {
      SweepStep one = visit(params, tile, first), other = visit(params, tile, last);
      Span rows = {tile.first_row, tile.first_row + C::kRows};
      Span columns = {one.first_column, other.first_column + C::kColumns};
      Span heads = {tile.head, tile.head + 1};
      if constexpr (C::kOwnsKeys) {
        int group = params.call.group;
        heads = first == last ? Span{one.head, one.head + 1}
                              : Span{tile.head * group, (tile.head + 1) * group};
      }
      return tile.visibility.cover(params.call, tile.batch, heads, C::kOwnsKeys ? columns : rows,
                                   C::kOwnsKeys ? rows : columns);
    });
    return AtLeastOne<decltype(walk)>{walk};
  }

  static DEVICE SweepStep step(const Params& params, const Tile& tile, Block block, bool is_last) {
    SweepStep found = visit(params, tile, max(block.index, 0));
    if (block.index == kZeros) {
      found.first_column = C::kOwnsKeys ? stats_origin(tile.visibility.queries) : -C::kColumns;
    }
    return {block.cover, is_last, found.head, found.first_column};
  }

  static constexpr int kStatStrips = C::kOwnsKeys * C::kColumns / 16;  // in a block
  static constexpr u32 kStatBytes = kStatStrips * sizeof(StatStrip);

  // With kOwnsKeys, the first of a step's strips.
  static DEVICE const StatStrip* stats(const Params& params, const Tile& tile,
                                       const SweepStep& step) {
    return strip_at(params.row_stats, tile.batch, step.head,
                    step.first_column - stats_origin(tile.visibility.queries));
  }

 private:
  static constexpr int kZeros = -1;

  template <class Walk>
  struct AtLeastOne {
    Walk walk;
    bool is_first = true;

    DEVICE Block next() {
      Block block = walk.next();
      if (is_first && !block.exists()) block = {kZeros, Cover::kEdge};
      is_first = false;
      return block;
    }
  };

  static DEVICE SweepStep visit(const Params& params, const Tile& tile, int nth) {
    nth += tile.first_visit;
    if constexpr (!C::kOwnsKeys)
      return {{}, {}, int(tile.head / params.group), tile.first_column + nth * C::kColumns};
    return {{},
            {},
            int(tile.head * params.group.value + nth % params.group),
            tile.first_column + int(nth / params.group) * C::kColumns};
  }
};

// Calls `visit(tile in shared memory, which)` for each of a side's tiles. `which(vectors)` gives
// its member of the Params' `own`, `streamed` or their maps.
template <int kBacks>
DEVICE void for_each_tile(auto& side, auto visit) {
  visit(side.front[0], [](auto& x) -> auto& { return x.front; });
  visit(side.front[1], [](auto& x) -> auto& { return x.front_tangent; });
  if constexpr (kBacks > 0) visit(side.back[0], [](auto& x) -> auto& { return x.back; });
  if constexpr (kBacks > 1) visit(side.back[1], [](auto& x) -> auto& { return x.back_tangent; });
}

}  // namespace sdpa
