// The weights of a selection of blocks. A CTA holds a tile of keys, and gathers the rows that chose
// it. For "selection" it writes each row's sum in the place of its part.
#include "sparse/runs.h"
#include "weights/row_steps.h"

namespace sdpa {

using Step = RowStep<Config::kBlockQ>;

struct Records {
  Run<Config> run;
  KeyList<Config::kBlockKV> keys[1];
  Step steps[2];
};
using Shared = Config::SharedMemory<Records>;

DEVICE void load_rows(const Params& params, Shared& shared) {
  const Run<Config> run = shared.run;
  int nth = 0;
  ListedRow own[Step::kLaneRows];
  auto look_up = [&] {
#pragma unroll
    for (int i = 0; i < Step::kLaneRows; ++i)
      own[i] = run.row_at(params.call, params.inverted, nth, 32 * i + lane_index());
  };
  look_up();
  load_steps<Config>(shared, [&](Step& step, auto& queries) {
    if (warp_any(nth++ == run.steps())) return Cover::kEmpty;
    step.load(queries, params.call, run, 0, own);
    look_up();
    return Cover::kLookup;  // each strip judges its own rows
  });
}

DEVICE void run_step(const Params& params, Shared& shared, const Step& step, auto& queries) {
  const Run<Config>& run = shared.run;
  int row = 16 * warp_index();
  ScoreSite<false, kListed> site = {params.call, run.batch,
                                    step.rows.fragment(row, shared.keys->positions)};
  float weights[Config::kBlockKV / 2] = {}, sums[2] = {};
  find_weights<Config>(weights, run, site, cover_of(site, run, *shared.keys), queries, row,
                       *shared.stages, step.residuals(row));
  if constexpr (!Config::kWantsLists) return scatter_weights<Config>(params.weights, site, weights);
#pragma unroll
  for (int i = 0; i < Config::kBlockKV / 2; ++i) sums[row_of(i)] += weights[i];
  for_both_rows([&](int r) {
    float sum = quad_sum(sums[r]);
    int part = step.rows.parts[row + strip_row(r)];
    if (part >= 0 && lane_index() % 4 == 0) static_cast<float*>(params.weights.data)[part] = sum;
  });
}

DEVICE void run_rows(const Params& params, Shared& shared) {
  const Call& call = params.call;
  const Run<Config>& run = shared.run;
  if (warp_any(run.keys.empty())) {
    for (int i = threadIdx.x; Config::kWantsLists && i < run.rows.size();
         i += Config::kThreads + 32)
      static_cast<float*>(params.weights.data)[run.row_at(call, params.inverted, 0, i).part] = 0;
    return;
  }
  run.list_keys(*shared.keys, call);
  __syncthreads();
  if (is_loading_warp<Config>()) return load_rows(params, shared);
  take_steps<Config>(shared, call, run, shared.keys, [&](const Step& step, auto& queries) {
    run_step(params, shared, step, queries);
  });
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads + 32)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  for_each_run(params.call, params.inverted, shared.run, [&] { run_rows(params, shared); });
}
