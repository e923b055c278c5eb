// The work of a CTA that holds keys. The sorted entries' rows lie end to end, and each CTA takes an
// equal slice of them, so a block that every query chose is shared out like any other.
#pragma once

#include "sparse/inverted.h"
#include "sparse/stream.h"

namespace sdpa {

// Some rows that chose one tile of keys. C has kBlockQ, kBlockKV, kPack, Bucket and kWholeRuns.
template <class C>
struct Run {
  static constexpr int kEntryRows = kSelectionRows * C::kPack;
  static constexpr int kBlockTiles = ceil_div(kSelectionBlock, C::kBlockKV);

  Visibility visibility;
  Batch batch;
  int key_head;
  Span keys;  // empty for the entries that name nothing
  Span rows;
  int first_entry;  // of its bucket, or an earlier one of it than its own

  DEVICE ListedRow row_at(const Call& call, const auto& inverted, int step, int i) const {
    u32 row = rows.begin + step * C::kBlockQ + i, within = row % kEntryRows;
    if (row >= u32(rows.end)) return {call.queries, 0, -1};
    Entry entry = Entry::at<C::kPack>(call, inverted, key_head, first_entry, row / kEntryRows);
    int query = entry.first_query + within / C::kPack;
    return {entry.is_repeat || query >= visibility.queries ? call.queries : query,
            entry.first_head + int(within % C::kPack), int(entry.number * kEntryRows + within)};
  }

  DEVICE int steps() const { return ceil_div(rows.size(), C::kBlockQ); }

  // The whole CTA calls these two.
  DEVICE void list_keys(KeyList<C::kBlockKV>& list, const Call& call) const {
    if (int i = threadIdx.x; i < C::kBlockKV) {
      list.put(i,
               ListedKey::of(call, *this, keys.holds(keys.begin + i) ? keys.begin + i : call.keys));
    }
  }

  DEVICE void stream_rows(RowList<C::kBlockQ> (&lists)[kStepLists], const Call& call,
                          const auto& inverted, auto... rest) const {
    auto describe = [&](int step, int i) { return row_at(call, inverted, step, i); };
    stream<C::kBlockQ>(lists, steps(), describe, rest...);
  }
};

// The first of some sorted entries whose bucket is not that of the first, or their end. The whole
// warp calls it.
template <class Bucket>
DEVICE int end_of_bucket(const Bucket* buckets, Span entries) {
  Bucket own = __ldg(buckets + entries.begin);
  while (entries.size() > 1) {
    int step = ceil_div(entries.size(), 32), probe = entries.begin + lane_index() * step;
    int alike =
        __popc(__ballot_sync(kAllLanes, probe < entries.end && __ldg(buckets + probe) == own));
    entries = {entries.begin + (alike - 1) * step, min(entries.begin + alike * step, entries.end)};
  }
  return entries.end;
}

// Calls `visit()` in the whole CTA for each of its runs, which is then in `run`, in shared memory.
// With kWholeRuns those are the runs that start in its slice, so that no other CTA has their keys.
template <class C>
DEVICE void for_each_run(const Call& call, const auto& inverted, Run<C>& run, auto visit) {
  constexpr int kEntryRows = Run<C>::kEntryRows, kBlockTiles = Run<C>::kBlockTiles;
  const auto* buckets = static_cast<const typename C::Bucket*>(call.buckets.data);
  int row = inverted.first_row + blockIdx.x * inverted.slice_rows;
  int slice_end = row + min(inverted.slice_rows, inverted.end_row - row);
  int last = C::kWholeRuns ? inverted.end_row : slice_end;
  for (int end; row < slice_end; row = end) {
    int entry = u32(row) / kEntryRows;
    u32 bucket = __ldg(buckets + entry);
    bool continues = entry > 0 && __ldg(buckets + entry - 1) == bucket;
    end = uniform(
        min(end_of_bucket(buckets, {entry, ceil_div(last, kEntryRows)}) * kEntryRows, last));
    if (C::kWholeRuns && (continues || row > entry * kEntryRows)) continue;
    __syncthreads();
    if (threadIdx.x == 0) {
      u32 tile = bucket % inverted.tiles, batch_head = bucket / inverted.tiles / inverted.chunks;
      Batch batch(call, batch_head / inverted.key_heads);
      Visibility visibility = Visibility::of(call, batch);
      int block = tile / kBlockTiles * kSelectionBlock;
      int first = block + tile % kBlockTiles * C::kBlockKV;
      Span keys = {first, min(first + C::kBlockKV, block + kSelectionBlock)};
      run = {visibility,
             batch,
             int(batch_head % inverted.key_heads),
             keys.within(visibility.keys),
             {row, end},
             entry - continues};
    }
    __syncthreads();
    visit();
  }
}

}  // namespace sdpa
