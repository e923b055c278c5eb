// Stores a tile's result by TMA. Ordinary stores need shuffles first and then hold up the warp,
// which takes much of a short tile's time.
#pragma once

#include "common/fragment.h"
#include "sm90/tiles.h"

namespace sdpa {

// Returns once the warp may write again where all but its last kSince stores came from.
template <int kSince = 0>
DEVICE void await_staged_reads() {
  ptx::wait_stores_read<kSince>();
  __syncwarp();
}

// A consumer warp's 16 rows on their way out.
template <class T, int kColumns>
struct StagedStrip {
  using Strip = SharedTile<T, 16, kColumns>;
  Strip strip;

  // Writes the rows times their factors to the map's box at that corner. What lies outside the
  // array is left out. `Stored` may be another type of T's size.
  template <class Stored = T, int kCount>
  DEVICE void store(const float (&values)[kCount], const float (&factor)[2], const TensorMap& map,
                    int head, int row, int batch) {
    write<Stored>(values, factor);
    ptx::fence_async_shared();
    __syncwarp();
    if (ptx::elect_one()) send(map, 0, head, row, batch), ptx::commit_stores();
  }

  // Its two steps, for a strip that another warp sends.
  template <class Stored = T, int kCount>
  DEVICE void write(const float (&values)[kCount], const float (&factor)[2], int column = 0) {
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        int i = first + 2 * j;
        words[j] =
            ptx::pack<Stored>(values[i] * factor[row_of(i)], values[i + 1] * factor[row_of(i)]);
      }
      strip.write_square(words, 0, column + 2 * first);
    }
  }

  DEVICE void send(const TensorMap& map, int column, int head, int row, int batch) const {
#pragma unroll
    for (int slab = 0; slab < Strip::kSlabs; ++slab) {
      ptx::store_box(map, column + slab * Strip::kSlabColumns, head, row, batch,
                     strip.address() + slab * Strip::kSlabBytes);
    }
  }
};

// Each of kWarps consumer warps has a strip to itself, so none waits for another.
template <class T, int kColumns, int kWarps>
struct StagedStore {
  StagedStrip<T, kColumns> strips[kWarps];

  // The warp has made kSince other stores since its last from here.
  template <int kSince = 0, class Stored = T, int kCount>
  DEVICE void store(const float (&values)[kCount], const float (&factor)[2], const TensorMap& map,
                    int head, int row, int batch) {
    auto& strip = strips[uniform(consumer_strip() / 16)];
    await_staged_reads<kSince>();
    strip.template store<Stored>(values, factor, map, head, row, batch);
  }
};

// A warp that staged any stores calls it before it exits.
DEVICE void finish_staged_stores() { ptx::wait_stores_read<0>(); }

}  // namespace sdpa
