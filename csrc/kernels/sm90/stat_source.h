// Loads the stats of a step's queries, in a kernel whose CTAs own keys.
#pragma once

#include "ptx/tma.h"
#include "sm90/key_walk.h"

namespace sdpa {

// Where those of one step lie.
struct StatBlock {
  const u8* start;
  u32 bytes;

  // One lane calls it.
  DEVICE void load(void* stats, ptx::Barrier& full) const {
    ptx::load_bytes(ptx::shared_address(stats), start, bytes, full);
  }
};

// Where the steps' stats come from: row_stats or stat_terms.
template <int kBlockQ>
struct StatSource {
  const u8* strips;
  u32 strip_bytes;

  DEVICE explicit StatSource(const Tensor& array)
      : strips(static_cast<const u8*>(array.data)), strip_bytes(array.columns * sizeof(float)) {}

  DEVICE StatBlock at(const auto& params, const auto& tile, const QueryStep& step) const {
    u32 strip =
        (u32(tile.batch) * params.call.heads + step.head) * params.gradients.row_stats.rows +
        u32(step.first_query - tile.query_origin) / 16;
    return {strips + u64(strip) * strip_bytes, kBlockQ / 16 * strip_bytes};
  }
};

}  // namespace sdpa
