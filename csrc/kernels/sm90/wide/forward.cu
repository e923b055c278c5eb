// The forward pass for head dims above 256, and for latent attention.
#include "sm90/wide/query_loads.h"

namespace sdpa {

DEVICE void store_empty(const Params& params, const Tile& tile) { store_unseen(params, tile); }

template <class OwnSum>
DEVICE void store(const Params& params, const Tile& tile, OwnSum& sum, const float (&factor)[2]) {
  if (is_part(tile)) {
    write_values(partial_rows<kBlockQ>(params.partials, tile) + own_strip(),
                 rows_in(params.call, tile) - own_strip(), sum.values, factor,
                 OwnSum::kFirstColumn);
    return;
  }
  for_both_rows([&](int r) {
    int row = own_strip() + strip_row(r);
    if (factor[r] == 0) clear_row(sum.values, r);
    store_out(params.call, RowTarget::of(params.call, tile, row, row < kUsedRows).out, sum.values,
              r, factor[r], OwnSum::kFirstColumn);
  });
}

// Stores the rows' logsumexps, or a part's sums, and gives their last factors.
DEVICE void end_rows(const Params& params, const Tile& tile, const Softmax& softmax,
                     float (&factor)[2]) {
  float unit = Scores::unit_of(params.call);
  if (is_part(tile)) {
    write_sums(partial_rows<kBlockQ>(params.partials, tile) + own_strip(),
               rows_in(params.call, tile) - own_strip(), softmax, unit, factor);
  } else {
    Ending ending = Ending::of<kUsedRows>(params.call, tile, own_strip(), softmax, unit);
    factor[0] = ending.factor[0], factor[1] = ending.factor[1];
  }
}

DEVICE void lead(const Params& params, Shared& shared, Leader& leader) {
  const Call& call = params.call;
  for (Steps steps(shared); steps.next_tile(); steps.end_tile()) {
    Softmax softmax;
    softmax.reset();
    Factors factors = {};
    do {
      const Tile& tile = steps.tile();
      float scores[kScores];
      Bits<kScores> visible, kept;
      leader.multiply<kHeadDim>(scores, shared.held.queries, [&] {
        if (steps.is_partial) {
          visible = tile.visibility.visible<kScores>(
              call, tile.batch, site_of(call, steps).fragment, steps.data().step.cover);
        }
        softmax.prepare(call);
        if constexpr (kDropout) kept = kept_by_dropout<kScores>(site_of(call, steps));
      });
      if (!steps.is_first) leader.begin_softmax();
      steps.release_held();
      ScoreSite<false> site = site_of(call, steps);
      Cover cover = steps.data().step.cover;
      steps.release_data();
      Scores::of(call, tile.batch).apply(scores, site, BiasReader(site, tile.visibility));
      if (steps.is_partial) mask_scores(scores, visible, site, cover);
      u32 weights[kScores / 2];
      bool moved =
          softmax.try_update<false>(call, scores, factors.before, [&](int i, float a, float b) {
            if (kDropout && !kept[i]) a = 0;
            if (kDropout && !kept[i + 1]) b = 0;
            weights[i / 2] = ptx::pack<QElement>(a, b);
          });
      if (steps.is_last) end_rows(params, tile, softmax, factors.last);
      leader.add(weights, steps.is_first, steps.is_last, moved && !steps.is_first, factors);
    } while (steps.next_step());
    store(params, steps.tile(), leader.sum, factors.last);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_cta<QueryLoads<Params>>(
      params, [&](Shared& shared, Leader& leader) { lead(params, shared, leader); },
      [&](const Tile& tile, auto& sum, auto& factor) { store(params, tile, sum, factor); });
}
