// In which order the sm80 and sm90 kernels go through their tiles. cuda/kernels/scheduler.py
// declares `Order` and `QuerySchedule`.
#pragma once

#include "common/work_item.h"

namespace sdpa {

// A ticket's place: the stream (a batch entry's key head, whose K and V its tiles share) and the
// rank among that stream's tiles.
struct Place {
  int stream, rank;
};

// Tickets go through sections of `width` streams, rank by rank within one. Rank 0 is the longest
// tile (LPT scheduling), so wide sections even out the finish, and narrow ones keep their data in
// L2. The odd section comes first, because only the last one decides the finish.
DEVICE Place place_of(const Order& order, int ticket) {
  if (ticket < order.odd_tickets) {
    return {int(ticket % order.odd_width), int(ticket / order.odd_width)};
  }
  int rest = ticket - order.odd_tickets;
  int inside = rest % order.section_tickets;
  int first = (order.odd_tickets ? order.odd_width.value : 0) +
              rest / order.section_tickets * order.width.value;
  return {first + int(inside % order.width), int(inside / order.width)};
}

// The tile of kRows rows at a place. Late queries come first: a causal call gives them most keys.
template <int kHeads, int kRows, class QuerySchedule>
DEVICE auto query_tile_at(const Call& call, const QuerySchedule& schedule, Place place) {
  using Pack = FixedPack<kHeads, kRows>;
  int key_head = place.stream % schedule.key_heads;
  int first_head = (key_head * schedule.packs.value + place.rank % schedule.packs) * kHeads;
  u32 tile = schedule.last_tile - place.rank / schedule.packs;
  u64 row = u64(tile) * kRows;
  int first = Pack::kWholeTokens ? tile * (kRows / kHeads) : row / kHeads;
  Pack pack = {Pack::kWholeTokens ? 0 : u32(row % kHeads)};
  return WorkItem<Pack>::whole(call, place.stream / schedule.key_heads,
                               {first, first + pack.token(kRows - 1) + 1}, first_head, key_head,
                               pack);
}

}  // namespace sdpa
