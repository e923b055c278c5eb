// The first kernel of a ragged call. Its first CTA clamps the starts, decides which kernel takes
// the short sequences and how finely to split long tiles, and lists the work. The others fill in
// the rows that no sequence owns.
#include "common/work_list.h"
#include "prefix/first_look.h"

namespace sdpa {

constexpr int kWarps = Config::kThreads / 32;

struct Records {
  int counts[kWorkLists];
  int maxima[kWarps];
  int long_tiles;
  // Of the long sequences and of the short ones: the most blocks of a tile, the blocks of all tiles
  // in each of the lists by length, and how many of those are listed.
  int longest[2];
  u32 work[2][kWorkLists], listed[2][kWorkLists];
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

// The list by length of a tile with so many blocks.
DEVICE int list_of(int blocks) { return max(kWorkLists - 32 + __clz(blocks | 1), 1); }

// A sequence's tiles.
struct Sequence {
  Visibility visibility;
  int index, tiles, shortest, longest;

  // The warps take turns, since few sequences of a step are long.
  static DEVICE Sequence own(const Params& params, int first) {
    const Call& call = params.call;
    int index = first + lane_index() * kWarps + threadIdx.x / 32;
    if (index >= call.batch_size) return {};
    Visibility visibility = Visibility::of(call, Batch(call, index));
    if (visibility.queries == 0) return {};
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

  // Whether the decode kernel could take it.
  DEVICE bool is_short(const Params& params) const {
    return visibility.queries <= params.few_queries;
  }

  DEVICE u32 work() const { return u32(shortest + longest + 2) / 2 * tiles; }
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

  // Whole warps call `visit`, for each long sequence.
  template <class Visit>
  DEVICE void for_each_long(Visit visit) const {
    for_own([&](const Sequence& own) {
      for (u32 left = __ballot_sync(kAllLanes, !own.is_short(params_)); left; left &= left - 1) {
        visit(own.from(__ffs(left) - 1));
      }
    });
  }

 private:
  const Params& params_;
  Sequence first_;
};

DEVICE void measure(const Params& params, const Sequences& sequences, Shared& shared) {
  sequences.for_own([&](const Sequence& own) {
    if (!own.tiles) return;
    bool is_short = own.is_short(params);
    atomicMax(&shared.longest[is_short], max(own.longest, 1));
    atomicAdd(&shared.work[is_short][list_of(own.longest)], own.work());
    if (!is_short) atomicAdd(&shared.long_tiles, own.tiles);
  });
  __syncthreads();
}

// The blocks of the long or the short sequences in the lists before `end`.
DEVICE float work_before(const Shared& shared, bool is_short, int end = kWorkLists) {
  u32 sum = 0;
#pragma unroll
  for (int i = 1; i < kWorkLists; ++i) sum += i < end ? shared.work[is_short][i] : 0;
  return sum;
}

// The forward kernel may take the short sequences too. Memory bounds them and arithmetic the long
// ones, so side by side they end sooner. Both kinds then go from their longest tiles to their
// shortest, at rates that let them end together.
struct Mix {
  static constexpr float kShortBlock =
      0.7;  // its time, where one warpgroup has all of a tile's rows

  float work[2], time;

  DEVICE Mix(const Params& params, const Shared& shared)
      : work{work_before(shared, false), Config::kMayMix ? work_before(shared, true) : 0},
        time((work[0] + kShortBlock * work[1]) * params.share) {}

  DEVICE bool pays(const Shared& shared) const {
    float longest = fmaxf(shared.longest[0], kShortBlock * shared.longest[1]);
    return work[1] > 0 && 2 * work[0] >= work[1] && 2 * longest <= time;
  }

