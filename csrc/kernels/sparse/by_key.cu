// The forward pass where few rows share a list of blocks. A CTA holds a tile of keys,
// and gathers the rows that chose it. merge.cu joins each row's parts.
#include "sparse/attention.h"
#include "sparse/parts.h"
#include "sparse/runs.h"

namespace sdpa {

using EntryParts = Parts<Run<Config>::kEntryRows>;
using Rows = RowList<Config::kBlockQ>;

struct Records {
  Run<Config> run;
  KeyList<Config::kBlockKV> keys;
  Rows rows[kStepLists];
};
using Shared = Config::SharedMemory<Records>;

DEVICE void store(const Params& params, const Run<Config>& run, const Rows& rows,
                  WarpAttention<Config>& warp) {
  const Call& call = params.call;
  EntryParts parts(params);
  float unit = Scores::unit_of(call);
#pragma unroll
  for (int strip = 0; strip < warp.kStrips; ++strip) {
    const auto& softmax = warp.softmax[strip];
    int first = warp.row + 16 * strip, own = first + strip_row(lane_index() % 2);
    RowSums sums = softmax.own_sums(unit);
    float max_logit = softmax.own_max_logit(unit);
    float factor = softmax.own_correction() * ptx::reciprocal(sums.sum);
    if (rows.queries[own] >= call.queries) sums = {-infinity(), 0}, max_logit = -infinity();
    if (rows.parts[own] >= 0 && lane_index() % 4 < 2)
      parts.put_stats(rows.parts[own], sums, max_logit);
    int part = sums.sum == 0 ? -1 : rows.parts[own];
    finish_values(warp.out[strip], head_scale<true>(call, run));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int target = __shfl_sync(kAllLanes, part, r, 4);
      float own_factor = __shfl_sync(kAllLanes, factor, r, 4);
      if (target >= 0) parts.put_values(target, warp.out[strip], r, own_factor);
    }
  }
}

DEVICE void store_empty(const Params& params, const Run<Config>& run) {
  for (int i = threadIdx.x; i < run.rows.size(); i += Config::kThreads) {
    int part = run.row_at(params.call, params.inverted, 0, i).part;
    EntryParts(params).put_stats(part, {-infinity(), 0}, -infinity());
  }
}

DEVICE void attend(const Params& params, Shared& shared) {
  const Call& call = params.call;
  const Run<Config>& run = shared.run;
  run.list_keys(shared.keys, call);
  __syncthreads();
  load_stage<Config>(*shared.stages, call, run, shared.keys);
  run.stream_rows(
      shared.rows, call, params.inverted,
      [&](const Rows& rows, int stage) {
        gather<Config::kThreads>(shared.queries[stage],
                                 rows.in<QElement>(call, call.query, run.batch));
      },
      [&](int stage, bool is_first) {
        if (is_first) make_stage_ready<Config>(*shared.stages);
        make_ready<Config::kThreads>(shared.queries[stage]);
      },
      [&](const Rows& rows, int stage) {
        WarpAttention<Config> warp;
        if (warp_any(rows.parts[Config::kWgmma ? warp.row / 64 * 64 : warp.row] < 0)) return;
        warp.add<true>(call, run, rows, shared.queries[stage], shared.keys, *shared.stages);
        store(params, run, rows, warp);
      });
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  static_assert(Config::kColumnParts == 1);
  Shared& shared = shared_memory<Shared>();
  for_each_run(params.call, params.inverted, shared.run, [&] {
    if (warp_any(shared.run.keys.empty())) return store_empty(params, shared.run);
    attend(params, shared);
  });
}
