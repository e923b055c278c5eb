// Where a batch entry's keys and values lie: one after another, or in pages (PagedAttention).
#pragma once

#include "common/call.h"

namespace sdpa {

// Where a row of a tile comes from. One that is not live is never read, and becomes zeros.
template <class T>
struct RowSource {
  const T* data;
  bool live;
};

// A row that a thread loads: its first one plus a constant. It converts to the sum, but sources
// that keep the two apart need no register for each row.
struct RowIndex {
  int own, down;

  DEVICE operator int() const { return own + down; }
};

// The rows from `first` on of an array whose rows 0 to `live` - 1 may be read.
template <class T>
DEVICE auto strided_rows(const T* array, i64 stride, int first, int live) {
  // In bytes and 32 bits, a row's address is one instruction. Plans keep a pitch under 2^24.
  const u8* start = reinterpret_cast<const u8*>(array + first * stride);
  u32 pitch = stride * sizeof(T);
  return [=](RowIndex row) {
    const u8* data = start + row.own * pitch + u64(row.down) * pitch;
    int own = first + row.own;
    return RowSource<T>{reinterpret_cast<const T*>(data),
                        own >= -row.down && live - own > row.down};
  };
}

constexpr int kPageAxis = kMaxBatchAxes - 1;

// Stands for the row of a key that must not be read.
constexpr u32 kNoRow = ~0u;

// A key's page, as the table has it, and its place in that page. A cache in one piece is page 0.
struct PageSlot {
  int entry, place;

  // Any key will do, also one past the table's end.
  static DEVICE PageSlot of(const Call& call, const Batch& batch, u32 key) {
    if constexpr (!kPaged) return {0, int(key)};
    const int* table = batch.at<const int>(call.page_table);
    return {__ldg(table + min(key / call.page_size, call.page_table.columns - 1u)),
            int(key % call.page_size)};
  }

  // The reverse of `row`.
  static DEVICE PageSlot of_row(const Call& call, u32 row) {
    if constexpr (!kPaged) return {0, int(row)};
    return {int(row / call.page_size), int(row % call.page_size)};
  }

  // A page that is not in the pool is read as zeros. common/missing_pages.h does the rest.
  DEVICE bool is_missing(const Call& call) const {
    return kPaged && u32(entry) >= u32(call.key.batch[kPageAxis]);
  }

  // Its row of the whole pool, or kNoRow.
  DEVICE u32 row(const Call& call, bool is_live) const {
    return is_live && !is_missing(call) ? u32(entry) * call.page_size.value + place : kNoRow;
  }
};

// One head of a batch entry's keys or values. The stride is a member, or the compiler would keep
// every row's offset in a register.
struct alignas(16) KeySource {
  const KVElement* start;
  u32 stride;

  static DEVICE KeySource of(const Tensor& array, const Batch& batch, int key_head) {
    bool has_one_row = kPaged && array.rows == 1;
    return {batch.at<const KVElement>(array, key_head),
            u32(has_one_row ? array.batch_stride[kPageAxis] : array.row_stride)};
  }

  // `row` is PageSlot::row.
  DEVICE const KVElement* at(u32 row) const { return start + u64(row) * stride; }

  // Gives each row of a tile its RowSource, for the keys from `first` up to `end`. With pages,
  // `pool_row(row)` gives its PageSlot::row.
  template <class PoolRow>
  DEVICE auto rows(int first, int end, PoolRow pool_row) const {
    if constexpr (kPaged) {
      return [*this, pool_row](RowIndex index) {
        u32 row = pool_row(index);
        return RowSource<KVElement>{at(row), row != kNoRow};
      };
    } else {
      return strided_rows(start, stride, first, end);
    }
  }
};

}  // namespace sdpa
