// Which arrays a kernel that owns tiles of queries loads, and with what each travels.
#pragma once

#include "sm90/empty_tile.h"
#include "sm90/tiles.h"

namespace sdpa {

// Those of a forward pass. Another kernel derives from it, and hides what differs. Each `with_`
// function calls `visit(stages in shared memory, TMA map, array)` for each array.
struct ForwardInputs {
  // Whether the consumers need a block's values only one step after its keys.
  static constexpr bool kDelaysValues = false;

  static DEVICE void with_queries(const auto& params, auto& shared, auto visit) {
    visit(shared.queries, params.query_map, params.call.query);
  }

  static DEVICE void with_keys(const auto& params, auto& shared, auto visit) {
    visit(shared.keys, params.key_map, params.call.key);
  }

  static DEVICE void with_values(const auto& params, auto& shared, auto visit) {
    visit(shared.values, params.value_map, params.call.value);
  }

  // The row of the values' map at which a block starts.
  static DEVICE int value_row(int first_key) { return first_key; }

  static DEVICE void store_empty(const auto& params, const auto& tile) {
    store_empty_forward(params.call, params.partials, tile);
  }
};

// The arrays that have a row for each of a tile's.
template <class Inputs, class Tile>
struct QueryRows {
  static DEVICE u32 bytes(const auto& params, auto& shared) {
    u32 slabs = 0;
    Inputs::with_queries(params, shared,
                         [&](auto* tiles, auto&, auto&) { slabs += tiles->kSlabs; });
    return slabs * Tile::kUsedRows * kRowBytes;
  }

  // One lane calls these two.
  static DEVICE void load(const auto& params, auto& shared, const Tile& tile, const Batch& batch,
                          int stage, ptx::Barrier& full) {
    Inputs::with_queries(params, shared, [&](auto* tiles, auto& map, const Tensor& array) {
      tiles[stage].load(map, 0, tile.first_head, tile.row_of(tile.queries.begin),
                        batch.map_index(array), full);
    });
  }

  static DEVICE void prefetch(const auto& params, auto& shared, const Tile& tile) {
    if (tile.keys.empty()) return;
    Inputs::with_queries(params, shared, [&](auto* tiles, auto& map, const Tensor& array) {
      tiles->prefetch(map, tile.first_head, tile.row_of(tile.queries.begin),
                      tile.batch.map_index(array));
    });
  }

  // No load reaches a tile's last rows, and garbage in them would keep the softmax on its slow
  // path. The whole CTA calls it.
  template <int kStages, int kThreads>
  static DEVICE void clear_unused(const auto& params, auto& shared) {
    if constexpr (Tile::kUsedRows < Tile::kRows) {
      Inputs::with_queries(params, shared, [&](auto* tiles, auto&, auto&) {
#pragma unroll
        for (int i = 0; i < kStages; ++i) {
          tiles[i].clear({Tile::kUsedRows, Tile::kRows}, threadIdx.x, kThreads);
        }
      });
    }
  }
};

}  // namespace sdpa
