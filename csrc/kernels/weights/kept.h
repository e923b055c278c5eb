// The weights that sm90/wide/forward.cu keeps for kept.cu. Its gathering is all that L2 can carry,
// so a second pass over the keys would double its time.
#pragma once

#include "common/call.h"
#include "common/fragment.h"

namespace sdpa {

// A warp's 16 x 64 weights as its matmul got them, and the logit whose weight is 1 in each row.
struct alignas(16) KeptStrip {
  uint4 words[4][32];
  float logits[16];
};

// The strips of a QueryTile's first block of keys. Those of the later blocks follow. A launch has
// room for the tiles from `kept.first_tile` on, by their tickets.
template <class C>
DEVICE KeptStrip* kept_strips(const auto& params, const auto& tile) {
  const auto& schedule = params.schedule;
  u32 list = tile.batch.map_index(params.call.out) * schedule.key_heads.value + tile.key_head;
  u32 later = schedule.last_tile - tile.row_of(tile.queries.begin) / (C::kUsedRows / C::kPack);
  u32 ticket = (list * (schedule.last_tile + 1) + later) * schedule.packs.value +
               u32(tile.first_head / C::kPack) % schedule.packs;
  u32 block = (ticket - params.kept.first_tile) * params.kept.blocks + tile.keys.begin / 64;
  return static_cast<KeptStrip*>(params.kept_strips.data) + u64(block) * ceil_div(C::kUsedRows, 16);
}

}  // namespace sdpa
