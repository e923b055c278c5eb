// The forward pass for calls with few tiles (Flash-Decoding): CTAs split the keys and join their
// results.
//
// Within a CTA, warps split the keys again. Each such warp split has a warp for each 16 rows, and
// takes every kWarpSplits-th slice of kWarpKeys keys through a pipeline of its own, so they never
// wait for each other before the end.
#include "common/tile_queue.h"
#include "decode/combine.h"
#include "decode/schedule.h"
#include "sm80/tiles.h"

namespace sdpa {

static_assert(sizeof(Target) == kTargetBytes);

constexpr int kSplitThreads = 2 * kBlockQ;
constexpr int kWarpSplits = kThreads / kSplitThreads;
constexpr int kScores = kWarpKeys / 2;

struct Stage {
  Tile<KVElement, kWarpKeys, kHeadDim> keys;
  Tile<KVElement, kWarpKeys, kValueDim> values;
};

struct Shared {
  Target targets[kBlockQ];
  union {
    struct {
      Tile<QElement, kBlockQ, kHeadDim> queries;
      Stage pipelines[kWarpSplits][kStages];
    } tiles;
    PartialRow parts[(kSharedBytes - sizeof(targets)) / sizeof(PartialRow)];
  };
};

constexpr int kOutputs = decltype(Stage::values)::kWidth / 2;

// This thread's place in the CTA.
struct WarpRole {
  int split, strip;
  int thread;  // among those of its warp split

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
      stage.keys.template load<kSplitThreads>(thread_, rows_of(call_.key));
      stage.values.template load<kSplitThreads>(thread_, rows_of(call_.value));
      look_ahead();
    }
    return slice;
  }

  DEVICE int key_of(Block slice) const {
    return first_key_ + slice.index * (kWarpSplits * kWarpKeys);
  }

 private:
  static constexpr int kSteps = kWarpKeys / kStep;

  DEVICE void look_ahead() {
    next_ = walk_.next();
    if constexpr (kPaged) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        slots_[step] = page_slot(call_, item_.batch, key_of(next_) + step * kStep);
      }
    }
  }

  DEVICE auto rows_of(const Tensor& array) const {
    auto slot_of = [this](int row) {
      PageSlot slot = slots_[0];
#pragma unroll
      for (int step = 1; step < kSteps; ++step) {
        if (row >= step * kStep) slot = slots_[step];
      }
      return PageSlot{slot.page, slot.place + row % kStep};
    };
    return KeySource::of(array, item_.batch, item_.key_head)
        .rows(array, key_of(next_), item_.keys.end, slot_of);
  }

  const Call& call_;
  const SplitItem& item_;
  int first_key_, thread_;
  Walk walk_;
  Block next_;
  PageSlot slots_[kSteps];
};

// A warp's attention over the slices that it has seen.
struct Attention {
  const Call& call;
  const SplitItem& item;
  Scores rules;
  Fragment<false> fragment;
  Softmax softmax;
  float out[1][kOutputs];

  DEVICE Attention(const Call& call, const SplitItem& item, int strip)
      : call(call), item(item), rules(Scores::of(call, item.batch)), out{} {
    auto row = [&](int r) { return min(16 * strip + strip_row(r), rows_in(item) - 1); };
    fragment = item.fragment(row(0), row(1), 0);
    softmax.reset();
  }

  template <class Queries>
  DEVICE void add(const Queries& queries, Stage& stage, int first_key, Cover cover) {
    const Batch& batch = item.batch;
    fragment.first_column = first_key;
    float scores[1][kScores] = {};
    multiply(scores, queries, rows_of(stage.keys));
    ScoreSite<false> site = {call, batch, fragment};
    rules.apply(scores[0], site, BiasReader(site, item.visibility));
    if (cover != Cover::kFull) {
      item.visibility.visible<kScores>(call, batch, fragment, cover)
          .fill_unset(scores[0], -infinity());
    }
    float factor[2];
    if (softmax.update(scores[0], rules.unit, factor)) scale_rows(out[0], factor);
    if constexpr (kDropout) {
      kept_by_dropout<kScores>(site).fill_unset(scores[0], 0);
    }
    multiply(out, from_values<KVElement>(scores), columns_of(stage.values));
  }
};

