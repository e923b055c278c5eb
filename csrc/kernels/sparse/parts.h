// A row's attention over one tile of keys, on its way from by_key.cu to merge.cu.
#pragma once

#include "common/softmax.h"

namespace sdpa {

// The values are normalised. They keep all their bits only for precise gradients, since writing
// and reading them is most of the pass's time.
using PartElement = typename Choice<kOutError, float, OutElement>::Type;

// The parts of the rows from `first_row` on, in the order of the entries' numbers. One whose sum is
// 0 has no values.
struct Parts {
  PartElement* values;
  float* stats;

  static constexpr int kStats = kMaxLogit ? 4 : 2;

  DEVICE Parts(const auto& params)
      : values(static_cast<PartElement*>(params.part_values.data) -
               i64(params.inverted.first_row) * kValueDim),
        stats(static_cast<float*>(params.part_stats.data) - i64(params.inverted.first_row) * kStats) {}

  DEVICE PartElement* values_of(u32 part) const { return values + u64(part) * kValueDim; }
  DEVICE RowSums& sums_of(u32 part) const {
    return *reinterpret_cast<RowSums*>(stats + u64(part) * kStats);
  }
  DEVICE float& max_logit_of(u32 part) const { return stats[u64(part) * kStats + 2]; }

  DEVICE void put_stats(u32 part, RowSums sums, float max_logit) const {
    sums_of(part) = sums;
    if constexpr (kMaxLogit) max_logit_of(part) = max_logit;
  }
};

}  // namespace sdpa
