// The weights of a selection of blocks. A CTA holds a tile of keys, and gathers the rows that chose
// it. For "selection" it writes each row's sum in the place of its part.
#include "sparse/runs.h"
#include "weights/strip.h"

namespace sdpa {

constexpr bool kWantsLists = !Config::kWantsAll && !Config::kWantsKeys;
using Rows = RowList<Config::kBlockQ>;

struct Records {
  Run<Config> run;
  KeyList<Config::kBlockKV> keys;
  Rows rows[kStepLists];
};
using Shared = Config::SharedMemory<Records>;

DEVICE void run_step(const Params& params, Shared& shared, const Rows& rows, int stage,
                     auto prefetch) {
  const Run<Config>& run = shared.run;
  int row = 16 * warp_index();
  ScoreSite<false, kListed> site = {params.call, run.batch,
                                    rows.fragment(row, shared.keys.positions)};
  Residuals residuals = Residuals::of(params.call, run, site.fragment);
  float sums[2] = {};
  find_weights<Config>(
      run, site, cover_of(site, run, shared.keys), shared.queries[stage], row, shared.stage,
      [&] { return prefetch(), residuals; },
      [&](const float (&weights)[Config::kBlockKV / 2]) {
        if constexpr (!kWantsLists) return scatter_weights<Config>(params.weights, site, weights);
#pragma unroll
        for (int i = 0; i < Config::kBlockKV / 2; ++i) sums[row_of(i)] += weights[i];
      });
  if constexpr (!kWantsLists) return;
  for_both_rows([&](int r) {
    float sum = quad_sum(sums[r]);
    int part = rows.parts[row + strip_row(r)];
    if (part >= 0 && lane_index() % 4 == 0) static_cast<float*>(params.weights.data)[part] = sum;
  });
}

DEVICE void run_rows(const Params& params, Shared& shared) {
  const Call& call = params.call;
  const Run<Config>& run = shared.run;
  if (warp_any(run.keys.empty())) {
    for (int i = threadIdx.x; kWantsLists && i < run.rows.size(); i += Config::kThreads)
      static_cast<float*>(params.weights.data)[run.row_at(call, params.inverted, 0, i).part] = 0;
    return;
  }
  run.list_keys(shared.keys, call);
  __syncthreads();
  load_stage<Config>(shared.stage, call, run, shared.keys);
  run.stream_rows(
      shared.rows, call, params.inverted,
      [&](const Rows& rows, int stage) {
        gather<Config::kThreads>(shared.queries[stage],
                                 rows.in<QElement>(call, call.query, run.batch));
      },
      [&](int stage, bool is_first) {
        if (is_first) make_stage_ready<Config>(shared.stage);
        make_ready<Config::kThreads>(shared.queries[stage]);
      },
      [&](const Rows& rows, int stage, auto prefetch) {
        run_step(params, shared, rows, stage, prefetch);
      });
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  for_each_run(params.call, params.inverted, shared.run, [&] { run_rows(params, shared); });
}
