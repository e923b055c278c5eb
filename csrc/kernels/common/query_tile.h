// The tile that a ticket names, in the sm80 and sm90 kernels whose CTAs own queries.
#pragma once

#include "common/scheduler.h"

namespace sdpa {

// C has kBlockQ, kBlockKV, kPack and kSplitsKeys. Of the kBlockQ rows, the first kUsed hold
// queries.
template <class C, int kUsed = C::kBlockQ, int kAlignment = 1>
struct QueryTile : WorkItem<FixedPack<C::kPack, kUsed>, kAlignment> {
  static constexpr int kRows = C::kBlockQ, kUsedRows = kUsed;

  // Late queries come first: a causal call gives them most keys.
  static DEVICE QueryTile at(const Call& call, const auto& schedule, const Ticket& ticket) {
    using Pack = FixedPack<C::kPack, kUsedRows>;
    TileIndex index = ticket.index;
    int key_head = index.batch_head % schedule.key_heads;
    int first_head = (key_head * schedule.packs.value + index.tile % schedule.packs) * C::kPack;
    u32 nth = schedule.last_tile - index.tile / schedule.packs;
    u64 row = u64(nth) * kUsedRows;
    int first = Pack::kWholeTokens ? nth * (kUsedRows / C::kPack) : row / C::kPack;
    Pack pack = {Pack::kWholeTokens ? 0 : u32(row % C::kPack)};
    QueryTile tile = {QueryTile::whole(call, index.batch_head / schedule.key_heads,
                                       {first, first + pack.token(kUsedRows - 1) + 1}, first_head,
                                       key_head, pack)};
    if constexpr (C::kSplitsKeys) {
      tile.keys = share_of(tile.keys, ticket.split);
      tile.split = ticket.split, tile.slot = ticket.slot;
    }
    return tile;
  }

  static DEVICE QueryTile at(const Call& call, const auto& schedule, int ticket) {
    return at(call, schedule, ticket_at<C::kSplitsKeys>(call, schedule, ticket));
  }

  static DEVICE bool is_used(int row) { return kUsedRows == kRows || row < kUsedRows; }

  // How many of its rows exist, where it holds whole tokens.
  DEVICE int rows(const Call& call) const {
    return min(kUsedRows / C::kPack, this->own_rows(call) - this->queries.begin) * C::kPack;
  }

  // Whether it has only a part of its queries' keys.
  DEVICE bool is_part() const {
    return C::kSplitsKeys && this->split.before + this->split.after > 0;
  }

 private:
  // A part's share of a tile's keys. Cuts fall on multiples of kBlockKV.
  static DEVICE Span share_of(Span keys, Split split) {
    u32 first = keys.begin / C::kBlockKV, blocks = ceil_div(keys.end, C::kBlockKV) - first;
    u32 parts = split.before + 1 + split.after, each = blocks / parts;
    auto cut = [&](u32 part) {
      return int(first + part * each + min(part, blocks % parts)) * C::kBlockKV;
    };
    Span share = {max(cut(split.before), keys.begin), min(cut(split.before + 1), keys.end)};
    return share.empty() ? Span{0, 0} : share;
  }
};

}  // namespace sdpa
