// With kOrdersDq, the tiles that see a block of queries add to its dQ in the order of their keys,
// which makes the sum the same on every run. The first stores its part, so nothing clears the sum.
// With kFinishesDq the last loads the sum, adds its own part and writes the gradient, so finish.cu
// is not needed either.
//
// A tile waits for the one before it. That has an earlier ticket, and tickets then go out in order,
// so nobody waits for a CTA that has not started.
#pragma once

#include "common/visibility.h"

namespace sdpa {

// A step's turn at dQ's sum.
struct Turn {
  u16 bits;

  static DEVICE Turn of(u32 awaited, bool finishes) { return {u16(2 * awaited + finishes)}; }

  // How many other tiles' parts must be in the sum first.
  DEVICE u32 awaited() const { return bits / 2; }
  DEVICE bool finishes() const { return bits % 2; }
  DEVICE bool loads() const { return finishes() && awaited() > 0; }
};

// The tiles of keys that the band lets some queries see.
template <int kKeys>
DEVICE Span tiles_in_band(const Visibility& visibility, Span rows, int origin) {
  Span keys = visibility.keys_seen_by(rows);
  if (keys.empty()) return {0, 0};
  return {int(u32(keys.begin - origin) / kKeys), int(u32(keys.end - origin + kKeys - 1) / kKeys)};
}

// What sm90/dq_ranges.cu finds for a block of queries.
DEVICE Span& range_at(const Tensor& ranges, u32 batch, u32 block) {
  return static_cast<Span*>(ranges.data)[batch * ranges.rows + block];
}

// The tiles that take turns at the block of queries at a position. None of them may skip it.
template <class C>
DEVICE Span takers_of(const auto& params, const auto& tile, int position) {
  if constexpr (kSegments) return range_at(params.ranges, tile.batch, u32(position) / C::kBlockQ);
  int first = tile.query_origin + position;
  return tiles_in_band<C::kBlockKV>(tile.visibility, {first, first + C::kBlockQ}, tile.origin);
}

template <class C>
DEVICE Turn turn_of(const auto& params, const auto& tile, int position) {
  Span takers = takers_of<C>(params, tile, position);
  int own = u32(tile.position) / C::kBlockKV;
  return Turn::of(own - takers.begin, C::kFinishesDq && own + 1 == takers.end);
}

}  // namespace sdpa
