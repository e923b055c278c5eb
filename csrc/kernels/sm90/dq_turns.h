// With kOrdersDq, the tiles that see a block of queries add to its dQ in the order of their keys,
// which makes the sum the same on every run. The first stores its part, so nothing clears the sum.
// With kFinishesDq the last loads the sum, adds its own part and writes the gradient, so finish.cu
// is not needed either.
//
// A tile waits for the one before it. That has an earlier ticket, and tickets then go out in order,
// so nobody waits for a CTA that has not started.
#pragma once

#include "sm90/key_walk.h"

namespace sdpa {

// No tile inside the band may skip the block.
template <class C>
DEVICE Turn turn_of(const auto& tile, const QueryStep& step) {
  Span keys = tile.visibility.keys_seen_by({step.first_query, step.first_query + C::kBlockQ});
  u32 before = u32(tile.position) / C::kBlockKV - u32(keys.begin - tile.origin) / C::kBlockKV;
  return Turn::of(before, C::kFinishesDq && keys.end <= tile.keys().end);
}

}  // namespace sdpa
