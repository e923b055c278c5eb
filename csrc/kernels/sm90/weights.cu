// The attention weights on Hopper, where many rows see each tile of keys. As in backward.cu the
// scores are transposed, so a key's sum is that of a row, and takes one register.
//
// For "keys" a tile has one query head, and stores its keys' sums at its end. For "selection" each
// warp stores the sum of each step.
#include "common/score_gradient.h"
#include "sm90/key_inputs.h"
#include "sm90/producer.h"
#include "sm90/step_offsets.h"
#include "sm90/tiles.h"

namespace sdpa {

using Walk = KeyWalk<Config>;
using Tile = Walk::Tile;
constexpr int kGroups = Config::kBlockKV / 64, kScores = Config::kBlockQ / 2;
constexpr int kFinders = 2;  // the warps that take turns at the steps' offsets

struct Step {
  QueryStep queries;
  u32 place;  // with a selection, among all visits of all entries
  int has_far_rows;
};

struct Records : TileRecords<Tile> {
  Step steps[Config::kStages];
  Pipeline<2> key_pipeline;
  Pipeline<Config::kStages> query_pipeline;
  Pipeline<Config::kStages> step_pipeline;  // tells the finders of a step; nobody releases it
};
using Shared = Config::SharedMemory<Records>;

// Where the sum of a tile's key goes, if it has such a key.
DEVICE void store_key_weight(const Params& params, const Tile& tile, int row, float sum) {
  const Call& call = params.call;
  int key = token_at(tile.position + row, tile.origin, round_up(call.keys, Config::kBlockKV));
  if (key < call.keys)
    *Batch(call, tile.batch).at<float>(params.weights, tile.first_head, key) = sum;
}

// Adds 2^x, for an x below 128, to within 3e-6 and without the special function unit.
DEVICE float add_exp2_by_polynomial(float sum, float x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  x = x < -127 ? -127 : x;
  float rounded = x + kRounder, rest = x - (rounded - kRounder);
  float power = fmaf(fmaf(0.0095701021f, rest, 0.055917863f), rest, 0.24024745f);
  power = fmaf(fmaf(power, rest, 0.69312181f), rest, 0.99999926f);
  return fmaf(power, __uint_as_float(__float_as_uint(rounded) << 23), sum);
}

// The `loads` of sm90/producer.h.
class Loads {
 public:
  DEVICE Loads(const Params& params, Shared& shared)
      : params_(params), call_(params.call), shared_(shared) {}

  DEVICE void store_empty(const Tile& tile) const {
    if constexpr (kSelection) return;
    for_rolled<Config::kBlockKV, 32>(
        [&](int row) { store_key_weight(params_, tile, row + lane_index(), 0); });
  }

  DEVICE void begin_tile(const Tile& tile, u32 nth) {
    shared_.key_pipeline.fill(nth, sizeof(*shared_.keys), [&](int stage, ptx::Barrier& full) {
      load_key_rows(call_, shared_.keys[stage], params_.key_map, call_.key, tile, full);
    });
  }

  DEVICE void step(const Tile& tile, u32 nth, Block block, bool, bool is_last) {
    Visit visit = Walk::visit_of(params_, tile, block.index);
    QueryStep step = Walk::step_of(tile, nth % shared_.kRecords, visit, block.cover, is_last);
    u32 place = visit.entry * Walk::kEntryVisits + u32(block.index) % Walk::kEntryVisits;
    shared_.query_pipeline.fill(
        steps_, sizeof(*shared_.queries), [&](int stage) { shared_.steps[stage] = {step, place}; },
        [&](int stage, ptx::Barrier& full) {
          shared_.queries[stage].load(params_.query_map, 0, step.head, step.first_query,
                                      Batch(call_, tile.batch).map_index(call_.query), full);
        });
    shared_.step_pipeline.hand_in(steps_++);
  }

  DEVICE void close() {
#pragma unroll
    for (int i = 0; i < kFinders; ++i) {
      shared_.query_pipeline.fill(
          steps_, 0, [&](int stage) { shared_.steps[stage].queries.cover = Cover::kEmpty; },
          [](int, ptx::Barrier&) {});
      shared_.step_pipeline.hand_in(steps_++);
    }
  }

 private:
  const Params& params_;
  const Call& call_;
  Shared& shared_;
  u32 steps_ = 0;
};

// A finder's work, from its first step on. The queries' pipeline waits for it too.
DEVICE void find_offsets(const Call& call, Shared& shared, u32 nth) {
  for (;; nth += kFinders) {
    shared.step_pipeline.wait(nth);
    int stage = shared.query_pipeline.stage(nth);
    QueryStep step = shared.steps[stage].queries;
    if (warp_any(step.cover == Cover::kEmpty)) return shared.query_pipeline.hand_in(nth);
    const Tile& tile = shared.tiles[step.tile];
    bool is_far = shared.offsets[stage].fill(call, Batch(call, tile.batch), step.head,
                                             step.first_query, tile.visibility.queries);
    if (lane_index() == 0) shared.steps[stage].has_far_rows = is_far;
    shared.query_pipeline.hand_in(nth);
  }
}

class Consumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : params_(params), call_(params.call), shared_(shared), group_(group) {}

