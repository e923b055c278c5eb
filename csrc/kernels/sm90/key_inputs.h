// What a kernel that owns tiles of keys holds throughout a tile: its keys and, for dK, its values.
#pragma once

#include "sm90/key_walk.h"

namespace sdpa {

// Describes a ticket's tile, and brings those rows into L2. Their stages come free only just before
// they are needed.
template <class C>
DEVICE void describe_and_prefetch(const auto& params, auto& shared, auto& tile, int ticket) {
  KeyWalk<C>::describe(params, tile, ticket);
  if (tile.blocks == 0) return;
  const Call& call = params.call;
  Batch batch(call, tile.batch);
  shared.keys->prefetch(params.key_map, tile.key_head, tile.first_key(), batch.map_index(call.key));
  if constexpr (C::kWithDk) {
    shared.values->prefetch(params.value_map, tile.key_head, tile.first_key(),
                            batch.map_index(call.value));
  }
}

// One lane calls it.
DEVICE void load_key_rows(const Call& call, auto& target, const TensorMap& map, const Tensor& array,
                          const auto& tile, auto& full) {
  target.load(map, 0, tile.key_head, tile.first_key(), Batch(call, tile.batch).map_index(array),
              full);
}

}  // namespace sdpa
