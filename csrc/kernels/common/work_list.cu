// The first kernel of a ragged call. Its first CTA clamps the starts, decides how finely to split
// long tiles, and lists the work. The others fill in the rows that no sequence owns.
#include "common/work_list.h"

namespace sdpa {

constexpr int kWarps = Config::kThreads / 32;

struct Records {
  int counts[kWorkLists];
  int maxima[kWarps];
  int longest;
};
using Shared = Config::SharedMemory<Records>;

DEVICE int clamped_start(const Call& call, int index) {
  const int* starts = static_cast<const int*>(call.query_starts.data);
  return clamp(__ldg(starts + min(index, call.batch_size)), 0, call.queries);
}

// Each start becomes the largest so far, as in core/ragged.py.
DEVICE void clamp_starts(const Call& call, Shared& shared) {
  for (int first = 0, before = 0; first <= call.batch_size; first += Config::kThreads) {
    int index = first + threadIdx.x, start = max(clamped_start(call, index), before);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      start = max(start, __shfl_up_sync(kAllLanes, start, distance));
    }
    if (lane_index() == 31) shared.maxima[threadIdx.x / 32] = start;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      before = max(before, shared.maxima[warp]);
      if (warp < int(threadIdx.x / 32)) start = max(start, before);
    }
    if (index <= call.batch_size) static_cast<int*>(call.row_starts.data)[index] = start;
    __syncthreads();
  }
}

// The blocks of keys that one of a sequence's tiles visits.
DEVICE int blocks_of(const Params& params, const Visibility& visibility, u32 tile) {
  int first = tile * Config::kUsedRows / params.pack,
      last = ((tile + 1) * Config::kUsedRows - 1) / params.pack;
  Span keys = visibility.keys_seen_by({first, last + 1});
  return keys.empty() ? 0
                      : u32(keys.end + Config::kBlockKV - 1) / Config::kBlockKV -
                            u32(keys.begin) / Config::kBlockKV;
}

// A sequence's tiles. One that the decode kernel takes has none.
struct Sequence {
  Visibility visibility;
  int index, tiles, shortest, longest;

  // The warps take turns, since few sequences of a step are long.
  static DEVICE Sequence own(const Params& params, int first) {
    const Call& call = params.call;
    int index = first + lane_index() * kWarps + threadIdx.x / 32;
    if (index >= call.batch_size) return {};
    Visibility visibility = Visibility::of(call, Batch(call, index));
    if (visibility.queries <= params.few_queries) return {};
    int tiles =
        (u32(visibility.queries) * params.pack.value + Config::kUsedRows - 1) / Config::kUsedRows;
    return {visibility, index, tiles, blocks_of(params, visibility, 0),
            blocks_of(params, visibility, tiles - 1)};
  }

  DEVICE Sequence from(int lane) const {
    auto get = [&](int x) { return __shfl_sync(kAllLanes, x, lane); };
    return {
        {get(visibility.queries), get(visibility.keys), get(visibility.low), get(visibility.high)},
        get(index),
        get(tiles),
        get(shortest),
        get(longest)};
  }

  DEVICE int parts(u32 part_blocks) const { return (max(longest, 1) - 1u) / part_blocks + 1; }
};

// Each thread's sequence among the first kThreads is found once. Most steps have no more.
class Sequences {
 public:
  DEVICE explicit Sequences(const Params& params)
      : params_(params), first_(Sequence::own(params, 0)) {}

  template <class Visit>
  DEVICE void for_own(Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < params_.call.batch_size; first += Config::kThreads) {
      visit(first ? Sequence::own(params_, first) : first_);
    }
  }

  // Whole warps call `visit`, for each sequence that has tiles.
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    for_own([&](const Sequence& own) {
      for (u32 left = __ballot_sync(kAllLanes, own.tiles); left; left &= left - 1) {
        visit(own.from(__ffs(left) - 1));
      }
    });
  }

 private:
  const Params& params_;
  Sequence first_;
};

