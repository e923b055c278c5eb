// Loads the stats of a step's queries, in a kernel whose CTAs own keys.
#pragma once

#include "ptx/tma.h"
#include "sm90/key_walk.h"

namespace sdpa {

// Where the steps' stats come from: row_stats or stat_terms.
template <int kBlockQ>
struct StatSource {
  const u8* strips;
  u32 strip_bytes;

  DEVICE explicit StatSource(const Tensor& array)
      : strips(static_cast<const u8*>(array.data)), strip_bytes(array.columns * sizeof(float)) {}

  DEVICE u32 block_bytes() const { return kBlockQ / 16 * strip_bytes; }

  // One lane calls it.
  DEVICE void load(const auto& params, void* stats, const auto& tile, const QueryStep& step,
                   ptx::Barrier& full) const {
    u32 strip =
        (u32(tile.batch) * params.call.heads + step.head) * params.gradients.row_stats.rows +
        u32(step.first_query - tile.query_origin) / 16;
    ptx::load_bytes(ptx::shared_address(stats), strips + u64(strip) * strip_bytes, block_bytes(),
                    full);
  }
};

}  // namespace sdpa
