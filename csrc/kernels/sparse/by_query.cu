// The forward pass of any selection. A CTA holds rows that share a list, and gathers
// the keys that it names.
#include "common/partial.h"
#include "common/query_tile.h"
#include "sparse/attention.h"

namespace sdpa {

using Tile = QueryTile<Config, Config::kUsedRows, kListed>;

struct Records {
  Tile tile;
  RowList<Config::kBlockQ> rows;
  KeyList<Config::kBlockKV> keys[kStepLists];
};
using Shared = Config::SharedMemory<Records>;

DEVICE void attend(const Call& call, Shared& shared, WarpAttention<Config>& warp) {
  const Tile& tile = shared.tile;
  list_rows(shared.rows, call, tile);
  __syncthreads();
  gather<Config::kThreads>(*shared.queries,
                           shared.rows.in<QElement>(call, call.query, tile.batch, tile.first_row));
  stream_keys(
      shared.keys, call, tile,
      [&](const auto& keys, int stage) {
        load_stage<Config>(shared.stages[stage], call, tile, keys);
      },
      [&](int stage, bool is_first) {
        if (is_first) make_ready<Config::kThreads>(*shared.queries);
        make_stage_ready<Config>(shared.stages[stage]);
      },
      [&](const auto& keys, int stage) {
        warp.add<false>(call, tile, shared.rows, *shared.queries, keys, shared.stages[stage]);
      });
}

DEVICE void store(const Params& params, const Tile& tile, WarpAttention<Config>& warp) {
  const Call& call = params.call;
  float unit = Scores::unit_of(call);
#pragma unroll
  for (int strip = 0; strip < warp.kStrips; ++strip) {
    int row = warp.row + 16 * strip;
    auto& out = warp.out[strip];
    finish_values(out, head_scale<true>(call, tile));
    if (tile.is_part()) {
      write_strip(partial_rows(params.partials, tile) + row, Config::kUsedRows - row, out,
                  warp.softmax[strip], unit, warp.column);
      continue;
    }
    Epilogue epilogue = Epilogue::of(call, tile, row, warp.softmax[strip], unit);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (epilogue.factor[r] == 0) clear_row(out, r);
      store_out(call, epilogue.out[r], out, r, epilogue.factor[r], warp.column);
    }
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.tile = Tile::at(params.call, params.schedule, blockIdx.x);
  __syncthreads();
  WarpAttention<Config> warp;
  if (warp_any(!shared.tile.keys.empty())) attend(params.call, shared, warp);
  store(params, shared.tile, warp);
}
