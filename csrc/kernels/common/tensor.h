// The records that the launcher hands to kernels. Exported programs depend on their form: a change
// needs a new FFI target name.
#pragma once

namespace sdpa {

constexpr int kMaxBatchAxes = 4;

// An array as a pointer with strides in elements. An axis of size 1 has stride 0.
struct Tensor {
  void* data;
  long long batch_stride[kMaxBatchAxes];
  long long row_stride;
  long long head_stride;
  long long column_stride;
  int batch[kMaxBatchAxes];
  int rows;
  int heads;
  int columns;
  int reserved;
};
static_assert(sizeof(Tensor) == 96);

// A CUtensorMap.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

}  // namespace sdpa
