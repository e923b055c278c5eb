// A first look at whether a call's sequences may share their prefixes. Every step pays for it, so
// it waits for memory once, and may say yes where the search then finds nothing.
#pragma once

#include "common/key_source.h"
#include "prefix/plan.h"

namespace sdpa {

// A hash table of numbers that are not negative.
struct alignas(8) NumberTable {
  static constexpr int kFree = -1;

  int numbers[2 * kMostSharingSequences], values[2 * kMostSharingSequences];

  // Gives the number's slot, of the first `slots`, a power of two, and tells whether it was there
  // before.
  DEVICE bool insert(int number, int slots, int& slot) {
    for (slot = __umulhi(u32(number) * 0x9e3779b9, slots);; slot = (slot + 1) & (slots - 1)) {
      int found = atomicCAS(numbers + slot, kFree, number);
      if (found == kFree || found == number) return found == number;
    }
  }
};

// A sequence's page at a depth up to which sharing could pay, or a negative number if it has none.
// With a window, that is the first multiple of the least depth inside it. `look` has the members of
// `first_look` in cuda/kernels/decode/sharing.py.
DEVICE int telling_page(const Call& call, const auto& look, int sequence) {
  Batch batch(call, sequence);
  int length = __ldg(batch.at<const int>(call.key_lengths)), depth = look.least_depth.value;
  // Without a window, this load need not wait for the length.
  int page = PageSlot::of(call, batch, depth - 1).entry;
  bool takes_part = true;
  if constexpr (kRagged) {
    const u32* starts = static_cast<const u32*>(call.query_starts.data) + sequence;
    takes_part = __ldg(starts + 1) - __ldg(starts) - 1 < u32(look.most_queries);
  }
  if (kBand || look.window < call.keys) {
    int low = clamp(length, 1, call.keys) - 1 - look.window;
    if constexpr (kBand) low = max(low, __ldg(batch.at<const int>(call.band)));
    depth += clamp(low, 0, call.keys) / look.least_depth * depth;
    page = PageSlot::of(call, batch, depth - 1).entry;
  }
  return page | -!(takes_part & (depth <= length));
}

// Whether two sequences have the same such page. The whole CTA calls it.
template <int kThreads>
DEVICE bool may_share(const Call& call, const auto& look, NumberTable& table) {
  // A warp waits for its longest run of collisions, so the table stays nearly empty where it can.
  int slots = min(32 << (31 - __clz(call.batch_size - 1)), 2 * kMostSharingSequences);
#pragma unroll 1
  for (int i = threadIdx.x; i < call.batch_size; i += kThreads)
    table.values[i] = telling_page(call, look, i);
#pragma unroll 1
  for (int i = threadIdx.x; i < slots; i += kThreads) table.numbers[i] = table.kFree;
  __syncthreads();
  bool is_shared = false;
#pragma unroll 1
  for (int i = threadIdx.x, slot; i < call.batch_size; i += kThreads) {
    if (int page = table.values[i]; page >= 0) is_shared |= table.insert(page, slots, slot);
  }
  return __syncthreads_or(is_shared);
}

}  // namespace sdpa
