// Chooses one row's best blocks from its ranks, by radix: three histograms find the kth rank, and
// the blocks at or above it are then written in their own order.
#include "top/ranks.h"

namespace sdpa {

constexpr int kThreads = Config::kThreads, kWarps = kThreads / 32, kBlock = Config::kBlock;
constexpr int kBins = 2048, kOwnBins = kBins / kThreads, kAtOnce = 8;

// The blocks above `rank` are taken, and the first `ties` that have it.
struct Threshold {
  u32 rank;
  int ties;
};

struct Records {
  int above[kWarps], tied[kWarps];
  Threshold threshold;
};
using Shared = Config::SharedMemory<Records>;

// A block's rank lies in the place of its first key, and its best key in that of its second.
struct Row {
  u32* ranks;
  Span blocks;

  // Calls `visit(block, rank)` in the whole warp, for 32 of its share of the blocks at a time.
  DEVICE void for_own_blocks(auto visit) const {
    int each = round_up(ceil_div(blocks.size(), kWarps), 32);
    int begin = blocks.begin + warp_index() * each, end = min(begin + each, blocks.end);
    for (int first = begin + lane_index(); first - lane_index() < end; first += 32 * kAtOnce) {
      u32 found[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        found[i] = first + 32 * i < end ? ranks[(first + 32 * i) * kBlock] : kHidden;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(first + 32 * i, found[i]);
    }
  }
};

template <class Places = MaskCaptures>
DEVICE bool is_visible(const Call& call, const Batch& batch, const Visibility& visibility, int head,
                       int query, int key) {
  if (!visibility.sees(call, batch, head, query, key)) return false;
  if constexpr (kMaskMod) {
    ModIndices indices = {call, batch};
    return mask_mod(Captures<Places>{call, batch}, indices.b(), indices.h(head), indices.q(query),
                    indices.kv(key));
  }
  return true;
}

// Gives each block the best rank of its visible keys. scores.cu may not have written the others.
DEVICE void rank_blocks(const Row& row, auto sees) {
  for (int block = row.blocks.begin + threadIdx.x; block < row.blocks.end; block += kThreads) {
    u32 *ranks = row.ranks + block * kBlock, best = kHidden, best_key = 0;
    for_rolled<kBlock>([&](int i) {
      u32 rank = sees(block * kBlock + i) ? ranks[i] : kHidden;
      if (rank > best) best = rank, best_key = block * kBlock + i;
    });
    ranks[0] = best;
    if constexpr (kBlock > 1) ranks[1] = best_key;
  }
}

DEVICE int sum_of_warps(const int (&counts)[kWarps], int warps) {
  return __reduce_add_sync(kAllLanes, lane_index() < warps ? counts[lane_index()] : 0);
}

// Adds the kBits bits from kShift on to a threshold that has those above them. `ties` counts the
// blocks that are still wanted among those with such bits.
template <int kShift, int kBits>
DEVICE void refine(Shared& shared, const Row& row, Threshold& threshold) {
  constexpr u32 kKnown = u32(~0ull << (kShift + kBits)), kDigit = (1 << kBits) - 1;
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) shared.bins[i * kThreads + threadIdx.x] = 0;
  __syncthreads();
  if (threadIdx.x == 0) shared.threshold = {kHidden, 0};  // stays if too few are visible
  row.for_own_blocks([&](int, u32 rank) {
    if (rank != kHidden && (rank & kKnown) == threshold.rank)
      atomicAdd(&shared.bins[rank >> kShift & kDigit], 1);
  });
  __syncthreads();
  int highest = kBins - 1 - threadIdx.x * kOwnBins, counts[kOwnBins], own = 0;
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) own += counts[i] = shared.bins[highest - i];
  int higher = sum_before(own);
  if (lane_index() == 31) shared.above[threadIdx.x / 32] = higher + own;
  __syncthreads();
  higher += sum_of_warps(shared.above, warp_index());
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) {
    if (higher < threshold.ties && threshold.ties <= higher + counts[i])
      shared.threshold = {threshold.rank | u32(highest - i) << kShift, threshold.ties - higher};
    higher += counts[i];
  }
  __syncthreads();
  threshold = shared.threshold;
}

