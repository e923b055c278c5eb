// The matmuls of the kernels that gather, on either kind of tile: by mma.sync on an MmaTile, and by
// wgmma on a SharedTile. A warp gets the same rows of the result either way.
#pragma once

#include "sm80/tiles.h"
#include "sm90/tiles.h"

namespace sdpa {

template <class Tile>
constexpr bool kForWgmma = false;
template <class T, int kRows, int kColumns>
constexpr bool kForWgmma<SharedTile<T, kRows, kColumns>> = true;

// Starts to copy the rows that `source(row)` gives as RowSources. So many threads call it.
template <int kThreads, class T, int kRows, int kColumns, int kUnit>
DEVICE void gather(MmaTile<T, kRows, kColumns, kUnit>& tile, auto source,
                   u32 thread = threadIdx.x) {
  tile.template load<kThreads>(thread, source);
}

template <int kThreads, class T, int kRows, int kColumns>
DEVICE void gather(SharedTile<T, kRows, kColumns>& tile, auto source, u32 thread = threadIdx.x) {
  using Tile = SharedTile<T, kRows, kColumns>;
  int column = 8 * (thread % 8), own = thread / 8;
#pragma unroll
  for (int down = 0; down < kRows; down += kThreads / 8) {
    if (down + kThreads / 8 > kRows && own + down >= kRows) break;
    RowSource<T> row = source(RowIndex{own, down});
    u32 start = tile.address() + Tile::offset(own + down % 8, column);
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      bool exists = 64 * (slab + 1) <= kColumns || column + 64 * slab < kColumns;
      ptx::copy_async(start + down / 8 * 8 * kRowBytes + slab * Tile::kSlabBytes,
                      row.data + column + 64 * slab, row.live && exists);
    }
  }
}

// Each thread calls it between the wait for its copies and the barrier that publishes them.
template <int kThreads, class Tile>
DEVICE void make_ready(Tile& tile, u32 thread = threadIdx.x) {
  if constexpr (kForWgmma<Tile>) {
    ptx::fence_async_shared();
  } else {
    tile.template round<kThreads>(thread);
  }
}

// The dot products, over kTerms, of the warp's rows of `left`, from `row` on, with those of
// `right`. `meanwhile` runs beside a wgmma.
template <int kTerms, int kStrips, int kCount, class Left>
DEVICE void dot_rows(float (&result)[kStrips][kCount], Left& left, int row, auto& right,
                     auto meanwhile) {
  if constexpr (kForWgmma<Left>) {
    static_assert(kStrips == 1);
    start_matmul<kTerms>(result[0], left.rows_from(row / 64 * 64), right.rows_from(0));
    meanwhile();
    finish_matmuls<0>(result[0]);
  } else {
    meanwhile();
#pragma unroll
    for (int i = 0; i < kStrips * kCount; ++i) result[i / kCount][i % kCount] = 0;
    multiply(result, rows_of(left, row), rows_of(right));
  }
}

template <int kTerms>
DEVICE void dot_rows(auto& result, auto& left, int row, auto& right) {
  dot_rows<kTerms>(result, left, row, right, [] {});
}

}  // namespace sdpa
