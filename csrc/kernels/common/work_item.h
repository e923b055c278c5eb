// What a CTA works on at a time, in every kernel that owns tiles of queries.
#pragma once

#include "common/scores.h"

namespace sdpa {

// GQA packing: a tile's rows are each of some query heads for each token in turn. This packing has
// kHeads in tiles of kRows. Unless that is whole tokens, a tile starts `skipped` heads into one.
template <int kHeads, int kRows>
struct FixedPack {
  static constexpr bool kWholeTokens = kRows % kHeads == 0;
  u32 skipped;

  DEVICE int heads() const { return kHeads; }
  DEVICE int token(u32 row) const { return (kWholeTokens ? row : skipped + row) / kHeads; }
  DEVICE int head(u32 row) const { return (kWholeTokens ? row : skipped + row) % kHeads; }
};

// A packing of whole tokens that is known at launch.
struct LaunchPack {
  Divisor count;

  DEVICE int heads() const { return count.value; }
  DEVICE int token(u32 row) const { return row / count; }
  DEVICE int head(u32 row) const { return row % count; }
};

// Which part of a tile's keys an item has: how many parts come before and after it.
struct Split {
  int before, after;
};

// A tile of queries, and a range of the keys that they may see. Its blocks of keys start at
// multiples of kAlignment. With a selection, the range counts the keys that the tile's List names.
template <class Pack, int kAlignment = 1>
struct WorkItem {
  Visibility visibility;
  Batch batch;
  Span queries;  // may reach past the call's
  int first_head, key_head;
  Span keys;
  Pack pack;
  Split split;
  int slot;       // where a part's partial result goes
  int first_row;  // with kRagged, of its sequence
  bool outgrows_table;

  // The item with all the keys that the queries may see.
  static DEVICE WorkItem whole(const Call& call, int entry, Span queries, int first_head,
                               int key_head, Pack pack) {
    Batch batch(call, entry);
    int length = batch.value_or(call.key_lengths, call.keys);
    Visibility visibility = Visibility::of(call, batch, length);
    Span keys = visibility.keys_seen_by(queries);
    if (keys.empty()) keys = {0, 0};
    WorkItem item = {visibility, batch, queries, first_head, key_head,
                     keys,       pack,  {0, 0},  0,          first_row_of(call, batch)};
    if constexpr (kPaged) item.outgrows_table = length > call.keys;
    return item;
  }

  // Whether a paged sequence is longer than its table, and the query sees keys past that.
  DEVICE bool sees_past_table(const Call& call, int query) const {
    if constexpr (kPaged) return outgrows_table & (query + visibility.high >= call.keys);
    return false;
  }

  DEVICE int query(int row) const { return queries.begin + pack.token(row); }
  DEVICE int head(int row) const { return first_head + pack.head(row); }

  // A query's row of the queries and the results, and how many of those are the batch entry's.
  DEVICE int row_of(int query) const { return kRagged ? first_row + query : query; }
  DEVICE int own_rows(const Call& call) const {
    return kRagged ? visibility.queries : call.queries;
  }

  // Where a thread's scores lie, given the tile's rows that it has. `first_key` is a position or,
  // for gathered keys, points to theirs.
  DEVICE Fragment<false, kAlignment> fragment(int upper, int lower, auto first_key) const {
    return {{query(upper), query(lower)}, {head(upper), head(lower)}, first_key};
  }

  // The same in the strip that starts at `row`.
  DEVICE Fragment<false, kAlignment> fragment(int row, auto first_key) const {
    return fragment(row + strip_row(0), row + strip_row(1), first_key);
  }

  DEVICE ScoreSite<false, kAlignment> site(const Call& call, int row, auto first_key) const {
    return {call, batch, fragment(row, first_key)};
  }

  DEVICE Cover cover(const Call& call, Span columns) const {
    return visibility.cover(call, batch, {first_head, first_head + pack.heads()}, queries, columns);
  }
};

}  // namespace sdpa
