// dQ for head dims above 256.
#include "sm90/query_gradient.h"
#include "sm90/wide/query_loads.h"

namespace sdpa {

struct Inputs : QueryGradientInputs {
  static DEVICE void stream_block(auto& loads, const KeyBlock& keys) {
    loads.template stream<false, false, Parts<Config>::count(kHeadDim)>(keys);
    loads.template stream<true, false, Parts<Config>::count(kValueDim)>(keys);
    loads.template stream<false, true, Parts<Config>::kSumRuns>(keys);
  }
};

using Loads = WideQueryLoads<Config, Inputs>;
using Tile = Loads::Tile;
using Shared = Loads::Shared;

DEVICE float gain_of(const Params& params, const Tile& tile) {
  return score_gradient_gain(params.call, params.gradients, tile.batch, tile.key_head);
}

template <class OwnSum>
DEVICE void store(const Params& params, const Tile& tile, OwnSum& sum) {
  store_query_gradient<OwnSum::kFirstColumn>(params, tile, own_strip(), sum.values,
                                             gain_of(params, tile));
}

template <bool kFarRows>
DEVICE void lead(const Params& params, Shared& shared, Leader<Config>& leader) {
  const Call& call = params.call;
  for (Steps steps(shared); steps.next_tile(); steps.end_tile()) {
    RowStats<Config::kStatsBlock> stats;
    stats.read(params, steps.tile(), own_strip());
    float gain = gain_of(params, steps.tile());
    do {
      const Tile& tile = steps.tile();
      ScoreGradient<kWideScores, Wanted::kProducts, kFarRows> gradient;
      float scores[kWideScores], dp[kWideScores];
      Bits<kWideScores> visible;
      leader.multiply<kHeadDim>(scores, *shared.queries, [&] {
        if (steps.is_partial) {
          visible = tile.visibility.template visible<kWideScores>(
              call, tile.batch, site_of(call, steps).fragment, steps.data().step.cover);
        }
        gradient.draw_dropout(site_of(call, steps));
      });
      leader.multiply<kValueDim>(dp, *shared.d_out, [&] {
        auto site = site_of(call, steps);
        steps.release_data();
        gradient.to_probabilities(scores, Scores::of(call, tile.batch), site,
                                  BiasReader(site, tile.visibility), stats);
        if (steps.is_partial) visible.fill_unset(scores, 0);
      });
      steps.release_held();
      gradient.to_gradients(dp, scores, call, stats, gain);
      u32 ds[kWideScores / 2];
      pack_values<QElement>(ds, dp);
      leader.add(ds, steps.is_first, steps.is_last);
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