// Calls `put(place, block, rank)` for each block that is taken, and tells how many are.
DEVICE int take(Shared& shared, const Row& row, Threshold threshold, auto put) {
  int above = 0, tied = 0;
  row.for_own_blocks(
      [&](int, u32 rank) { above += rank > threshold.rank, tied += rank == threshold.rank; });
  above = __reduce_add_sync(kAllLanes, above), tied = __reduce_add_sync(kAllLanes, tied);
  if (lane_index() == 0)
    shared.above[threadIdx.x / 32] = above, shared.tied[threadIdx.x / 32] = tied;
  __syncthreads();
  int room = max(threshold.ties - sum_of_warps(shared.tied, warp_index()), 0);
  int place = sum_of_warps(shared.above, warp_index()) + threshold.ties - room;
  u32 before = (1u << lane_index()) - 1;
  room = min(room, tied);
  row.for_own_blocks([&](int block, u32 rank) {
    bool is_taken = rank > threshold.rank;
    if (room > 0) {
      u32 ties = __ballot_sync(kAllLanes, rank == threshold.rank);
      is_taken |= rank == threshold.rank && __popc(ties & before) < room;
      room -= __popc(ties);
    }
    u32 taken = __ballot_sync(kAllLanes, is_taken);
    if (is_taken) put(place + __popc(taken & before), block, rank);
    place += __popc(taken);
  });
  return sum_of_warps(shared.above, kWarps) + threshold.ties;
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  Shared& shared = shared_memory<Shared>();
  auto tile = TopTile<Config::kTokens>::at(params, blockIdx.x / Config::kTokens);
  int at = tile.rows.begin + blockIdx.x % Config::kTokens, k = call.top_keys.columns;
  if (at >= tile.rows.end) return;

  int sequence = kRagged ? sequence_of(call, at) : tile.entry;
  Batch batch(call, max(sequence, 0));
  Visibility visibility = Visibility::of(call, batch);
  int query = at - first_row_of(call, batch);
  Span keys = sequence < 0 ? Span{0, 0} : visibility.keys_seen_by({query, query + 1});
  Row row = {static_cast<u32*>(params.ranks.data) + i64(blockIdx.x) * params.ranks.columns,
             keys.empty() ? Span{0, 0} : Span{keys.begin / kBlock, ceil_div(keys.end, kBlock)}};
  if constexpr (kBlock > 1 || kHasLookups) {
    rank_blocks(row, [&](int key) {
      return is_visible(call, batch, visibility, tile.key_head * call.group, query, key);
    });
    __syncthreads();
  }

  Threshold threshold = {kHidden, 0};
  if (row.blocks.size() > k) {
    threshold.ties = k;
    refine<21, 11>(shared, row, threshold);
    if (threshold.ties) refine<10, 11>(shared, row, threshold);
    if (threshold.ties) refine<0, 10>(shared, row, threshold);
  }
  bool sees_past_table = kPaged && sequence >= 0 && query + visibility.high >= call.keys &&
                         batch.value_or(call.key_lengths, 0) > call.keys;
  float* scores = batch.at<float>(call.top_scores, tile.key_head, at);
  int* chosen = batch.at<int>(call.top_keys, tile.key_head, at);
  auto put = [&](int place, int key, float score) {
    chosen[place] = key, scores[place] = sees_past_table ? not_a_number() : score;
  };
  int count = take(shared, row, threshold, [&](int place, int block, u32 rank) {
    put(place, kBlock > 1 ? row.ranks[block * kBlock + 1] : block, score_of(rank));
  });
  for (int place = count + threadIdx.x; place < k; place += kThreads) put(place, -1, -infinity());
}
