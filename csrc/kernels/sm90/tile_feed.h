// Which tile a persistent CTA works on next.
#pragma once

#include "common/scheduler.h"
#include "common/tile_queue.h"
#include "sm90/pipeline.h"

namespace sdpa {

// One warp draws tickets and describes their tiles, so that the producer never stops loading for
// it. It draws only when asked: a ticket taken early could have gone to a CTA that is done first.
template <class Tile>
struct TileFeed {
  Tile tile;
  int exists;
  Pipeline<1> pipeline;

  // `describe(tile, ticket)` runs in one lane, and then `go_on(tile)` in all. With kInOrder (see
  // TileQueue), an earlier launch has opened the queue.
  template <bool kInOrder = false, class Describe, class GoOn>
  DEVICE void run(const Tensor& scratch, int tickets, Describe describe, GoOn go_on) {
    TileQueue<kInOrder> queue(scratch, tickets);
    int ticket = kInOrder ? queue.next() : blockIdx.x;
    for (u32 count = 0;; ticket = queue.next()) {
      if (ptx::elect_one()) {
        exists = ticket < tickets;
        if (ticket < tickets) describe(tile, ticket);
      }
      pipeline.hand_in(count);
      if (ticket >= tickets) return;
      go_on(tile);
      if (!kInOrder && count == 0) queue.open();  // while the first tile loads
      __syncwarp();
      pipeline.wait_until_free(++count);
      __syncwarp();
    }
  }

  // The producer's warp copies the count-th tile, if there is one.
  DEVICE bool take(u32 count, Tile& copy) {
    pipeline.wait(count);
    if (!warp_any(exists)) return false;
    if (ptx::elect_one()) copy = tile;
    __syncwarp();
    return true;
  }

  DEVICE void ask_for_next(u32 count) { pipeline.release(count); }
};

// The descriptions of a CTA's tiles, which outlive the stages that they come with.
template <class Tile>
struct TileRecords {
  static constexpr int kRecords = 8;

  Tile tiles[kRecords];
  TileFeed<Tile> feed;
  OnlyIf<kHasWorkList, u32> merge_word;  // see sm90/ragged_merge.h

  DEVICE Tile& tile(u32 nth) { return tiles[nth % kRecords]; }
};

}  // namespace sdpa
