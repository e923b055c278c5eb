// The main loop of the kernels whose warps stream keys for few rows: decode/forward.cu and
// prefix/forward.cu.
//
// Within a CTA, warps split the keys. Each such warp split has warps for each 16 rows, and takes
// every kWarpSplits-th slice of kWarpKeys keys through a pipeline of its own, so they never wait
// for each other before the end. C has the fields of KeyLoop (cuda/kernels/decode/config.py).
#pragma once

#include "common/partial.h"
#include "ptx/barrier.h"
#include "sm80/key_tiles.h"

namespace sdpa {

// This thread's place in the CTA.
template <class C>
struct WarpRole {
  static constexpr int kSplitThreads = 2 * C::kBlockQ * C::kColumnParts;

  int split, strip, first_column;
  int thread;  // among those of its warp split

  static DEVICE WarpRole own() {
    int warp = warp_index();
    return {warp / (kSplitThreads / 32), warp / C::kColumnParts % (C::kBlockQ / 16),
            warp % C::kColumnParts * C::kOwnColumns, int(threadIdx.x % kSplitThreads)};
  }

  DEVICE int half() const { return first_column > 0; }

  DEVICE void sync_split() const {
    if constexpr (kSplitThreads == 32) {
      __syncwarp();
    } else {
      ptx::barrier_sync(1 + split, kSplitThreads);
    }
  }
};

template <class C>
DEVICE auto& values_of(auto& stage) {
  if constexpr (C::kLatent) {
    return stage.keys;
  } else {
    return *stage.values;
  }
}

// Copies a warp split's slices that are not empty.
//
// A load from the page table returns only after the copies that were started before it, so waiting
// for one drains the pipeline. With kWholeSteps, pages are whole steps of 16 keys, and a warp holds
// the entries of 32 steps and loads those of the next 32. Otherwise it looks one slice ahead.
template <class C, class Item, class Walk>
class SliceLoader {
 public:
  DEVICE SliceLoader(const Call& call, const Item& item, int first_key, int thread, Walk walk)
      : call_(call), item_(item), first_key_(first_key), thread_(thread), walk_(walk) {
    if constexpr (C::kWholeSteps) entries_ = entry_in(0), later_entries_ = entry_in(1);
    look_ahead();
  }

  // Starts to copy the next slice, if there is one.
  DEVICE Block fill(auto& stage) {
    Block slice = next_;
    if (slice.exists()) {
      if constexpr (C::kWholeSteps) take_slots();
      if (kPaged && has_missing_page()) slice.cover = Cover::kMissing;
      stage.keys.template load<kSplitThreads>(thread_, rows_of(call_.key));
      if constexpr (!C::kLatent)
        values_of<C>(stage).template load<kSplitThreads>(thread_, rows_of(call_.value));
      if constexpr (kTokenKeyScale) load_scales(*stage.key_scales);
      if constexpr (kTokenValueScale) load_scales(*stage.value_scales);
      look_ahead();
    }
    return slice;
  }

  DEVICE int key_of(Block slice) const {
    return first_key_ + slice.index * (C::kWarpSplits * C::kWarpKeys);
  }

 private:
  static constexpr int kSplitThreads = WarpRole<C>::kSplitThreads;
  static constexpr int kRounds = ceil_div(C::kWarpKeys, 32);
  static constexpr int kSteps = C::kWarpKeys / 16, kRunSlices = 32 / kSteps;
  static constexpr bool kLoadsRunAhead =
      C::kColumnParts == 1;  // wide heads have no register for it

  DEVICE void look_ahead() {
    int before = u32(next_.index) / kRunSlices;
    next_ = walk_.next();
    if constexpr (C::kWholeSteps) {
      if (int run = u32(next_.index) / kRunSlices; run != before) {
        entries_ = kLoadsRunAhead && run == before + 1 ? later_entries_ : entry_in(run);
        later_entries_ = entry_in(run + 1);
      }
      return;
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      slots_[round] = PageSlot::of(call_, item_.batch, key_of(next_) + 32 * round + lane_index());
    }
  }

  // This lane's, in the nth run of 32 steps.
  DEVICE int entry_in(int run) const {
    int key = key_of({run * kRunSlices + lane_index() / kSteps}) + lane_index() % kSteps * 16;
    return PageSlot::of(call_, item_.batch, key).entry;
  }

  DEVICE void take_slots() {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      int ahead = 32 * round + lane_index();
      slots_[round] = {__shfl_sync(kAllLanes, entries_, next_.index * kSteps + ahead / 16),
                       int(u32(key_of(next_) + ahead) % call_.page_size)};
    }
  }

  DEVICE bool is_live(int round) const {
    return item_.visibility.live_keys().holds(key_of(next_) + 32 * round + lane_index());
  }

  DEVICE bool has_missing_page() const {
    bool is_missing = false;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      bool is_ours = 32 * round + lane_index() < C::kWarpKeys && is_live(round);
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
      if (int row = 32 * round + thread_; thread_ < 32 && row < C::kWarpKeys) {
        scales.load(call_, item_, key_of(next_), row, slots_[round]);
      }
    }
  }

  const Call& call_;
  const Item& item_;
  int first_key_, thread_;
  Walk walk_;
  Block next_ = {};
  PageSlot slots_[kRounds];  // of key 32 * round + lane
  int entries_, later_entries_;
};

