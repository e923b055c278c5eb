// Puts a selection's lists in the form of common/selection.h. A CTA takes one list.
//
// A bitmap in shared memory sorts the entries and finds the repeats. It covers a window of blocks,
// and each window starts at the least entry that is left, so time follows the picks.
#include "common/selection.h"

namespace sdpa {

constexpr int kWarps = Config::kThreads / 32;
constexpr int kWindow = 32 * Config::kOwnWords * Config::kThreads;
constexpr int kNoEntry = 0x7fffffff;
static_assert(kWindow <= 1 << 16, "places in a window are staged as 16 bits");

struct Records {
  int counts[kWarps], later[kWarps];
};
using Shared = Config::SharedMemory<Records>;

// The blocks that the rows of a list may see.
DEVICE Span visible_blocks(const Call& call, int sequence, int first_row) {
  if (sequence < 0) return {0, 0};
  Batch batch(call, sequence);
  int query = first_row - first_row_of(call, batch);
  Span keys = Visibility::of(call, batch).keys_seen_by({query, query + kSelectionRows});
  if (keys.empty()) return {0, 0};
  return {keys.begin / kSelectionBlock, ceil_div(keys.end, kSelectionBlock)};
}

// Sets the bits of the entries in the window that starts with `blocks`. Gives the thread's least
// entry after the window.
DEVICE int mark(Shared& shared, const int* entries, int picks, Span blocks) {
  int later = kNoEntry;
  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x; first < picks; first += kAtOnce * Config::kThreads) {
    int found[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int pick = first + i * Config::kThreads;
      found[i] = pick < picks ? __ldg(entries + pick) : -1;
    }
#pragma unroll
    for (int entry : found) {
      if (!blocks.holds(entry)) continue;
      u32 place = entry - blocks.begin;
      if (place < kWindow) {
        atomicOr(&shared.bitmap[place / 32], 1u << place % 32);
      } else {
        later = min(later, entry);
      }
    }
  }
  return later;
}

// Writes the window's entries to `target` in order, and tells how many there are. `later` becomes
// the least of all threads'.
DEVICE int emit(Shared& shared, int* target, int first_block, int& later) {
  u32 words[Config::kOwnWords];
  int own = 0;
#pragma unroll
  for (int i = 0; i < Config::kOwnWords; ++i) {
    words[i] = shared.bitmap[threadIdx.x * Config::kOwnWords + i];
    own += __popc(words[i]);
  }
  int place = sum_before(own);
  later = __reduce_min_sync(kAllLanes, later);
  if (lane_index() == 31)
    shared.counts[threadIdx.x / 32] = place + own, shared.later[threadIdx.x / 32] = later;
  __syncthreads();

  int count = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < int(threadIdx.x / 32)) place += shared.counts[warp];
    count += shared.counts[warp], later = min(later, shared.later[warp]);
  }
#pragma unroll
  for (int i = 0; i < Config::kOwnWords; ++i) {
    int first = 32 * (threadIdx.x * Config::kOwnWords + i);
    for (u32 left = words[i]; left; left &= left - 1)
      shared.staged[place++] = first + __ffs(left) - 1;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += Config::kThreads)
    target[i] = first_block + shared.staged[i];
  return count;
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  Shared& shared = shared_memory<Shared>();
  u32 group = blockIdx.x % call.lists.heads, nth = blockIdx.x / call.lists.heads % call.lists.rows;
  int entry = blockIdx.x / call.lists.heads / call.lists.rows, row = nth * kSelectionRows;
  int sequence = kRagged ? sequence_of(call, row) : entry, count = 0;
  Batch batch(call, entry);
  int* list = batch.at<int>(call.lists, group, nth);
  for (Span blocks = visible_blocks(call, sequence, row); !blocks.empty();) {
#pragma unroll
    for (int i = 0; i < Config::kOwnWords; ++i)
      shared.bitmap[i * Config::kThreads + threadIdx.x] = 0;
    __syncthreads();
    int later = mark(shared, batch.at<const int>(call.selection, group, nth), params.picks, blocks);
    __syncthreads();
    count += emit(shared, list + List::kFirstEntry + count, blocks.begin, later);
    blocks.begin = later;
  }
  if (threadIdx.x == 0) list[List::kCount] = count, list[List::kSequence] = sequence;
}
