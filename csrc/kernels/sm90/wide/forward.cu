// The forward pass for head dims above 256, and for latent attention.
#include "sm90/wide/gather_loads.h"
#include "weights/kept.h"

namespace sdpa {

struct Inputs : ForwardInputs {
  static DEVICE void stream_block(auto& loads, const auto& keys) {
    loads.template stream<false, Config::kLatent, Parts<Config>::count(kHeadDim)>(keys);
    if constexpr (!Config::kLatent)
      loads.template stream<true, true, Parts<Config>::kSumRuns>(keys);
  }
};

using Loads = Choice<kSelection, GatherLoads<Config, Inputs>, WideQueryLoads<Config, Inputs>>::Type;
using Tile = Loads::Tile;
using Shared = Loads::Shared;

template <class OwnSum>
DEVICE void store(const Params& params, const Tile& tile, OwnSum& sum, const float (&factor)[2]) {
  if (tile.is_part()) {
    write_values(partial_rows(params.partials, tile) + own_strip(),
                 tile.rows(params.call) - own_strip(), sum.values, factor, OwnSum::kFirstColumn);
    return;
  }
  for_both_rows([&](int r) {
    int row = own_strip() + strip_row(r);
    if (factor[r] == 0) clear_row(sum.values, r);
    store_out(params.call, RowTarget::of(params.call, tile, row, tile.is_used(row)).out, sum.values,
              r, factor[r], OwnSum::kFirstColumn);
  });
}

// Stores the rows' logsumexps, or a part's sums, and gives their last factors.
DEVICE void end_rows(const Params& params, const Tile& tile, const auto& softmax,
                     float (&factor)[2]) {
  float unit = Scores::unit_of(params.call);
  if (tile.is_part()) {
    write_sums(partial_rows(params.partials, tile) + own_strip(),
               tile.rows(params.call) - own_strip(), softmax, unit, factor);
  } else {
    Epilogue epilogue = Epilogue::of(params.call, tile, own_strip(), softmax, unit);
    factor[0] = epilogue.factor[0], factor[1] = epilogue.factor[1];
  }
}

template <class C>
DEVICE void keep(const typename C::Params& params, const Tile& tile, int block,
                 const u32 (&weights)[kWideScores / 2], const auto& softmax) {
  if constexpr (C::kKeepsWeights) {
    constexpr int kStrips = ceil_div(C::kUsedRows, 16);
    if (own_strip() >= C::kUsedRows) return;
    KeptStrip& kept = kept_strips<C>(params, tile)[block * kStrips + own_strip() / 16];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32* four = weights + 4 * i;
      __stcs(kept.words[i] + lane_index(), make_uint4(four[0], four[1], four[2], four[3]));
    }
    float logit = softmax.row_max.own_logit(Scores::unit_of(params.call));
    if (lane_index() % 4 < 2) __stcs(kept.logits + strip_row(lane_index() % 2), logit);
  }
}

DEVICE void lead(const Params& params, Shared& shared, Leader<Config>& leader) {
  const Call& call = params.call;
  for (Steps steps(shared); steps.next_tile(); steps.end_tile()) {
    Softmax<LazyRowMax<true>> softmax;
    softmax.reset();
    Factors factors = {};
    int block = 0;
    do {
      const Tile& tile = steps.tile();
      float scores[kWideScores];
      ScoreMask<kWideScores> mask;
      Bits<kWideScores> kept;
      leader.multiply<kHeadDim>(scores, *shared.queries, [&] {
        if (steps.is_partial) {
          mask.prepare(tile.visibility, site_of(call, steps), steps.data().step.cover);
        }
        softmax.row_max.prepare(call);
        if constexpr (kDropout) kept = kept_by_dropout<kWideScores>(site_of(call, steps));
      });
      if (!steps.is_first) leader.begin_softmax();
      steps.release_held();
      auto site = site_of(call, steps);
      // The step's data has the positions of gathered keys.
      constexpr bool kReadsData = kSelection && kHugeLogits;
      if constexpr (!kReadsData) steps.release_data();
      Scores::of(call, tile.batch).apply(scores, site, BiasReader(site, tile.visibility));
      if constexpr (kReadsData) steps.release_data();
      if (steps.is_partial) mask.apply(scores);
      u32 weights[kWideScores / 2];
      bool moved = softmax.update(call, scores, factors.before, [&](int word, float2 pair) {
        pack_kept(weights, word, pair, kept);
      });
      keep<Config>(params, tile, block++, weights, softmax);
      if (steps.is_last) end_rows(params, tile, softmax, factors.last);
      leader.add(weights, steps.is_first, steps.is_last, moved && !steps.is_first, factors);
    } while (steps.next_step());
    store(params, steps.tile(), leader.sum, factors.last);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  if (!Loads::Walk::prepare(params)) return;
  run_wide_cta<Config, Loads>(
      params, [&](Shared& shared, Leader<Config>& leader) { lead(params, shared, leader); },
      [&](const Tile& tile, auto& sum, auto& factor) { store(params, tile, sum, factor); });
}
