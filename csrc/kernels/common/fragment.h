// A thread's part of a matmul's result, which mma.sync and wgmma lay out alike.
//
// A warp holds a strip of 16 rows. A thread holds rows lane / 4 and lane / 4 + 8 of it, and of each
// eight columns the two from 2 * (lane % 4). So a strip that is w wide is `float values[w / 2]`.
#pragma once

#include "common/basics.h"

namespace sdpa {

// Which of the thread's two rows value i is in, and which of its columns.
__device__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ constexpr int slot_of(int i) { return i / 4 * 2 + i % 2; }

DEVICE int strip_row(int r) { return lane_index() / 4 + 8 * r; }
// How far a slot's column lies after the thread's first.
__device__ constexpr int columns_ahead(int slot) { return slot / 2 * 8 + slot % 2; }
DEVICE int strip_column(int slot) { return columns_ahead(slot) + 2 * (lane_index() % 4); }

// The compiler leaves a loop with a very long body rolled, and its arrays then in local memory.
template <class Visit>
DEVICE void for_both_rows(Visit visit) {
  visit(0), visit(1);
}

// Where a thread's scores lie in the attention matrix. Rows are queries and columns keys, or the
// other way round when transposed. Positions may lie outside the sequences. The first column is a
// multiple of kAlignment.
template <bool kTransposed, int kAlignment = 1>
struct Fragment {
  int row[2];
  int head[2];  // each row's query head
  int first_column;

  DEVICE int column(int slot) const { return first_column + strip_column(slot); }
  DEVICE int query(int i) const { return kTransposed ? column(slot_of(i)) : row[row_of(i)]; }
  DEVICE int key(int i) const { return kTransposed ? row[row_of(i)] : column(slot_of(i)); }
  DEVICE void move_right(int columns) { first_column += columns; }
};

// In place of an alignment: the keys were gathered, and shared memory lists their positions.
constexpr int kListed = 0;

template <>
struct Fragment<false, kListed> {
  int row[2];
  int head[2];
  const int* positions;

  DEVICE int column(int slot) const { return positions[strip_column(slot)]; }
  DEVICE void move_right(int columns) { positions += columns; }
};

// One bit for each of a thread's kCount values.
template <int kCount>
struct Bits {
  using Word = typename Choice<(kCount > 64), u64, u32>::Type;
  Word row[2];

  DEVICE bool operator[](int i) const { return row[row_of(i)] & (Word(1) << slot_of(i)); }

  // The slots whose column in the strip is below `column`.
  static DEVICE Word before(int column) {
    int ahead = clamp(column - strip_column(0), 0, 2 * kCount);
    int slots = ahead / 8 * 2 + min(ahead % 8, 2);
    return slots >= int(8 * sizeof(Word)) ? ~Word(0) : (Word(1) << slots) - 1;
  }

  DEVICE void fill_unset(float (&values)[kCount], float filler) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int slot = 0; slot < kCount / 2; ++slot) {
        int i = slot / 2 * 4 + 2 * r + slot % 2;
        if (!(*this)[i]) values[i] = filler;
      }
    }
  }
};

template <int kCount>
DEVICE void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factor[row_of(i)];
}

// Rounds to 16 bits. Each four words are the left operand of one k16 matmul step.
template <class T, int kCount>
DEVICE void pack_values(u32 (&words)[kCount / 2], const float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) words[i] = ptx::pack<T>(values[2 * i], values[2 * i + 1]);
}

// Lane q of a quad ends with word q of each of its four lanes.
DEVICE void transpose_quad(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      int high = low + distance;
      u32 received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? received : words[low];
      words[high] = upper ? words[high] : received;
    }
  }
}

// Writes the first `columns`, a multiple of 8, of the thread's row r times `factor`, unless `row`
// is null. The whole warp calls it: quads trade values so that every store is 16 bytes.
template <class T, int kCount>
DEVICE void store_row(T* row, const float (&values)[kCount], int r, float factor, int columns) {
  if constexpr (kSame<T, float>) {
#pragma unroll
    for (int i = 2 * r; i < kCount; i += 4) {
      if (row && i / 4 * 8 < columns) {
        *reinterpret_cast<float2*>(row + strip_column(slot_of(i))) =
            make_float2(values[i] * factor, values[i + 1] * factor);
      }
    }
  } else {
#pragma unroll
    for (int first = 0; first < 2 * kCount; first += 32) {
      u32 words[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        int i = first / 2 + 4 * j + 2 * r;
        if (i < kCount) words[j] = ptx::pack<T>(values[i] * factor, values[i + 1] * factor);
      }
      transpose_quad(words);
      int column = first + 8 * (lane_index() % 4);
      if (row && column < min(columns, 2 * kCount)) {
        *reinterpret_cast<uint4*>(row + column) =
            make_uint4(words[0], words[1], words[2], words[3]);
      }
    }
  }
}

// Sets the thread's row r to zero, whatever it held.
template <int kCount>
DEVICE void clear_row(float (&values)[kCount], int r) {
#pragma unroll
  for (int i = 2 * r; i < kCount; i += 4) values[i] = values[i + 1] = 0;
}

}  // namespace sdpa
