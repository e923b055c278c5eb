// What every kernel knows of an attention call.
//
// The prelude, which cuda/kernels/call.py generates, declares what is the same in all of a call's
// kernels: `Call`, with a Tensor for each row of the operand table, and constants for the element
// types, the head dims, and each feature that costs something in a main loop. The other features
// cost one test a tile, so they share a kernel: an absent array has no data.
//
// Those are the only names that a header may take from outside its includes. Whatever one kernel
// has for itself is in its `Config`, which it gives to each part as the template argument C.
#pragma once

#include "common/basics.h"
#include "common/divisor.h"
#include "common/tensor.h"
#include "ptx/memory.h"

namespace sdpa {

constexpr bool kSegments = kQuerySegments, kDropout = kDropoutSeeds, kPaged = kPageTable,
               kRagged = kQueryStarts;

// The CTA's dynamic shared memory, which the planner has laid out (cuda/kernels/shared_memory.py).
template <class Layout>
DEVICE Layout& shared_memory() {
  static_assert(sizeof(Layout) <= Layout::kBytes,
                "the planner leaves too little room for the records");
  return ptx::shared_memory<Layout>();
}

// One entry of the batch.
struct Batch {
  int index[kBatchAxes];

  Batch() = default;

  DEVICE Batch(const Call& call, int flat) {
#pragma unroll
    for (int axis = kBatchAxes - 1; axis > 0; --axis) {
      index[axis] = flat % call.out.batch[axis];
      flat /= call.out.batch[axis];
    }
    index[0] = flat;
  }

  // A row may be negative. Where it cannot, a u32 saves instructions.
  template <class T, class Row = int>
  DEVICE T* at(const Tensor& tensor, u32 head = 0, Row row = 0, int column = 0) const {
    i64 offset =
        head * tensor.head_stride + row * tensor.row_stride + column * tensor.column_stride;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) {
      offset += u32(index[axis]) * tensor.batch_stride[axis];
    }
    return static_cast<T*>(tensor.data) + offset;
  }

  // This entry's value of an array that may be absent.
  template <class T, class Row = int>
  DEVICE T value_or(const Tensor& tensor, T absent, int head = 0, Row row = 0) const {
    return tensor.data ? __ldg(at<const T>(tensor, head, row)) : absent;
  }

  // The batch coordinate in the tensor's TMA map.
  DEVICE int map_index(const Tensor& tensor) const {
    int flat = 0;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) {
      flat = flat * tensor.batch[axis] + (tensor.batch[axis] > 1 ? index[axis] : 0);
    }
    return flat;
  }
};

}  // namespace sdpa
