// The arrays and numbers of an attention call, which every kernel takes. cuda/params.py fills them.
//
// The prelude gives the features that cost something in a main loop: Element, BiasElement,
// kHeadDim, kValueDim, kBatchAxes, kSegments, kMask, kBias, kSoftCap, kScaleFirst, kDropout, kBand
// and kPaged. The others cost one test a tile, so they share a kernel: an absent array has no data.
#pragma once

#include "common/tensor.h"
#include "ptx/types.h"

namespace sdpa {

struct Call {
  Tensor query, key, value, out;
  Tensor lse, lse_error;  // rows and heads
  Tensor bias;
  Tensor scale, query_offset, query_lengths, key_lengths;  // one value for each batch entry
  Tensor query_segments, key_segments;                     // rows
  Tensor sinks;                                            // heads
  Tensor dropout_seeds;                                    // heads, two columns
  Tensor page_table;                                       // rows
  Tensor band;                                             // two columns
  // Written by summarize.cu.
  Tensor query_summary, key_summary, mask_summary, mask_bits;

  // Query i sees key j when band_low <= j - i - query_offset <= band_high.
  i64 band_low, band_high;
  float fixed_scale;
  float soft_cap;
  float dropout_gain;
  u32 dropout_threshold;

  DEVICE int queries() const { return out.rows; }
  // With pages, `key` is [pages, page size] as its last batch axis and its rows.
  DEVICE int keys() const { return kPaged ? page_table.rows * key.rows : key.rows; }
  DEVICE int heads() const { return out.heads; }
  DEVICE int key_heads() const { return key.heads; }
  DEVICE int group() const { return out.heads / key.heads; }

  DEVICE int batch_size() const {
    int size = 1;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) size *= out.batch[axis];
    return size;
  }
};

// One entry of the batch.
struct Batch {
  int index[kBatchAxes];

  DEVICE Batch(const Call& call, int flat) {
#pragma unroll
    for (int axis = kBatchAxes - 1; axis > 0; --axis) {
      index[axis] = flat % call.out.batch[axis];
      flat /= call.out.batch[axis];
    }
    index[0] = flat;
  }

  template <class T>
  DEVICE T* at(const Tensor& tensor, int head = 0, int row = 0, int column = 0) const {
    i64 offset =
        head * tensor.head_stride + row * tensor.row_stride + column * tensor.column_stride;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) offset += index[axis] * tensor.batch_stride[axis];
    return static_cast<T*>(tensor.data) + offset;
  }

  // This entry's value of an array that may be absent.
  template <class T>
  DEVICE T value_or(const Tensor& tensor, T absent) const {
    return tensor.data ? __ldg(at<const T>(tensor)) : absent;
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
