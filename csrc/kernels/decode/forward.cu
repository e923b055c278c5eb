// The forward pass for calls with few tiles (Flash-Decoding): CTAs split the keys and join their
// results.
//
// Within a CTA, warps split the keys again. Each such warp split has warps for each 16 rows, and
// takes every kWarpSplits-th slice of kWarpKeys keys through a pipeline of its own, so they never
// wait for each other before the end.
#include "common/tile_queue.h"
#include "decode/combine.h"
#include "decode/schedule.h"
#include "sm80/key_tiles.h"

namespace sdpa {

constexpr int kSplitThreads = 2 * Config::kBlockQ * Config::kColumnParts;
constexpr int kWarpSplits = Config::kThreads / kSplitThreads;
constexpr int kScores = Config::kWarpKeys / 2;

// The tiles, and later the warps' partial results in their place.
using Shared = Config::SharedMemory<Nothing>;

DEVICE auto& values_of(Stage& stage) {
  if constexpr (Config::kLatent) {
    return stage.keys;
  } else {
    return *stage.values;
  }
}

constexpr int kOutputs = Config::kOwnColumns / 2;

// This thread's place in the CTA.
struct WarpRole {
  int split, strip, first_column;
  int thread;  // among those of its warp split

  DEVICE int half() const { return first_column > 0; }

  DEVICE void sync_split() const {
    if constexpr (kSplitThreads == 32) {
      __syncwarp();
    } else {
      ptx::barrier_sync(1 + split, kSplitThreads);
    }
  }
};

// Copies a warp split's slices that are not empty. It looks one slice ahead, so that the page
// table's entries have arrived when they are needed.
template <class Walk>
class Loader {
 public:
  DEVICE Loader(const Call& call, const SplitItem& item, int first_key, int thread, Walk walk)
      : call_(call), item_(item), first_key_(first_key), thread_(thread), walk_(walk) {
    look_ahead();
  }

  // Starts to copy the next slice, if there is one.
  DEVICE Block fill(Stage& stage) {
    Block slice = next_;
    if (slice.exists()) {
      if (kPaged && has_missing_page()) slice.cover = Cover::kMissing;
      stage.keys.template load<kSplitThreads>(thread_, rows_of(call_.key));
      if constexpr (!Config::kLatent)
        values_of(stage).template load<kSplitThreads>(thread_, rows_of(call_.value));
      if constexpr (kTokenKeyScale) load_scales(*stage.key_scales);
      if constexpr (kTokenValueScale) load_scales(*stage.value_scales);
      look_ahead();
    }
    return slice;
  }

  DEVICE int key_of(Block slice) const {
    return first_key_ + slice.index * (kWarpSplits * Config::kWarpKeys);
  }

 private:
  static constexpr int kRounds = ceil_div(Config::kWarpKeys, 32);

  DEVICE void look_ahead() {
    next_ = walk_.next();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      slots_[round] = PageSlot::of(call_, item_.batch, key_of(next_) + 32 * round + lane_index());
    }
  }

  DEVICE bool is_live(int round) const {
    return item_.visibility.live_keys().holds(key_of(next_) + 32 * round + lane_index());
  }

  DEVICE bool has_missing_page() const {
    bool is_missing = false;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      bool is_ours = 32 * round + lane_index() < Config::kWarpKeys && is_live(round);
      is_missing |= is_ours && slots_[round].is_missing(call_);
    }
    return warp_any(is_missing);
  }

  DEVICE auto rows_of(const Tensor& array) const {
    auto pool_row = [this](int row) {
      u32 found = __shfl_sync(kAllLanes, slots_[0].row(call_, is_live(0)), row);
      if constexpr (kRounds == 1) return found;
      u32 later = __shfl_sync(kAllLanes, slots_[kRounds - 1].row(call_, is_live(kRounds - 1)), row);
      return row < 32 ? found : later;
    };
    return KeySource::of(array, item_.batch, item_.key_head)
        .rows(key_of(next_), item_.visibility.keys, pool_row);
  }

  template <class Target>
  DEVICE void load_scales(Target& scales) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (int row = 32 * round + thread_; thread_ < 32 && row < Config::kWarpKeys) {
        scales.load(call_, item_, key_of(next_), row, slots_[round]);
      }
    }
  }

  const Call& call_;
  const SplitItem& item_;
  int first_key_, thread_;
  Walk walk_;
  Block next_;
  PageSlot slots_[kRounds];  // of key 32 * round + lane
};

// A warp's attention over the slices that it has seen.
struct Attention {
  const Call& call;
  const SplitItem& item;
  const WarpRole& role;
  Scores rules;
  Fragment<false> fragment;
  Softmax<LazyRowMax<false>> softmax;
  float key_scale = head_scale<false>(call, item), value_scale = head_scale<true>(call, item);
  float out[1][kOutputs];

  DEVICE Attention(const Call& call, const SplitItem& item, const WarpRole& role)
      : call(call), item(item), role(role), rules(Scores::of(call, item.batch)), out{} {
    auto row = [&](int r) { return min(16 * role.strip + strip_row(r), rows_in(item) - 1); };
    fragment = item.fragment(row(0), row(1), 0);
    softmax.reset();
  }

  template <class Queries>
  DEVICE void add(const Queries& queries, Stage& stage, int first_key, Cover cover) {
    const Batch& batch = item.batch;
    fragment.first_column = first_key;
    float scores[1][kScores] = {};
    if constexpr (Config::kSplitsTerms) {
      find_scores_in_halves(scores, queries, stage.keys);
    } else {
      find_scores(scores, queries, stage.keys, stage.key_scales, key_scale);
    }
    ScoreSite<false> site = {call, batch, fragment};
    rules.apply(scores[0], site, BiasReader(site, item.visibility));
    if (cover != Cover::kFull) mask_scores(scores[0], item.visibility, site, cover);
    float factor[2];
    if (softmax.update(call, scores[0], factor)) scale_rows(out[0], factor);
    if constexpr (kDropout) {
      kept_by_dropout<kScores>(site).fill_unset(scores[0], 0);
    }
    add_values<QElement>(out, scores, values_of(stage), stage.value_scales, role.first_column);
  }

