// A tile whose rows are the queries of many sequences, and whose keys are a part of those that they
// share. It stands in for a QueryTile, and always leaves a partial result.
#pragma once

#include "common/key_source.h"
#include "common/partial.h"
#include "common/query_tile.h"
#include "prefix/plan.h"

namespace sdpa {

// A thread's scores, with the batch entry and the positions of its own sequence.
struct PrefixSite : ScoreSite<false> {
  DEVICE Visibility own_view(const Visibility& of_tile) const {
    Visibility view = Visibility::of(call, batch);
    view.keys = of_tile.keys;
    return view;
  }
};

// Its batch entry and its visibility are the owner's, whose window starts first.
template <class C>
struct PrefixTile : QueryTile<C> {
  const PrefixToken* tokens;
  Divisor token_rows;
  int stretch_rows, seen_from;

  static DEVICE int count(const typename C::Params& params) {
    return PrefixPlan(params).entry_count() * params.call.key_heads;
  }

  static DEVICE PrefixTile at(const typename C::Params& params, u32 ticket) {
    const Call& call = params.call;
    PrefixPlan plan(params);
    const auto& layout = plan.layout();
    PrefixEntry entry = plan.entries()[ticket / layout.key_heads];
    int key_head = ticket % layout.key_heads;
    PrefixTile tile = {
        {QueryTile<C>::whole(call, entry.owner, {0, 1}, key_head * call.group, key_head, {})},
        plan.tokens() + entry.first_token,
        layout.token_rows,
        entry.rows,
        entry.seen_from};
    tile.visibility.keys = entry.keys.end;
    tile.keys = {entry.keys.begin, entry.keys.begin + round_up(entry.keys.size(), C::kBlockKV)};
    tile.first_row = entry.first_row;
    tile.slot = key_head * layout.most_rows + entry.part_row + entry.first_row;
    return tile;
  }

  static DEVICE bool is_part() { return true; }

  // In whole strips.
  DEVICE int rows(const Call&) const {
    return min(C::kBlockQ, round_up(stretch_rows - this->first_row, 16));
  }

  DEVICE RowSource<QElement> query_source(const Call& call, int row) const {
    Row own = row_at(call, row);
    Batch batch(call, own.sequence);
    return {batch.at<const QElement>(call.query, own.head, first_row_of(call, batch) + own.query),
            own.exists};
  }

  // Both of the thread's rows count as the first's sequence's. Where that matters, a token has an
  // even number of rows.
  DEVICE PrefixSite site(const Call& call, int strip, int first_key) const {
    Row upper = row_at(call, strip + strip_row(0)), lower = row_at(call, strip + strip_row(1));
    return {{call,
             Batch(call, upper.sequence),
             {{upper.query, lower.query}, {upper.head, lower.head}, first_key}}};
  }

  DEVICE Cover cover(const Call& call, Span columns) const {
    int end = this->visibility.keys;
    if (columns.begin >= end) return Cover::kEmpty;
    if constexpr (kMaskMod) {
      Cover found = cover_by_sequence(call, columns.within(end));
      return found == Cover::kFull && columns.end > end ? Cover::kEdge : found;
    }
    bool is_cut = columns.end > end || (has_window(call) && columns.begin < seen_from);
    return is_cut ? Cover::kEdge : Cover::kFull;
  }

 private:
  struct Row : PrefixToken {
    int head;
    bool exists;
  };

  // One that does not exist repeats another.
  DEVICE Row row_at(const Call& call, int row) const {
    int index = this->first_row + row_in_stretch(row), used = min(index, stretch_rows - 1);
    int head = used % token_rows;
    return {tokens[used / token_rows], this->first_head + min(head, call.group - 1),
            index < stretch_rows && head < call.group};
  }

  DEVICE Cover cover_by_sequence(const Call& call, Span columns) const {
    int first = this->first_row / token_rows;
    int last = (min(this->first_row + C::kBlockQ, stretch_rows) - 1) / token_rows;
    bool is_empty = true, is_full = true;
#pragma unroll 1
    for (int i = first; i <= last && (is_empty || is_full);) {
      Batch batch(call, tokens[i].sequence);
      Visibility view = Visibility::of(call, batch);
      Cover own = view.cover(call, batch, {this->first_head, this->first_head + call.group},
                             {0, view.queries}, columns);
      is_empty &= own == Cover::kEmpty, is_full &= own == Cover::kFull;
      i += view.queries - tokens[i].query;
    }
    return is_empty ? Cover::kEmpty : is_full ? Cover::kFull : Cover::kLookup;
  }
};

template <class C>
DEVICE PartialRow* partial_rows(const Tensor& scratch, const PrefixTile<C>& tile) {
  return static_cast<PartialRow*>(scratch.data) + tile.slot;
}

}  // namespace sdpa
