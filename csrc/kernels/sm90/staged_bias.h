// A consumer's biases, from a tile that TMA has loaded or else from global memory.
#pragma once

#include "common/scores.h"
#include "sm90/tiles.h"

namespace sdpa {

// Gives Scores::apply a thread's biases from a tile of queries by keys, in order. The warp's
// strip starts at query or, if kTransposed, key `strip`.
template <bool kTransposed, class T, int kRows, int kColumns>
struct StagedBias {
  const SharedTile<T, kRows, kColumns>& tile;
  int strip;
  u32 words[4];

  DEVICE float operator()(int i) {
    if (i % 8 == 0) {
      tile.template read_square<kTransposed>(words, kTransposed ? 2 * i : strip,
                                             kTransposed ? strip : 2 * i);
    }
    float2 pair = unpack<T>(words[i % 8 / 2]);
    return i % 2 ? pair.y : pair.x;
  }
};

template <bool kIsStaged, bool kTransposed, int kAlignment, class T, int kRows, int kColumns>
DEVICE auto bias_at(const ScoreSite<kTransposed, kAlignment>& site, const Visibility& visibility,
                    const SharedTile<T, kRows, kColumns>* tiles, int stage,
                    int strip = consumer_strip()) {
  if constexpr (kIsStaged) {
    return StagedBias<kTransposed, T, kRows, kColumns>{tiles[stage], strip};
  } else {
    return BiasReader(site, visibility);
  }
}

}  // namespace sdpa
