// Which tile a block works on next.
#pragma once

#include "common/divisor.h"
#include "common/scheduler.h"
#include "sm90/pipeline.h"

namespace sdpa {

// The order that place_of (common/scheduler.h) defines, for warps with few registers.
struct Order {
  int tickets;
  int odd_tickets;  // those of the odd section
  Divisor odd_width, width, section_tickets;

  DEVICE Place place(int ticket) const {
    if (ticket < odd_tickets) return {int(ticket % odd_width), int(ticket / odd_width)};
    int rest = ticket - odd_tickets;
    int inside = rest % section_tickets;
    int first = (odd_tickets ? odd_width.value : 0) + rest / section_tickets * width.value;
    return {first + int(inside % width), int(inside / width)};
  }
};

// One warp draws tickets and describes their tiles, so that the producer never stops loading for
// it. It draws only when asked: a ticket taken early could have gone to a block that is done first.
template <class Tile>
struct TileFeed {
  Tile tile;
  int exists;
  Ring<1> ring;

  // `describe(tile, place)` runs in one lane.
  template <class Describe>
  DEVICE void run(const Tensor& scratch, const Order& order, Describe describe) {
    TileQueue<> queue(scratch, order.tickets);
    int ticket = blockIdx.x;
    for (u32 count = 0;; ticket = queue.next()) {
      if (ptx::elect_one()) {
        exists = ticket < order.tickets;
        if (ticket < order.tickets) describe(tile, order.place(ticket));
      }
      ring.hand_in(count);
      if (ticket >= order.tickets) return;
      if (count == 0) queue.open();  // while the first tile loads
      __syncwarp();
      ring.wait_until_free(++count);
      __syncwarp();
    }
  }

  // The producer's warp copies the count-th tile, if there is one.
  DEVICE bool take(u32 count, Tile& copy) {
    ring.wait(count);
    if (!agreed(exists)) return false;
    if (ptx::elect_one()) copy = tile;
    __syncwarp();
    return true;
  }

  DEVICE void ask_for_next(u32 count) { ring.release(count); }
};

}  // namespace sdpa