// A warp's attention over an item's keys.
template <class C, class Item>
struct KeyLoop {
  static constexpr int kScores = C::kWarpKeys / 2, kOutputs = C::kOwnColumns / 2;

  const Call& call;
  const Item& item;
  const WarpRole<C>& role;
  Scores rules;
  Softmax<LazyRowMax<false>> softmax;
  float out[1][kOutputs];

  // The whole CTA calls it. `query_source(row)` gives a RowSource, and `meanwhile()` runs while the
  // first loads do.
  template <class QuerySource, class Meanwhile>
  DEVICE void run(auto& tiles, QuerySource query_source, Meanwhile meanwhile) {
    constexpr int kSplitThreads = WarpRole<C>::kSplitThreads,
                  kRound = C::kWarpSplits * C::kWarpKeys;
    auto* pipeline = tiles.stages + role.split * C::kStages;
    int first_key = item.keys.begin + role.split * C::kWarpKeys;
    auto walk = walk_blocks(ceil_div(item.keys.size(), kRound), [&](int first, int last) {
      return item.cover(call,
                        {first_key + first * kRound, first_key + last * kRound + C::kWarpKeys});
    });
    SliceLoader<C, Item, decltype(walk)> loader(call, item, first_key, role.thread, walk);
    Block queue[C::kStages] = {};  // the slices in the pipeline, oldest first
    auto refill = [&](int stage) {
#pragma unroll
      for (int i = 1; i < C::kStages; ++i) queue[i - 1] = queue[i];
      queue[C::kStages - 1] = loader.fill(pipeline[stage]);
    };
    // Keys come first: the sooner memory is busy, the sooner the call ends.
    refill(0);
    tiles.queries.template load<C::kThreads>(threadIdx.x, query_source);
    ptx::commit_copies();
    for_rolled<C::kStages - 1>([&](int before) {
      refill(before + 1);
      ptx::commit_copies();
    });
    meanwhile();

    rules = Scores::of(call, item.batch);
    softmax.reset();
    auto site = item.site(call, 16 * role.strip, 0);
    float key_scale = head_scale<false>(call, item), value_scale = head_scale<true>(call, item);
    ptx::wait_copies<C::kStages - 1>();
    tiles.queries.template round<C::kThreads>(threadIdx.x);
    __syncthreads();
    auto queries = hold_if_small(TileRows<decltype(tiles.queries), 1 + C::kSplitsTerms>{
        tiles.queries, 16 * role.strip, C::kSplitsTerms * role.half()});
    if constexpr (C::kSplitsTerms) __syncthreads();

    for (int nth = 0; queue[0].exists(); nth = nth + 1 == C::kStages ? 0 : nth + 1) {
      auto& stage = pipeline[nth];
      ptx::wait_copies<C::kStages - 1>();
      stage.keys.template round<kSplitThreads>(role.thread);
      if constexpr (!C::kLatent) values_of<C>(stage).template round<kSplitThreads>(role.thread);
      role.sync_split();
      float scores[1][kScores] = {};
      if constexpr (C::kSplitsTerms) {
        find_scores_in_halves(scores, queries, stage.keys, tiles.half_scores);
      } else {
        find_scores(scores, queries, stage.keys, stage.key_scales, key_scale);
      }
      site.fragment.first_column = loader.key_of(queue[0]);
      softmax_step(scores[0], site, queue[0].cover);
      add_values<QElement>(out, scores, values_of<C>(stage), stage.value_scales, role.first_column);
      role.sync_split();
      refill(nth);
      ptx::commit_copies();
    }
    finish_values(out[0], value_scale);
  }

  // Writes the warp's rows of a partial result that has so many.
  DEVICE void write(PartialRow* part, int rows) const {
    write_strip(part + 16 * role.strip, rows - 16 * role.strip, out[0], softmax, rules.unit,
                role.first_column);
  }

 private:
  template <class Queries>
  static DEVICE auto hold_if_small(const Queries& queries) {
    constexpr bool kMayHold = !kWidens && !kWidensHalves;
    if constexpr (C::kSplitsTerms ||
                  (kMayHold && 4 * Queries::kSteps + kOutputs + kScores <= 128)) {
      return hold<1>(queries);
    } else {
      return queries;
    }
  }

  // Turns a slice's dot products into weights.
  DEVICE void softmax_step(float (&scores)[kScores], const auto& site, Cover cover) {
    rules.apply(scores, site, BiasReader(site, item.visibility));
    if (cover != Cover::kFull) mask_scores(scores, item.visibility, site, cover);
    float factor[2];
    if (softmax.update(call, scores, factor)) scale_rows(out[0], factor);
    if constexpr (kDropout) kept_by_dropout<kScores>(site).fill_unset(scores, 0);
  }

  // The two warps that share rows each take half of the terms, which halves their reads of shared
  // memory. Both get the same sums.
  template <class Queries, class Keys>
  DEVICE void find_scores_in_halves(float (&scores)[1][kScores], const Queries& queries, Keys& keys,
                                    float4* halves) {
    multiply(scores, queries, TileRows<Keys, 2>{keys, 0, role.half()});
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const float* x = scores[0] + i;
      halves[i / 4 * C::kThreads + threadIdx.x] = make_float4(x[0], x[1], x[2], x[3]);
    }
    role.sync_split();
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      float4 other = halves[i / 4 * C::kThreads + (threadIdx.x ^ 32)];
      float* x = scores[0] + i;
      x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
    }
  }
};

}  // namespace sdpa
