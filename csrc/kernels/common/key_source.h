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

// A key's page, as the table has it, and its place in that page.
struct PageSlot {
  int page, place;
};

// Any key will do, also one past the table's end.
DEVICE PageSlot page_slot(const Call& call, const Batch& batch, u32 key) {
  const int* table = batch.at<const int>(call.page_table);
  return {__ldg(table + min(key / call.page_size, call.page_table.columns - 1u)),
          int(key % call.page_size)};
}

// One head of a batch entry's keys or values. The stride is a member, or the compiler would keep
// every row's offset in a register.
struct alignas(16) KeySource {
  const KVElement* start;
  int stride;

  static DEVICE KeySource of(const Tensor& array, const Batch& batch, int key_head) {
    return {batch.at<const KVElement>(array, key_head), int(array.row_stride)};
  }

  // Gives each row of a tile its RowSource, for the keys from `first` on that are below `live`.
  // With pages, `slot_of(row)` gives the row's PageSlot.
  template <class SlotOf>
  DEVICE auto rows(const Tensor& array, int first, int live, SlotOf slot_of) const {
    if constexpr (kPaged) {
      return [*this, &array, first, live, slot_of](int row) {
        constexpr int kAxis = kMaxBatchAxes - 1;
        PageSlot slot = slot_of(row);
        i64 page = clamp(slot.page, 0, array.batch[kAxis] - 1) * array.batch_stride[kAxis];
        return RowSource<KVElement>{start + page + i64(slot.place) * stride, first + row < live};
      };
    } else {
      return strided_rows(start, stride, first, live);
    }
  }
};

}  // namespace sdpa
