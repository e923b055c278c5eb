// Tiles in shared memory as TMA writes them and wgmma reads them.
#pragma once

#include "ptx/tma.h"
#include "ptx/wgmma.h"
#include "sm90/pipeline.h"

namespace sdpa {

constexpr int kRowBytes = 128;

// Part of a tile as a matmul operand. The matmul sums along the tile's columns, or along its rows
// if kTransposed.
template <class T, bool kTransposed, int kSlabBytes>
struct Operand {
  static constexpr int kStepTerms = 32 / sizeof(T);

  u32 start;  // in units of 16 bytes

  DEVICE Operand from_slab(int nth) const { return {start + nth * (kSlabBytes / 16)}; }

  // The descriptor of the terms from kStepTerms * step.
  DEVICE u64 at(int step) const {
    constexpr u32 kBetweenSlabs = (kTransposed ? kSlabBytes / 16 : 1) << 16;
    constexpr u32 kSwizzleAndEightRows = 1 << 30 | 8 * kRowBytes / 16;
    u32 bytes = kTransposed ? step * kStepTerms * kRowBytes : step / 4 * kSlabBytes + step % 4 * 32;
    return u64(kSwizzleAndEightRows) << 32 | (start + (kBetweenSlabs + bytes / 16));
  }
};

// Values in slabs whose rows are 128 bytes. Within a row, 16-byte chunk c lies at c ^ (row % 8).
template <class T, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kSlabColumns = kRowBytes / sizeof(T);
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr int kSlabBytes = kRows * kRowBytes;
  static constexpr int kBytes = kSlabs * kSlabBytes;
  u8 bytes[kBytes];

  DEVICE u32 address() const { return ptx::shared_address(bytes); }

  // One thread calls it. The map's box lands from the tile's row `down` on.
  DEVICE void load(const TensorMap& map, int column, int head, int row, int batch,
                   ptx::Barrier& barrier, int down = 0, auto... eviction) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::load_box(address() + slab * kSlabBytes + down * kRowBytes, map,
                    column + slab * kSlabColumns, head, row, batch, barrier, eviction...);
    }
  }

  // Brings what `load` would copy into L2.
  static DEVICE void prefetch(const TensorMap& map, int head, int row, int batch) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::prefetch_box(map, slab * kSlabColumns, head, row, batch);
    }
  }

  // Of the chunk that holds an element, in bytes.
  static DEVICE u32 offset(u32 row, u32 column) {
    return column / kSlabColumns * kSlabBytes + row * kRowBytes +
           (column % kSlabColumns * sizeof(T) / 16 ^ row % 8) * 16;
  }

  // So many threads call it.
  DEVICE void clear(Span rows, int thread, int threads) {
    for (int i = rows.begin * kRowBytes + 16 * thread; i < rows.end * kRowBytes;
         i += 16 * threads) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        *reinterpret_cast<uint4*>(bytes + slab * kSlabBytes + i) = make_uint4(0, 0, 0, 0);
      }
    }
  }

  DEVICE Operand<T, false, kSlabBytes> rows_from(int row, int column = 0) const {
    return {(address() + column / kSlabColumns * kSlabBytes + row * kRowBytes) / 16};
  }

  DEVICE Operand<T, true, kSlabBytes> columns_from(int column) const {
    return {(address() + column / kSlabColumns * kSlabBytes) / 16};
  }

  // A warp's 16 x 16 square from (row, column), as four words in the order of an accumulator. With
  // kTranspose the words' rows are the tile's columns.
  template <bool kTranspose = false>
  DEVICE void read_square(u32* words, int row, int column) const {
    ptx::load_matrices<kTranspose>(words, square_address<kTranspose>(row, column));
  }

  template <bool kTranspose = false>
  DEVICE void write_square(const u32* words, int row, int column) {
    ptx::store_matrices<kTranspose>(square_address<kTranspose>(row, column), words);
  }

 private:
  template <bool kTranspose>
  DEVICE u32 square_address(int row, int column) const {
    static_assert(sizeof(T) == 2, "ldmatrix and stmatrix move 16-bit values");
    int lane = lane_index();
    int down = kTranspose ? lane / 16 : lane / 8 % 2,
        across = kTranspose ? lane / 8 % 2 : lane / 16;
    int chunk = (across ^ lane % 8) ^ column % kSlabColumns / 8;
    return address() + column / kSlabColumns * kSlabBytes +
           (row + 8 * down + lane % 8) * kRowBytes + 16 * chunk;
  }
};

// A copy in registers of the first columns of a consumer's rows. Narrow matmuls wait on shared
// memory, and this spares them the part of their left operand that every step would read again.
template <int kColumns>
struct HeldColumns {
  static constexpr int kSteps = kColumns / 16;
  u32 words[kSteps ? 4 * kSteps : 1];

  template <class Tile>
  DEVICE void read(const Tile& tile, int strip = consumer_strip()) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      tile.read_square(words + 4 * step, strip, 16 * step);
    }
  }
};

// Starts result = a b, or result += a b, over kTerms terms. `held` has a's first ones. Unless
// kCommits, the caller adds more steps and then commits them all.
template <int kTerms, bool kCommits = true, int kCount, int kHeld, class T, bool kTransposeA,
          int kSlabA, bool kTransposeB, int kSlabB>
DEVICE void start_matmul(float (&result)[kCount], HeldColumns<kHeld>& held,
                         Operand<T, kTransposeA, kSlabA> a, Operand<T, kTransposeB, kSlabB> b,
                         bool accumulate = false) {
  ptx::pin(result);
  if constexpr (kHeld > 0) ptx::pin(held.words);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < ceil_div(kTerms, decltype(a)::kStepTerms); ++step) {
    bool adds = accumulate || step > 0;
    if (step < held.kSteps) {
      ptx::wgmma<T, kTransposeB>(result, held.words + 4 * step, b.at(step), adds);
    } else {
      ptx::wgmma<T, kTransposeA, kTransposeB>(result, a.at(step), b.at(step), adds);
    }
  }
  if constexpr (kCommits) ptx::wgmma_commit();
}

// The same with all of `a` in shared memory.
template <int kTerms, int kCount, class T, bool kTransposeA, int kSlabA, bool kTransposeB,
          int kSlabB>
DEVICE void start_matmul(float (&result)[kCount], Operand<T, kTransposeA, kSlabA> a,
                         Operand<T, kTransposeB, kSlabB> b, bool accumulate = false) {
  HeldColumns<0> none;
  start_matmul<kTerms>(result, none, a, b, accumulate);
}

// The same with `a` in registers.
template <int kCount, int kWords, class T, bool kTransposeB, int kSlabB>
DEVICE void start_matmul(float (&result)[kCount], u32 (&a)[kWords],
                         Operand<T, kTransposeB, kSlabB> b, bool accumulate = false) {
  ptx::pin(result);
  ptx::pin(a);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step) {
    ptx::wgmma<T, kTransposeB>(result, a + 4 * step, b.at(step), accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

// Waits until at most kPending matmuls run. `registers` are those that the finished ones used.
template <int kPending, class... Registers>
DEVICE void finish_matmuls(Registers&... registers) {
  ptx::wgmma_wait<kPending>();
  (ptx::pin(registers), ...);
}

}  // namespace sdpa
