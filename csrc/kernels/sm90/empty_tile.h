// The results of a tile of queries that sees nothing. It never reaches the consumers: one warp
// stores them.
#pragma once

#include "common/partial.h"

namespace sdpa {

// Clears the tile's rows of a result.
template <class T, int kColumns>
DEVICE void store_zeros(const Call& call, const Tensor& result, const auto& tile) {
  constexpr int kChunks = kColumns * sizeof(T) / 16;
  int token_chunks = tile.pack.heads() * kChunks;  // the heads of one query are adjacent
  T* corner = tile.batch.template at<T>(result, tile.first_head, tile.row_of(tile.queries.begin));
#pragma unroll 1
  for (int i = lane_index(); i < tile.rows(call) * kChunks; i += 32) {
    T* token = corner + i / token_chunks * result.row_stride;
    reinterpret_cast<uint4*>(token)[i % token_chunks] = make_uint4(0, 0, 0, 0);
  }
}

DEVICE void store_empty_forward(const Call& call, const Tensor& partials, const auto& tile) {
  if (tile.is_part()) {
    PartialRow* rows = partial_rows(partials, tile);
#pragma unroll 1
    for (int row = 0; row < tile.rows(call); ++row) MergedRow<32>().write(rows[row]);
    return;
  }
  store_zeros<OutElement, kValueDim>(call, call.out, tile);
  if constexpr (kOutError) store_zeros<bf16, kValueDim>(call, call.out_error, tile);
  if constexpr (kPaged) __syncwarp();
#pragma unroll 1
  for (int row = lane_index(); row < tile.rows(call); row += 32) {
    RowTarget target = RowTarget::of(call, tile, row);
    RowTotal total = target.total(call, {-infinity(), 0}, -infinity());
    LseTarget::of(call, tile, row).store(call, total, target.out);
    if (kPaged && total.lse != total.lse) {  // it sees only keys past its table
      for_rolled<kValueDim / 2>([&](int i) { reinterpret_cast<u32*>(target.out)[i] = ~0u; });
    }
  }
}

}  // namespace sdpa