  DEVICE void run() {
    for (await_step(); warp_any(step_.queries.cover != Cover::kEmpty); ++tile_) {
      shared_.key_pipeline.wait(tile_);
      while (!run_step()) {
      }
      if constexpr (!kSelection) {
        for_both_rows([&](int r) {
          float sum = quad_sum(sums_[r]);
          if (lane_index() % 4 == 0)
            store_key_weight(params_, tile(), consumer_strip() + strip_row(r), sum);
        });
        sums_[0] = sums_[1] = 0;
      }
      shared_.key_pipeline.release(tile_);
    }
    if constexpr (kSelection) store_step();
    ping_pong_.close();
  }

 private:
  static constexpr bool kHasFastPath = kGroups > 2 && !kHugeLogits;

  DEVICE const Tile& tile() const { return shared_.tile(tile_); }
  DEVICE int stage() const { return shared_.query_pipeline.stage(steps_); }

  DEVICE void await_step() {
    shared_.query_pipeline.wait(steps_);
    step_ = shared_.steps[stage()];
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step() {
    float weights[kScores];
    ping_pong_.take();
    start_matmul<kHeadDim>(weights, shared_.keys[tile_ % 2].rows_from(64 * group_),
                           shared_.queries[stage()].rows_from(0));
    // The previous step's sum leaves while this matmul runs.
    if constexpr (kSelection) store_step(), target_ = step_target();
    auto site = Walk::site(call_, tile(), step_.queries, consumer_strip());
    Cover cover = step_.queries.cover;
    bool is_partial = warp_any(cover != Cover::kFull), is_last = warp_any(step_.queries.is_last);
    bool is_far = warp_any(step_.has_far_rows);
    Bits<kScores> visible;
    if (is_partial) {
      visible =
          tile().visibility.template visible<kScores>(call_, site.batch, site.fragment, cover);
    }
    finish_matmuls<0>(weights);
    ping_pong_.pass();
    float parts[4] = {};
    if (kHasFastPath && !is_partial && !is_far) {
      add_all(parts, weights, site);
    } else {
      with_far_rows(is_far, [&](auto far) {
        ScoreGradient<kScores, Wanted::kProductsAndP, decltype(far)::kIsSet>().to_probabilities(
            weights, Scores::of(call_, site.batch), site, BiasReader(site, tile().visibility),
            [&](Stat which, int i) { return stat(which, i); });
      });
      if (is_partial) visible.fill_unset(weights, 0);
#pragma unroll
      for (int i = 0; i < kScores; ++i) parts[i % 4] += weights[i];
    }
    sums_[0] += parts[0] + parts[1], sums_[1] += parts[2] + parts[3];
    shared_.query_pipeline.release(steps_++);
    await_step();
    return is_last;
  }

  // For a block that hides nothing. The sums run between the exponentials, which stalls a warp, and
  // pays only where several others fill the gaps. At narrow heads the exponentials set the pace, so
  // some take a polynomial.
  DEVICE void add_all(float (&parts)[4], float (&values)[kScores], const auto& site) const {
    Scores::of(call_, site.batch).apply(values, site, BiasReader(site, tile().visibility));
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      float x = fmaf(values[i], Scores::scale_log2_of(call_), stat(kOffset, i));
      float& part = parts[i % 4];
      part = kHeadDim <= 64 && i % 5 == 4 ? add_exp2_by_polynomial(part, x) : part + ptx::exp2(x);
    }
  }

  DEVICE float stat(Stat which, int i) const {
    return shared_.offsets[stage()].of_slot(which, slot_of(i));
  }

  DEVICE void store_step() {
    float sum = sums_[0] + sums_[1];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (target_ && lane_index() == 0) *target_ = sum;
    sums_[0] = sums_[1] = 0;
  }

  DEVICE float* step_target() const {
    u32 strip = (tile().position % kSelectionBlock + consumer_strip()) / 16;
    return static_cast<float*>(params_.weights.data) + u64(step_.place) * (kSelectionBlock / 16) +
           strip;
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  int group_;
  u32 tile_ = 0, steps_ = 0;
  PingPong<(kGroups > 2 ? kGroups : 1)> ping_pong_{group_};
  Step step_;
  float sums_[2] = {};
  float* target_ = nullptr;  // of the sums, with a selection
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.feed.pipeline.init(1);
    shared.key_pipeline.init(4 * kGroups);
    shared.query_pipeline.init(4 * kGroups, 2);
    shared.step_pipeline.init(1);
    ptx::fence_async_shared();
  }
  __syncthreads();
  run_roles<kGroups, Config::kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          produce(shared, JudgedBlocks<Walk>{params}, Loads(params, shared));
        } else if (warp == 1) {
          shared.feed.run(
              params.tile_queue, Walk::tickets(params),
              [&](Tile& tile, int ticket) { Walk::describe(params, tile, ticket); },
              [](const Tile&) {});
        } else {
          find_offsets(params.call, shared, warp - 2);
        }
      },
      [&](int group) { Consumer(params, shared, group).run(); });
}