// The most blocks in a part, so that the CTAs finish soonest. Each lane tries one value.
DEVICE int choose_part_blocks(const Params& params, const Sequences& sequences, Shared& shared) {
  constexpr int kUnsplit = 1 << 29, kLeastBlocks = 4;
  constexpr float kItemCost = 1, kPartCost = 2, kMergeCost = 2;
  if (params.most_parts == 0) return kUnsplit;
  sequences.for_own([&](const Sequence& own) {
    if (own.tiles) atomicMax(&shared.longest, own.longest);
  });
  __syncthreads();
  if (shared.longest <= kLeastBlocks) return kUnsplit;

  int lane = lane_index(), splits = lane < 16 ? lane + 1 : 4 * lane - 44;
  int part_blocks = max(ceil_div(shared.longest, splits), kLeastBlocks);
  Estimate own = {};
  sequences.for_each([&](const Sequence& sequence) {
    int parts = sequence.parts(part_blocks);
    float items = float(sequence.tiles) * parts;
    float work = 0.5f * (sequence.shortest + sequence.longest) * sequence.tiles +
                 items * (parts > 1 ? kPartCost : kItemCost);
    own.work += work, own.parts += parts > 1 ? items : 0;
    if (2 * sequence.longest > part_blocks) own.long_work += work, own.long_items += items;
  });
  shared.estimates[32 * warp_index() + lane] = own;
  __syncthreads();

  Estimate all = {};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const Estimate& part = shared.estimates[32 * warp + lane];
    all.work += part.work, all.parts += part.parts;
    all.long_work += part.long_work, all.long_items += part.long_items;
  }
  float waves = ceilf(all.long_items * params.share - 1e-3f);
  float time = fmaxf(all.work * params.share,
                     fmaxf(waves * all.long_work * ptx::reciprocal(all.long_items), part_blocks));
  time = all.parts > params.most_parts ? infinity() : time + (all.parts > 0) * kMergeCost;
  u32 best = __reduce_min_sync(kAllLanes, (__float_as_uint(time) & ~31u) | lane);
  return __shfl_sync(kAllLanes, part_blocks, best % 32);
}

DEVICE void list_work(const Params& params, Shared& shared) {
  if (threadIdx.x < kWorkLists) shared.counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared.longest = 0;
  clamp_starts(params.call, shared);
  Sequences sequences(params);
  int part_blocks = choose_part_blocks(params, sequences, shared);
  WorkList list(params.call);
  sequences.for_each([&](const Sequence& sequence) {
    int count = sequence.tiles, parts = sequence.parts(part_blocks), first = 0;
    if (parts > 1 && lane_index() == 0) first = atomicAdd(&shared.counts[0], count * parts);
    first = uniform(first);
#pragma unroll 1
    for (int i = lane_index(); i < count * parts; i += 32) {
      int part = parts > 1 ? u32(i) / count : 0, tile = count - 1 - (i - part * count);
      int which =
          parts > 1
              ? 0
              : max(kWorkLists - 32 + __clz(blocks_of(params, sequence.visibility, tile) | 1), 1);
      int index = parts > 1 ? first + i : atomicAdd(&shared.counts[which], 1);
      list.at(which, index) = {sequence.index, tile, u16(part), u16(parts - 1 - part), count};
    }
  });
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int i = 0, end = 0; i < kWorkLists; ++i) list.ends()[i] = end += shared.counts[i];
  }
}

// Warp `warp` of `warps` takes its share of the rows before the first start and after the last.
DEVICE void fill_padding(const Call& call, int warp, int warps) {
  int end = 0;
  for (int i = lane_index(); i <= call.batch_size; i += 32) end = max(end, clamped_start(call, i));
  int begin = clamped_start(call, 0), owned = __reduce_max_sync(kAllLanes, end) - begin;
  Batch batch(call, 0);
  for (int nth = warp; nth < call.queries - owned; nth += warps) {
    int row = nth < begin ? nth : nth + owned;
    uint4* out = reinterpret_cast<uint4*>(batch.at<OutElement>(call.out, 0, row));
    int chunks = call.heads * (kValueDim * sizeof(OutElement) / 16);
    for (int i = lane_index(); i < chunks; i += 32) out[i] = make_uint4(0, 0, 0, 0);
    for (int head = lane_index(); head < call.heads; head += 32) {
      *batch.at<float>(call.residual, head, row) = -infinity();
    }
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  if (blockIdx.x == 0) {
    list_work(params, shared_memory<Shared>());
  } else {
    fill_padding(params.call, (blockIdx.x - 1) * kWarps + warp_index(), (gridDim.x - 1) * kWarps);
  }
}