  // The sequence's nth tile should start after x + y * nth of the lists.
  DEVICE float2 starts(const Params& params, const Sequence& sequence, Shared& shared) const {
    bool is_short = sequence.is_short(params);
    int list = list_of(sequence.longest);
    float ahead = atomicAdd(&shared.listed[is_short][list], sequence.work());
    float latest = 1 - sequence.longest * ptx::reciprocal(time);
    float rate = (kWorkLists - 1) * latest * ptx::reciprocal(is_short ? work[1] : work[0]);
    return make_float2((work_before(shared, is_short, list) + ahead) * rate,
                       0.5f * (sequence.shortest + sequence.longest + 2) * rate);
  }
};

constexpr int kUnsplit = 1 << 29;

// The most blocks in a part, so that the CTAs finish soonest. Each lane tries one value.
DEVICE int choose_part_blocks(const Params& params, const Sequences& sequences, float work,
                              Shared& shared) {
  constexpr int kLeastBlocks = 4;
  constexpr float kItemCost = 1, kPartCost = 2, kMergeCost = 2;
  if (params.most_parts == 0 || shared.longest[0] <= kLeastBlocks) return kUnsplit;
  float at_worst = ceilf(shared.long_tiles * params.share - 1e-3f) * shared.longest[0];
  if (at_worst <= work * params.share + kPartCost + kMergeCost) return kUnsplit;

  int lane = lane_index(), splits = lane < 16 ? lane + 1 : 4 * lane - 44;
  int part_blocks = max(ceil_div(shared.longest[0], splits), kLeastBlocks);
  Estimate own = {};
  sequences.for_each_long([&](const Sequence& sequence) {
    int parts = sequence.parts(part_blocks);
    float items = float(sequence.tiles) * parts;
    float cost = 0.5f * (sequence.shortest + sequence.longest) * sequence.tiles +
                 items * (parts > 1 ? kPartCost : kItemCost);
    own.work += cost, own.parts += parts > 1 ? items : 0;
    if (2 * sequence.longest > part_blocks) own.long_work += cost, own.long_items += items;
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

// A warp lists its lanes' sequences, of which those that are not listed have no tiles. Each lane
// takes its own if that has few entries, and all share each other one.
DEVICE void list_entries(const Params& params, const Sequence& own, int part_blocks, bool is_mixed,
                         const Mix& mix, Shared& shared) {
  constexpr int kFewEntries = 2;
  int own_parts = own.parts(part_blocks);
  int own_first =
      own.tiles && own_parts > 1 ? atomicAdd(&shared.counts[0], own.tiles * own_parts) : 0;
  float2 own_starts = is_mixed && own.tiles ? mix.starts(params, own, shared) : float2{};
  bool has_many = own.tiles * own_parts > kFewEntries;
  u32 left = __ballot_sync(kAllLanes, has_many);
  for (bool is_alone = true; is_alone || left; is_alone = false) {
    int lane = is_alone ? lane_index() : __ffs(left) - 1;
    if (!is_alone) left &= left - 1;
    auto get = [&](auto x) { return __shfl_sync(kAllLanes, x, lane); };
    Sequence sequence = own.from(lane);
    int count = is_alone && has_many ? 0 : sequence.tiles, parts = get(own_parts),
        first = get(own_first);
    float2 starts = make_float2(get(own_starts.x), get(own_starts.y));
    bool goes_by_heads = is_mixed && 2 * sequence.shortest > sequence.longest;
#pragma unroll 1
    for (int i = is_alone ? 0 : lane_index(); i < count * parts; i += is_alone ? 1 : 32) {
      int part = parts > 1 ? u32(i) / count : 0, tile = count - 1 - (i - part * count);
      int which = parts > 1  ? 0
                  : is_mixed ? 1 + clamp(starts.x + starts.y * i, 0, kWorkLists - 2)
                             : list_of(blocks_of(params, sequence.visibility, tile));
      int index = parts > 1 ? first + i : atomicAdd(&shared.counts[which], 1);
      WorkList(params.call).at(which, index) = {
          sequence.index, tile, u16(part), u16(parts - 1 - part), goes_by_heads ? -count : count};
    }
  }
}

template <class C>
DEVICE bool short_ones_may_share(const typename C::Params& params, Shared& shared) {
  if constexpr (C::kMayShare)
    return may_share<C::kThreads>(params.call, params.first_look, *shared.pages);
  __syncthreads();
  return false;
}

DEVICE void list_work(const Params& params, Shared& shared) {
  if (threadIdx.x < sizeof(Records) / sizeof(int)) reinterpret_cast<int*>(&shared)[threadIdx.x] = 0;
  // It comes first, since its one wait for memory also fetches the starts and the lengths.
  bool shares = short_ones_may_share<Config>(params, shared);
  clamp_starts(params.call, shared);
  Sequences sequences(params);
  measure(params, sequences, shared);
  int few_queries = shared.longest[1] ? params.few_queries : 0;
  if (shared.longest[0]) {
    Mix mix(params, shared);
    bool is_mixed = Config::kMayMix && !shares && mix.pays(shared);
    int part_blocks =
        is_mixed ? kUnsplit : choose_part_blocks(params, sequences, mix.work[0], shared);
    sequences.for_own([&](Sequence own) {
      if (own.is_short(params) && !is_mixed) own.tiles = 0;
      list_entries(params, own, part_blocks, is_mixed, mix, shared);
    });
    if (is_mixed) few_queries = 0;
  }
  WorkList list(params.call);
  __syncthreads();
  if (threadIdx.x == 0) {
    list.few_queries() = few_queries, list.may_share() = shares, *list.attendance() = 0;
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