template <class Queries>
DEVICE auto hold_if_small(const Queries& queries) {
  if constexpr (4 * Queries::kSteps + kOutputs + kScores <= 128) {
    return hold<1>(queries);
  } else {
    return queries;
  }
}

DEVICE void attend(const Params& params, const SplitItem& item, const WarpRole& role, int rank) {
  const Call& call = params.call;
  int rows = rows_in(item);
  Shared& shared = shared_memory<Shared>();
  Stage* pipeline = shared.tiles.pipelines[role.split];

  int first_key = item.keys.begin + role.split * kWarpKeys;
  constexpr int kRound = kWarpSplits * kWarpKeys;
  auto walk = walk_blocks(ceil_div(item.keys.size(), kRound), [&](int first, int last) {
    return item.cover(call, {first_key + first * kRound, first_key + last * kRound + kWarpKeys});
  });
  Loader loader(call, item, first_key, role.thread, walk);
  Block queue[kStages] = {};  // the slices in the pipeline, oldest first
  auto refill = [&](int stage) {
#pragma unroll
    for (int i = 1; i < kStages; ++i) queue[i - 1] = queue[i];
    queue[kStages - 1] = loader.fill(pipeline[stage]);
  };
  // Keys come first: the sooner memory is busy, the sooner the call ends.
  refill(0);
  shared.tiles.queries.load<kThreads>(threadIdx.x, [&](int row) {
    int query = item.query(row);
    return RowSource<QElement>{item.batch.at<const QElement>(call.query, item.head(row), query),
                               row < rows && query < item.visibility.queries};
  });
  ptx::commit_copies();
#pragma unroll 1
  for (int stage = 1; stage < kStages; ++stage) {
    refill(stage);
    ptx::commit_copies();
  }
  if (int row = threadIdx.x; row < rows) {
    shared.targets[row] = {RowTarget::of(call, item, row), LseTarget::of(call, item, row)};
  }

  Attention attention(call, item, role.strip);
  ptx::wait_copies<kStages - 1>();
  shared.tiles.queries.round<kThreads>(threadIdx.x);
  __syncthreads();
  auto queries = hold_if_small(rows_of(shared.tiles.queries, 16 * role.strip));

  for (int stage = 0; queue[0].exists(); stage = stage + 1 == kStages ? 0 : stage + 1) {
    ptx::wait_copies<kStages - 1>();
    pipeline[stage].keys.round<kSplitThreads>(role.thread);
    pipeline[stage].values.round<kSplitThreads>(role.thread);
    role.sync_split();
    attention.add(queries, pipeline[stage], loader.key_of(queue[0]), queue[0].cover);
    role.sync_split();
    refill(stage);
    ptx::commit_copies();
  }

  __syncthreads();  // the partial results take the tiles' place
  write_strip(shared.parts + role.split * rows + 16 * role.strip, rows - 16 * role.strip,
              attention.out[0], attention.softmax, attention.rules.unit);
  combine<kThreads, 0, kWarpSplits, kRowLanes>(call, item, shared.targets, shared.parts,
                                               Exchange(params.partials, rank), params.tree,
                                               threadIdx.x);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, kResidentCtas)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  int warp = warp_index();
  WarpRole role = {warp / (kBlockQ / 16), warp % (kBlockQ / 16), int(threadIdx.x % kSplitThreads)};
  int rank = blockIdx.x;
  if constexpr (kDrawsTickets) {
    int& drawn = shared_memory<int>();
    if (warp == 0) rank = start_rank(params.tile_queue);
    if (threadIdx.x == 0) drawn = rank;
    __syncthreads();
    rank = drawn;
    __syncthreads();
  }
  SplitScheduler(params.call, params.schedule, rank).for_each_item([&](const SplitItem& item) {
    attend(params, item, role, rank);
  });
}
