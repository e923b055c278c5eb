// In which order the sm80 and sm90 kernels go through their tiles. cuda/kernels/common/scheduler.py
// declares `Order` and `QuerySchedule`.
#pragma once

#include "common/work_list.h"

namespace sdpa {

// Which tile a ticket names: its batch entry and key head, as one number, and its index among the
// tiles that share those keys and values.
struct TileIndex {
  int batch_head, tile;
};

// Tickets go through sections of `width` key heads, and within one by the tiles' indices. Tile 0 is
// the longest (LPT scheduling), so wide sections even out the finish, and narrow ones keep their
// data in L2. The odd section comes first, because only the last one decides the finish.
DEVICE TileIndex tile_index_of(const auto& order, int ticket) {
  if (ticket < order.odd_tickets) {
    return {int(ticket % order.odd_width), int(ticket / order.odd_width)};
  }
  int rest = ticket - order.odd_tickets;
  int inside = rest % order.section_tickets;
  int first = (order.odd_tickets ? order.odd_width.value : 0) +
              rest / order.section_tickets * order.width.value;
  return {first + int(inside % order.width), int(inside / order.width)};
}

// What a ticket of a kernel that owns tiles of queries stands for. The parts of a split tile have
// slots for their results, `stride` apart.
struct Ticket {
  TileIndex index;
  Split split;
  int slot, stride;
};

// With a selection, each row of a ragged call is a tile like any other call's.
constexpr bool kHasWorkList = kRagged && !kSelection;

// Only the last tiles are split, which would leave CTAs idle. A ragged call's are in its WorkList.
template <class QuerySchedule>
DEVICE int ticket_count(const Call& call, const QuerySchedule& schedule) {
  if constexpr (kHasWorkList)
    return WorkList(call).ends()[kWorkLists - 1] * schedule.head_packs.value;
  return schedule.tickets;
}

// The ticket that a ragged call on Hopper runs in this one's place. Parts start together, so of
// every eight, all go out for one key head before the next: neighbouring CTAs then ask L2 for the
// same keys.
template <class QuerySchedule>
DEVICE int by_key_heads(const Call& call, const QuerySchedule& schedule, int number) {
  constexpr u32 kEntries = 8;
  u32 entry = number / schedule.head_packs, parts = WorkList(call).parts();
  if (entry >= parts) return number;
  u32 first = entry / kEntries * kEntries, entries = min(parts - first, kEntries);
  u32 nth = number / schedule.packs - first * schedule.key_heads.value;
  u32 entry_head = (first + nth % entries) * schedule.key_heads.value + nth / entries;
  return entry_head * schedule.packs.value + number % schedule.packs;
}

// Holds the ticket of each split tile's first part.
template <class QuerySchedule>
DEVICE Span first_parts(const Call& call, const QuerySchedule& schedule) {
  if constexpr (kHasWorkList) return {0, int(WorkList(call).parts() * schedule.head_packs.value)};
  return {schedule.whole_tiles, schedule.order.tickets};
}

template <bool kSplitsKeys, class QuerySchedule>
DEVICE Ticket ticket_at(const Call& call, const QuerySchedule& schedule, int number) {
  if constexpr (kHasWorkList) {
    ListEntry entry = WorkList(call)[number / schedule.head_packs];
    u32 member = number % schedule.head_packs;
    entry.order_by_heads(member, schedule.head_packs.value);
    u32 batch_head = entry.sequence * schedule.key_heads.value + member / schedule.packs;
    u32 tile = (schedule.last_tile - entry.tile) * schedule.packs.value + member % schedule.packs;
    return {{int(batch_head), int(tile)},
            {entry.before, entry.after},
            number,
            int(entry.stride * schedule.head_packs.value)};
  }
  int slot = number - schedule.whole_tiles;
  if (!kSplitsKeys || slot < 0) return {tile_index_of(schedule.order, number)};
  int part = slot / schedule.split_tiles;
  return {tile_index_of(schedule.order, schedule.whole_tiles + slot % schedule.split_tiles),
          {part, schedule.splits - 1 - part},
          slot,
          int(schedule.split_tiles.value)};
}

}  // namespace sdpa
