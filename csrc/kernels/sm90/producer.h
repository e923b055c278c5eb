// The producer warp of every Hopper kernel. It takes tiles from the feed, finds each one's blocks,
// and loads them as one stream of steps, which runs ahead from one tile into the next.
#pragma once

#include "common/visibility.h"
#include "sm90/tile_feed.h"

namespace sdpa {

// The blocks that a Walk (sm90/query_walk.h, sm90/key_walk.h) judges in the producer's own warp.
template <class Walk>
struct JudgedBlocks {
  static constexpr bool kComeAhead = false;
  const typename Walk::Params& params;

  DEVICE auto of(const typename Walk::Tile& tile) const { return Walk::blocks(params, tile); }
};

// `blocks.of(tile)` gives a tile's blocks by `next()`, whether from a range or from a list. With
// kComeAhead, the feed's warp finds them, and may go on to the next tile at once.
//
// `loads` has the kernel's own part. Tiles that have no block are not counted in `nth`.
//
//   store_empty(tile)
//   begin_tile(tile, nth)
//   step(tile, nth, block, is_first, is_last)
//   close()                                     after the last tile
template <class Tile, class Blocks, class Loads>
DEVICE void produce(TileRecords<Tile>& records, Blocks blocks, Loads loads) {
  for (u32 drawn = 0, nth = 0; records.feed.take(drawn, records.tile(nth)); ++drawn) {
    const Tile& tile = records.tile(nth);
    if (Blocks::kComeAhead) records.feed.ask_for_next(drawn);
    auto walk = blocks.of(tile);
    auto next_block = [&] {
      Block block = walk.next();
      if (!Blocks::kComeAhead && !block.exists()) records.feed.ask_for_next(drawn);
      return block;
    };
    Block block = next_block();
    if (!block.exists()) {
      loads.store_empty(tile);
      continue;
    }
    loads.begin_tile(tile, nth);
    for (bool is_first = true; block.exists(); is_first = false) {
      Block following = next_block();
      loads.step(tile, nth, block, is_first, !following.exists());
      block = following;
    }
    ++nth;
  }
  loads.close();
}

}  // namespace sdpa
