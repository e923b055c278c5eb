// The weights of any selection. A CTA holds rows that share a list, and gathers the keys that it
// names. For "selection" it writes each listed key's sum over its rows, which places.cu then reads.
#include "common/query_tile.h"
#include "weights/strip.h"

namespace sdpa {

constexpr int kKeys = Config::kBlockKV, kWarps = Config::kThreads / 32;
using Tile = QueryTile<Config, Config::kUsedRows, kListed>;

struct Records {
  Tile tile;
  RowList<Config::kBlockQ> rows;
  KeyList<kKeys> keys[kStepLists];
};
using Shared = Config::SharedMemory<Records>;

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  Shared& shared = shared_memory<Shared>();
  const Tile& tile = shared.tile;
  if (threadIdx.x == 0) shared.tile = Tile::at(call, params.schedule, blockIdx.x);
  __syncthreads();
  if (warp_any(tile.keys.empty())) return;
  list_rows(shared.rows, call, tile);
  __syncthreads();
  gather<Config::kThreads>(shared.queries,
                           shared.rows.in<QElement>(call, call.query, tile.batch, tile.first_row));
  int row = 16 * warp_index(), done = 0;
  Residuals residuals =
      Residuals::of(call, tile, shared.rows.fragment(row, nullptr), tile.first_row);
  // A step's sums are complete at the next one's barrier.
  auto store_step = [&](int step) {
    int nth = tile.keys.begin + step * kKeys + threadIdx.x;
    if (!Config::kWantsLists || step < 0 || threadIdx.x >= kKeys || nth >= tile.keys.end) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      total += shared.sums[(step % 2 * kWarps + warp) * kKeys + threadIdx.x];
    listed_weights<Config>(params.weights, tile)[nth] = total;
  };
  stream_keys(
      shared.keys, call, tile,
      [&](const auto& keys, int stage) {
        load_stage<Config>(shared.stages[stage], call, tile, keys);
      },
      [&](int stage, bool is_first) {
        if (is_first) make_ready<Config::kThreads>(shared.queries);
        make_stage_ready<Config>(shared.stages[stage]);
      },
      [&](const auto& keys, int stage) {
        store_step(done++ - 1);
        ScoreSite<false, kListed> site = {call, tile.batch,
                                          shared.rows.fragment(row, keys.positions)};
        float weights[kKeys / 2] = {};
        find_weights<Config>(weights, tile, site, cover_of(site, tile, keys), shared.queries, row,
                             shared.stages[stage], residuals);
        if constexpr (Config::kWantsLists) {
          float* own = shared.sums + (stage * kWarps + row / 16) * kKeys;
          sum_columns<kKeys>(
              [&](int slot) {
                return weights[2 * slot - slot % 2] + weights[2 * slot - slot % 2 + 2];
              },
              [&](int column, float sum) { own[column] = sum; });
        } else {
          scatter_weights<Config>(params.weights, site, weights, tile.first_row);
        }
      });
  __syncthreads();
  store_step(done - 1);
}
