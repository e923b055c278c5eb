// A first look at whether a call's sequences may share their prefixes.
#pragma once

#include "common/key_source.h"
#include "common/visibility.h"
#include "prefix/plan.h"

namespace sdpa {

// The keys of a sequence that may be shared: none, unless the decode kernel takes it. They start
// with the first query's window, and end before any query's does.
struct ShareableKeys {
  Span keys;
  int queries;

  static DEVICE ShareableKeys of(const Call& call, int sequence, int most_queries) {
    Visibility view = Visibility::of(call, Batch(call, sequence));
    bool takes_part = view.queries > 0 && view.queries <= most_queries && view.low <= view.high;
    return {{max(view.low, 0), takes_part ? clamp(view.high + 1, 0, view.keys) : 0}, view.queries};
  }
};

// A hash table of numbers that are not negative, with the least value that each was given.
struct alignas(8) NumberTable {
  static constexpr int kFree = -1;

  int numbers[2 * kMostSharingSequences], values[2 * kMostSharingSequences];

  static DEVICE int slots_for(int count) { return 4 << (31 - __clz(max(count - 1, 1))); }

  // Gives the number's slot, and tells whether it was there before.
  DEVICE bool insert(int number, int slots, int& slot) {
    for (slot = __umulhi(u32(number) * 0x9e3779b9, slots);; slot = (slot + 1) & (slots - 1)) {
      int found = atomicCAS(numbers + slot, kFree, number);
      if (found == kFree || found == number) return found == number;
    }
  }
};

struct Candidates {
  NumberTable table;
  Span keys[kMostSharingSequences];
  u16 queries[kMostSharingSequences];
  int pages[kMostSharingSequences];
};

// Whether any two sequences hold the same page, so deep that sharing up to there could pay. The
// whole CTA calls it, and every CTA gets the same answer.
template <int kThreads>
DEVICE bool may_share(const Call& call, const auto& layout, Candidates& records) {
  int slots = NumberTable::slots_for(call.batch_size), step = layout.least_depth.value;
#pragma unroll 1
  for (int i = threadIdx.x; i < call.batch_size; i += kThreads) {
    // Without a window, the table's entry is on its way before the length has arrived.
    PageSlot page = PageSlot::of(call, Batch(call, i), step - 1);
    auto [keys, queries] = ShareableKeys::of(call, i, layout.most_queries);
    int depth = step;
    if (has_window(call)) {
      depth += keys.begin - keys.begin % layout.least_depth;
      page = PageSlot::of(call, Batch(call, i), depth - 1);
    }
    records.keys[i] = {keys.begin, int(keys.end - keys.end % layout.granule)};
    records.queries[i] = queries;
    records.pages[i] = depth <= keys.end && !page.is_missing(call) ? page.entry : -1;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < slots; i += kThreads) records.table.numbers[i] = NumberTable::kFree;
  __syncthreads();
  bool is_shared = false;
#pragma unroll 1
  for (int i = threadIdx.x, slot; i < call.batch_size; i += kThreads) {
    if (int page = records.pages[i]; page >= 0)
      is_shared |= records.table.insert(page, slots, slot);
  }
  return __syncthreads_or(is_shared);
}

}  // namespace sdpa
