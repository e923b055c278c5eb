// dK or dV for head dims above 256. A CTA owns a tile of keys, and its scores are transposed.
#include "sm90/key_gradient.h"
#include "sm90/key_inputs.h"
#include "sm90/stat_source.h"
#include "sm90/wide/cta.h"

namespace sdpa {

static_assert(Config::kWithDk != Config::kWithDv);

struct StepData {
  BlockStats<Config::kBlockQ> stats;
  QueryStep step;
};

class Loads {
 public:
  using Walk = KeyWalk<Config>;
  using Tile = Walk::Tile;
  using Shared = Config::SharedMemory<WideRecords<Config, Tile, StepData>>;

  DEVICE Loads(const Params& params, Shared& shared)
      : params_(params), call_(params.call), shared_(shared) {}

  static DEVICE void clear_unused(const Params&, Shared&) {}
  static DEVICE void copy(const Params&, Shared&, int) {}

  static DEVICE void describe(const Params& params, Shared& shared, Tile& tile, int ticket) {
    describe_and_prefetch<Config>(params, shared, tile, ticket);
  }

  DEVICE void store_empty(const Tile& tile) const {
    store_empty_keys<Config::kWithDk, Config::kWithDv>(params_, tile);
  }

  DEVICE void begin_tile(const Tile& tile, u32 nth) {
    constexpr u32 kBytes = sizeof(*shared_.keys) + Config::kWithDk * sizeof(*shared_.values);
    shared_.held_pipeline.fill(nth, kBytes, [&](int, ptx::Barrier& full) {
      load_key_rows(call_, *shared_.keys, params_.key_map, call_.key, tile, full);
      if constexpr (Config::kWithDk)
        load_key_rows(call_, *shared_.values, params_.value_map, call_.value, tile, full);
    });
  }

  DEVICE void step(const Tile& tile, u32, Block block, bool, bool is_last) {
    Visit visit = Walk::visit_of(params_, tile, block.index);
    QueryStep step = Walk::step_of(tile, 0, visit, block.cover, is_last);
    shared_.step_pipeline.fill(
        steps_++, sizeof(StepData::stats), [&](int stage) { shared_.steps[stage].step = step; },
        [&](int stage, ptx::Barrier& full) {
          StatSource<Config::kBlockQ>(params_.gradients.row_stats)
              .at(params_, tile, step)
              .load(&shared_.steps[stage].stats, full);
        });
    stream<true, false, Parts<Config>::count(kHeadDim)>(tile, step);
    if constexpr (Config::kWithDk)
      stream<false, false, Parts<Config>::count(kValueDim)>(tile, step);
    stream<Config::kWithDk, true, Parts<Config>::kSumRuns>(tile, step);
  }

  DEVICE void close() { shared_.close(steps_); }

 private:
  template <bool kOfQueries, bool kSummed, int kParts>
  DEVICE void stream(const Tile& tile, const QueryStep& step) {
    const Tensor& array = kOfQueries ? call_.query : params_.gradients.d_out;
    int entry = Batch(call_, tile.batch).map_index(array);
    for_rolled<kParts>([&](int i) {
      shared_.products.ring.fill(
          item_++, sizeof(*shared_.parts), [&](int stage, ptx::Barrier& full) {
            shared_.parts[stage].load(kOfQueries ? params_.query_map : params_.d_out_map,
                                      Parts<Config>::column<kSummed>(i), step.head,
                                      step.first_query, entry, full);
          });
    });
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  u32 steps_ = 0, item_ = 0;
};

using Tile = Loads::Tile;
using Shared = Loads::Shared;

template <class OwnSum>
DEVICE void store(const Params& params, const Tile& tile, const OwnSum& sum) {
  store_key_gradient<Config::kWithDk, OwnSum::kFirstColumn>(params, tile, own_strip(), sum.values);
}

template <bool kFarRows>
DEVICE void lead(const Params& params, Shared& shared, Leader<Config>& leader) {
  const Call& call = params.call;
  for (Steps steps(shared); steps.next_tile(); steps.end_tile()) {
    do {
      const Tile& tile = steps.tile();
      auto site = [&] { return Loads::Walk::site(call, tile, steps.data().step, own_strip()); };
      auto stats = [&](Stat which, int i) { return steps.data().stats.of_slot(which, slot_of(i)); };
      ScoreGradient<kWideScores, Config::kWithDk ? Wanted::kProducts : Wanted::kProductsAndP,
                    kFarRows>
          gradient;
      float scores[kWideScores];
      Bits<kWideScores> visible;
      leader.multiply<kHeadDim>(scores, *shared.keys, [&] {
        if (steps.is_partial) {
          visible = tile.visibility.template visible<kWideScores>(
              call, site().batch, site().fragment, steps.data().step.cover);
        }
        gradient.draw_dropout(site());
      });
      auto find_probabilities = [&] {
        gradient.to_probabilities(scores, Scores::of(call, site().batch), site(),
                                  BiasReader(site(), tile.visibility), stats);
        if (steps.is_partial) visible.fill_unset(scores, 0);
      };
      u32 weights[kWideScores / 2];
      if constexpr (Config::kWithDk) {
        float dp[kWideScores];
        leader.multiply<kValueDim>(dp, *shared.values, find_probabilities);
        steps.release_held();
        gradient.to_gradients(dp, scores, call, stats, tile.gain);
        pack_values<QElement>(weights, dp);
      } else {
        steps.release_held();
        find_probabilities();
        gradient.drop(scores);
        pack_values<QElement>(weights, scores);
      }
      steps.release_data();
      leader.add(weights, steps.is_first, steps.is_last);
    } while (steps.next_step());
    store(params, steps.tile(), leader.sum);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_wide_cta<Config, Loads>(
      params,
      [&](Shared& shared, Leader<Config>& leader) {
        with_far_rows(has_far_rows(params.call, params.gradients),
                      [&](auto far) { lead<decltype(far)::kIsSet>(params, shared, leader); });
      },
      [&](const Tile& tile, auto& sum, auto&) { store(params, tile, sum); });
}
