// The tile that a ticket names, in the sm80 and sm90 kernels whose CTAs own queries.
#pragma once

#include "common/scheduler.h"
#include "common/selection.h"

namespace sdpa {

// C has kBlockQ, kBlockKV, kPack and kSplitsKeys. Of the kBlockQ rows, the first kUsed hold
// queries.
template <class C, int kUsed = C::kBlockQ, int kAlignment = 1>
struct QueryTile : WorkItem<FixedPack<C::kPack, kUsed>, kAlignment> {
  static constexpr int kRows = C::kBlockQ, kUsedRows = kUsed;

  bool reads_alone;  // whether it has all queries of a ragged step's sequence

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
    int entry = index.batch_head / schedule.key_heads;
    Span queries = {first, first + pack.token(kUsedRows - 1) + 1};
    QueryTile tile = {kSelection
                          ? listed(call, entry, queries, first_head, key_head)
                          : QueryTile::whole(call, entry, queries, first_head, key_head, pack)};
    if constexpr (kHasWorkList)
      tile.reads_alone = first == 0 && tile.visibility.queries <= queries.end;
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

  DEVICE int own_rows(const Call& call) const {
    return kRagged && kSelection ? this->queries.end : QueryTile::WorkItem::own_rows(call);
  }

  DEVICE List list(const Call& call) const {
    return List(call, this->batch, this->first_head, this->row_of(this->queries.begin));
  }

  // The position of the nth key that its list names. Past its share of them, `call.keys`.
  DEVICE int listed_key(const Call& call, int nth) const {
    return nth < this->keys.end ? min(list(call).key_at(nth), call.keys) : call.keys;
  }

  // How many of its rows exist, where it holds whole tokens.
  DEVICE int rows(const Call& call) const {
    return min(kUsedRows / C::kPack, own_rows(call) - this->queries.begin) * C::kPack;
  }

  // Whether it has only a part of its queries' keys.
  DEVICE bool is_part() const {
    return C::kSplitsKeys && this->split.before + this->split.after > 0;
  }

 private:
  // The tile's rows share a list, and no later row counts as live. In a ragged call `rows` is one,
  // which the list places in its sequence.
  static DEVICE auto listed(const Call& call, int entry, Span rows, int first_head, int key_head) {
    List list(call, Batch(call, entry), first_head, rows.begin);
    int sequence = kRagged ? list.sequence() : entry;
    int before = sequence < 0 ? rows.begin : first_row_of(call, Batch(call, sequence));
    auto tile = QueryTile::whole(call, max(sequence, 0), {rows.begin - before, rows.end - before},
                                 first_head, key_head, {});
    tile.first_row = before;
    tile.visibility.queries = sequence < 0 ? 0 : min(tile.visibility.queries, tile.queries.end);
    tile.keys = {0, list.keys()};
    return tile;
  }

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
