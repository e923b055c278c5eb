// Loads the queries of a tile whose rows are of many sequences (prefix/tile.h).
#pragma once

#include "common/key_source.h"
#include "sm90/tiles.h"

namespace sdpa {

// One warp fills `queries`, the stage of the pipeline's nth item. Eight lanes share a row.
template <class Tile, int kStages, class Queries>
DEVICE void gather_queries(const Call& call, const Tile& tile, Pipeline<kStages>& pipeline, u32 nth,
                           Queries& queries) {
  constexpr int kRounds = Tile::kRows / 32;
  const uint4* array = static_cast<const uint4*>(call.query.data);
  u32 starts[kRounds];  // of row 32 * round + lane
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    auto [data, live] = tile.query_source(call, 32 * round + lane_index());
    starts[round] = live ? reinterpret_cast<const uint4*>(data) - array : kNoRow;
  }
  pipeline.wait_until_free(nth);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    for_rolled<32, 4>([&](int first) {
      int row = first + lane_index() / 8;
      u32 start = __shfl_sync(kAllLanes, starts[round], row);
#pragma unroll
      for (int slab = 0; slab < Queries::kSlabs; ++slab) {
        int chunk = 8 * slab + lane_index() % 8;
        ptx::copy_async(queries.address() + Queries::offset(32 * round + row, 8 * chunk),
                        array + start + chunk, start != kNoRow && 8 * chunk < kHeadDim);
      }
    });
  }
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ptx::fence_async_shared();
  pipeline.hand_in(nth);
}

}  // namespace sdpa
