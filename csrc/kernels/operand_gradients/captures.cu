// The gradients of a score_mod's captures, after any family's backward pass.
//
// A CTA takes one head's block of keys, and its terms are the blocks of queries. Where the Hopper
// backward kernel has all that is needed, it does this work instead.
#include "common/capture_sums.h"
#include "sm80/terms.h"

namespace sdpa {

DEVICE TiledAxes tiled_axes() {
  TiledAxes tiled = {true, false, true, {}};
#pragma unroll
  for (int i = 0; i < kBatchAxes; ++i) tiled.batch[i] = true;
  return tiled;
}

using Shared = Config::SharedMemory<TermRecords>;
using Loop = TermLoop<Config, Stage>;
using Grid = Loop::Grid;

DEVICE void add_term(const Params& params, const Term& term, Stage& stage, Grid grid,
                     CaptureSums<Config>& sums) {
  const Call& call = params.call;
  const Batch& batch = term.site.batch;
  BiasBlock<false, void> bias = {};
  Derivatives<Wanted::kModResults, false, Grid::kStrips, Grid::kWidth / 2> part(
      call, batch, term.visibility, term.scores, term.site.block, stage, bias, grid.row(),
      grid.column(), 1);
#pragma unroll
  for (int strip = 0; strip < Grid::kStrips; ++strip) {
    sums.add(
        call, params.capture_sums, batch,
        term.site.block.fragment(grid.row() + 16 * strip, grid.column()), part.ds[strip],
        [&](int i) { return part.mod_inputs[strip][i]; }, 1);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  Loop loop(params, tiled_axes(), shared, shared.stages);
  CaptureSums<Config> sums;
  loop.run([] {}, [&](const Term& term, Stage& stage,
                      Grid grid) { add_term(params, term, stage, grid, sums); });
  sums.flush(params.capture_sums, shared.share.site.batch, 1);
}
