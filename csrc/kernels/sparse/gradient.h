// A warp's part of the gradient of gathered rows or keys, and its way into a float32 sum.
#pragma once

#include "common/row_sums.h"
#include "sparse/stream.h"

namespace sdpa {

// Grid is a WarpGrid (sm80/derivatives.h).
template <class Grid>
class Gradient {
 public:
  // Adds the product of a tile of scores with the keys that are its columns.
  DEVICE void add_for_rows(auto& scores, auto& keys) {
    if (grid_.has_part())
      multiply(part_, rows_of(scores, grid_.row()), columns_of(keys, grid_.column()));
  }

  // Adds the product of its transpose with the vectors that are its rows.
  DEVICE void add_for_keys(auto& scores, auto& vectors) {
    if (grid_.has_part())
      multiply(part_, columns_of(scores, grid_.row()), columns_of(vectors, grid_.column()));
  }

  template <int kRows>
  DEVICE void add_to(const Tensor& sum, const Call& call, const auto& item,
                     const RowList<kRows>& rows) const {
    add_rows(row_of_sum(sum, item.batch, 0, 0), sum, [&](int i) {
      return rows.queries[i] < call.queries ? u32(rows.heads[i]) * (16 * sum.rows) + rows.queries[i]
                                            : kNoRow;
    });
  }

  template <int kKeys>
  DEVICE void add_to(const Tensor& sum, const Call&, const auto& item,
                     const KeyList<kKeys>& keys) const {
    add_rows(row_of_sum(sum, item.batch, item.key_head, 0), sum,
             [&](int i) { return keys.rows[i]; });
  }

 private:
  DEVICE void add_rows(float* start, const Tensor& sum, auto row_of) const {
    if (!grid_.has_part()) return;
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
      for_both_rows([&](int r) {
        add_row_to_sum(start + grid_.column(), sum, row_of(grid_.row() + 16 * strip + strip_row(r)),
                       part_[strip], r);
      });
    }
  }

  Grid grid_ = {u32(warp_index())};
  typename Grid::Part part_ = {};
};

}  // namespace sdpa
