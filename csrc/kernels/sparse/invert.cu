// Sorts the entries of a selection whose lists are shared by tiles of queries (sparse/inverted.h).
// Those are few, and one counting sort takes less time than the dozen launches of XLA's sort.
//
// A CTA has a window of one key head's buckets, and each of its warps a run of all that head's
// entries. A bucket takes them in the order of the warps, which makes the sort stable.
#include "common/call.h"

namespace sdpa {

constexpr int kWarps = Config::kThreads / 32, kWindow = Config::kWindow, kNoBlock = 0x7fffffff;

struct Records {
  int before;  // the entries in the buckets before the window
  int totals[kWindow / 32];
};
using Shared = Config::SharedMemory<Records>;

// Calls `visit(number, block)` for the warp's entries, 32 at a time and in order.
DEVICE void for_own_entries(const Params& params, u32 segment, auto visit) {
  constexpr int kAtOnce = 8;
  const Call& call = params.call;
  const auto& inverted = params.inverted;
  Batch batch(call, segment / inverted.key_heads);
  int first_head = segment % inverted.key_heads * call.group;
  int each = round_up(ceil_div(params.entries, kWarps), 32);
  int begin = warp_index() * each, end = min(begin + each, params.entries);
#pragma unroll 1
  for (int first = begin; first < end; first += 32 * kAtOnce) {
    int blocks[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int nth = first + 32 * i + lane_index();
      u32 pack = nth / inverted.slots;
      u32 group = u32(first_head + pack % inverted.packs * Config::kListPack) / kListHeads;
      const int* list = batch.at<const int>(call.selection, group, pack / inverted.packs);
      blocks[i] = nth < end ? __ldg(list + nth % inverted.slots) : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + 32 * i >= end) break;
      bool names_keys = u32(blocks[i]) < inverted.tiles.value - 1;
      visit(segment * params.entries + first + 32 * i + lane_index(),
            names_keys ? blocks[i] : kNoBlock);
    }
  }
}

// Turns each warp's count of a bucket into the place of its first entry there. Gives the place of
// the thread's bucket, if it has one.
DEVICE int find_places(Shared& shared, int first_place) {
  int bucket = threadIdx.x, total = 0;
  if (bucket < kWindow) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += shared.counts[warp * kWindow + bucket];
  }
  int start = first_place + shared.before + sum_before(total);
  int of_warp = __reduce_add_sync(kAllLanes, total);
  if (bucket < kWindow && lane_index() == 0) shared.totals[bucket / 32] = of_warp;
  __syncthreads();
  if (bucket >= kWindow) return 0;
#pragma unroll
  for (int warp = 0; warp < kWindow / 32; ++warp)
    start += warp < bucket / 32 ? shared.totals[warp] : 0;
  int place = start;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    int& count = shared.counts[warp * kWindow + bucket];
    int next = place + count;
    count = place, place = next;
  }
  return start;
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  int buckets = params.inverted.tiles.value, windows = ceil_div(buckets, kWindow);
  int segment = blockIdx.x / windows, first = blockIdx.x % windows * kWindow;
  int* counts = shared.counts + warp_index() * kWindow;
#pragma unroll
  for (int i = 0; i < kWindow; i += 32) counts[i + lane_index()] = 0;
  if (threadIdx.x == 0) shared.before = 0;
  __syncthreads();

  int before = 0;
  for_own_entries(params, segment, [&](u32, int block) {
    before += block < first;
    if (u32(block - first) < kWindow) atomicAdd(counts + (block - first), 1);
  });
  before = __reduce_add_sync(kAllLanes, before);
  if (lane_index() == 0) atomicAdd(&shared.before, before);
  __syncthreads();

  int start = find_places(shared, segment * params.entries), bucket = first + threadIdx.x;
  if (threadIdx.x < kWindow && bucket < buckets)
    static_cast<int*>(params.call.starts.data)[segment * buckets + bucket] = start;
  __syncthreads();

  for_own_entries(params, segment, [&](u32 number, int block) {
    bool is_ours = u32(block - first) < kWindow;
    // A match takes a step for each different value.
    u32 alike = __match_any_sync(kAllLanes, is_ours ? block : kNoBlock);
    int rank = __popc(alike & ((1u << lane_index()) - 1));
    if (is_ours) static_cast<u32*>(params.call.entries.data)[counts[block - first] + rank] = number;
    __syncwarp();
    if (is_ours && rank == 0) counts[block - first] += __popc(alike);
    __syncwarp();
  });
}