  // The two warps that share rows each take half of the terms, which halves their reads of shared
  // memory. Both get the same sums.
  template <class Queries, class Keys>
  DEVICE void find_scores_in_halves(float (&scores)[1][kScores], const Queries& queries,
                                    Keys& keys) {
    multiply(scores, queries, TileRows<Keys, 2>{keys, 0, role.half()});
    float4* halves = shared_memory<Shared>().tiles.half_scores;
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const float* x = scores[0] + i;
      halves[i / 4 * Config::kThreads + threadIdx.x] = make_float4(x[0], x[1], x[2], x[3]);
    }
    role.sync_split();
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      float4 other = halves[i / 4 * Config::kThreads + (threadIdx.x ^ 32)];
      float* x = scores[0] + i;
      x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
    }
  }
};

template <class Queries>
DEVICE auto hold_if_small(const Queries& queries) {
  if constexpr (Config::kSplitsTerms ||
                (!kWidens && 4 * Queries::kSteps + kOutputs + kScores <= 128)) {
    return hold<1>(queries);
  } else {
    return queries;
  }
}

DEVICE void attend(const Params& params, const SplitItem& item, const WarpRole& role, int cta) {
  const Call& call = params.call;
  int rows = rows_in(item);
  Shared& shared = shared_memory<Shared>();
  Stage* pipeline = shared.tiles.stages + role.split * Config::kStages;

  int first_key = item.keys.begin + role.split * Config::kWarpKeys;
  constexpr int kRound = kWarpSplits * Config::kWarpKeys;
  auto walk = walk_blocks(ceil_div(item.keys.size(), kRound), [&](int first, int last) {
    return item.cover(call,
                      {first_key + first * kRound, first_key + last * kRound + Config::kWarpKeys});
  });
  Loader loader(call, item, first_key, role.thread, walk);
  Block queue[Config::kStages] = {};  // the slices in the pipeline, oldest first
  auto refill = [&](int stage) {
#pragma unroll
    for (int i = 1; i < Config::kStages; ++i) queue[i - 1] = queue[i];
    queue[Config::kStages - 1] = loader.fill(pipeline[stage]);
  };
  // Keys come first: the sooner memory is busy, the sooner the call ends.
  refill(0);
  shared.tiles.queries.load<Config::kThreads>(threadIdx.x, [&](int row) {
    int query = item.query(row);
    return RowSource<QElement>{
        item.batch.at<const QElement>(call.query, item.head(row), item.row_of(query)),
        row < rows && query < item.visibility.queries};
  });
  ptx::commit_copies();
  for_rolled<Config::kStages - 1>([&](int before) {
    refill(before + 1);
    ptx::commit_copies();
  });
  if (int row = threadIdx.x; row < rows) {
    shared.targets[row] = {RowTarget::of(call, item, row), LseTarget::of(call, item, row)};
  }

  Attention attention(call, item, role);
  ptx::wait_copies<Config::kStages - 1>();
  shared.tiles.queries.round<Config::kThreads>(threadIdx.x);
  __syncthreads();
  auto queries = hold_if_small(TileRows<decltype(shared.tiles.queries), 1 + Config::kSplitsTerms>{
      shared.tiles.queries, 16 * role.strip, Config::kSplitsTerms * role.half()});
  if constexpr (Config::kSplitsTerms) __syncthreads();

  for (int stage = 0; queue[0].exists(); stage = stage + 1 == Config::kStages ? 0 : stage + 1) {
    ptx::wait_copies<Config::kStages - 1>();
    pipeline[stage].keys.round<kSplitThreads>(role.thread);
    if constexpr (!Config::kLatent) values_of(pipeline[stage]).round<kSplitThreads>(role.thread);
    role.sync_split();
    attention.add(queries, pipeline[stage], loader.key_of(queue[0]), queue[0].cover);
    role.sync_split();
    refill(stage);
    ptx::commit_copies();
  }

  finish_values(attention.out[0], attention.value_scale);
  __syncthreads();  // the partial results take the tiles' place
  write_strip(shared.parts + role.split * rows + 16 * role.strip, rows - 16 * role.strip,
              attention.out[0], attention.softmax, attention.rules.unit, role.first_column);
  combine<Config::kThreads, 0, kWarpSplits, Config::kRowLanes>(
      call, item, shared.targets, shared.parts, Exchange<Config::kFlagBytes>(params.partials, cta),
      params.tree, threadIdx.x);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, sdpa::Config::kResidentCtas)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  int warp = warp_index();
  WarpRole role = {
      warp / (kSplitThreads / 32), warp / Config::kColumnParts % (Config::kBlockQ / 16),
      warp % Config::kColumnParts * Config::kOwnColumns, int(threadIdx.x % kSplitThreads)};
  int cta = blockIdx.x;
  if constexpr (Config::kDrawsTickets) {
    int& drawn = ptx::shared_memory<int>();
    if (warp == 0) cta = start_order(params.tile_queue);
    if (threadIdx.x == 0) drawn = cta;
    __syncthreads();
    cta = drawn;
    __syncthreads();
  }
  SplitScheduler<Config>(params.call, params.schedule, cta)
      .for_each_item([&](const SplitItem& item) { attend(params, item, role, cta); });
}
