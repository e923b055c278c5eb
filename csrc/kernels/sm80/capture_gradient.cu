// The gradients of a score_mod's captures, after any family's backward pass.
//
// A CTA takes one head's block of keys, and its terms are the blocks of queries. Where the Hopper
// backward kernel has all that is needed, it does this work instead.
#include "common/capture_sums.h"
#include "sm80/terms.h"

namespace sdpa {

DEVICE TiledAxes tiled_axes(const Params&) {
  TiledAxes tiled = {true, false, true, {}};
#pragma unroll
  for (int i = 0; i < kBatchAxes; ++i) tiled.batch[i] = true;
  return tiled;
}

struct Shared {
  TermLoop loop;
  Share share;
};

DEVICE void add_term(const Params& params, const Term& term, Stage& stage, Grid grid,
                     CaptureSums& sums) {
  const Call& call = params.call;
  const Batch& batch = term.site.batch;
  BiasBlock<false> bias;
  Derivatives<Wanted::kModResults, false, Grid::kStrips, kCount> part(
      call, batch, term.visibility, term.scores, term.site.block, stage.keys, stage.queries, bias,
      grid.row(), grid.column(), 1);
#pragma unroll
  for (int strip = 0; strip < Grid::kStrips; ++strip) {
    sums.add(
        call, params.capture_sums, batch,
        term.site.block.fragment(grid.row() + 16 * strip, grid.column()), part.ds[strip],
        [&](int i) { return part.mod_inputs[strip][i]; }, 1);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  shared.share.find(params);
  CaptureSums sums;
  shared.loop.run(
      params, shared.share, [] {},
      [&](const Term& term, Stage& stage, Grid grid) {
        add_term(params, term, stage, grid, sums);
      });
  sums.flush(params.capture_sums, shared.share.site.batch, 1);
}
