// Turns a description and the arrays of one call into a kernel's parameter bytes.
//
// Nothing here needs the driver or XLA.
#pragma once

#include <limits>
#include <span>
#include <string>

#include "program.h"

namespace sdpa::launcher {

// A dense row-major array, as the call was given it.
struct Array {
  void* data;
  std::span<const int64_t> shape;
};

// What a tensor map says, innermost axis first: column, head, row, flat batch index.
struct MapLayout {
  void* data;
  int element_bytes;
  uint64_t sizes[4];
  uint64_t stride_bytes[3];  // of all axes but the first
  uint32_t box[4];
};

constexpr int kBoxBytes = 128;
constexpr int kMapAlignment = 16;

// CUDA's limit on a kernel's arguments.
struct alignas(TensorMap) Parameters {
  char bytes[8192];
  size_t size;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

inline int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

inline Tensor make_tensor(const Buffer& buffer, const Array& array) {
  int64_t sizes[kRoles], starts[kRoles] = {}, strides[kRoles] = {};
  for (int64_t& size : sizes) size = 1;

  int64_t elements = 1, offset = 0;
  for (size_t i = array.shape.size(); i-- > 0;) {
    auto [role, start] = buffer.axes[i];
    require(start <= array.shape[i], "a window starts outside its array");
    if (sizes[role] == 1) strides[role] = elements;
    starts[role] += start * sizes[role];
    sizes[role] *= array.shape[i];
    offset += start * elements;
    elements *= array.shape[i];
  }

  auto fill = [&](int role, int& size, long long& stride) {
    int64_t rest = elements == 0 ? sizes[role] : sizes[role] - starts[role];
    require(rest <= std::numeric_limits<int>::max(), "an axis has 2**31 elements or more");
    size = rest;
    stride = rest == 1 ? 0 : strides[role];
  };
  Tensor tensor = {};
  tensor.data = static_cast<char*>(array.data) + offset * buffer.element_bytes;
  for (int i = 0; i < kMaxBatchAxes; ++i) fill(i, tensor.batch[i], tensor.batch_stride[i]);
  fill(kRow, tensor.rows, tensor.row_stride);
  fill(kHead, tensor.heads, tensor.head_stride);
  fill(kColumn, tensor.columns, tensor.column_stride);
  return tensor;
}

// The records of all the program's buffers.
inline std::vector<Tensor> make_tensors(const Program& program, std::span<const Array> arrays) {
  std::vector<Tensor> tensors;
  tensors.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    tensors.push_back(make_tensor(program.buffers[i], arrays[i]));
  }
  return tensors;
}

inline bool is_empty(const Tensor& tensor) {
  for (int size : tensor.batch) {
    if (size == 0) return true;
  }
  return tensor.rows == 0 || tensor.heads == 0 || tensor.columns == 0;
}

inline MapLayout make_layout(const Tensor& tensor, int element_bytes, const Box& box) {
  int64_t batch = 1, batch_stride = 0;
  for (int i = kMaxBatchAxes - 1; i >= 0; --i) {
    if (batch == 1) batch_stride = tensor.batch_stride[i];
    require(tensor.batch[i] == 1 || tensor.batch_stride[i] == batch * batch_stride,
            "a tensor map needs batch axes that lie together and in order");
    batch *= tensor.batch[i];
  }
  require(tensor.column_stride <= 1, "a tensor map needs contiguous columns");
  require(reinterpret_cast<uintptr_t>(tensor.data) % kMapAlignment == 0,
          "a tensor map needs an array that starts at a multiple of 16 bytes");

  const int64_t sizes[] = {tensor.columns, tensor.heads, tensor.rows, batch};
  const int64_t strides[] = {1, tensor.head_stride, tensor.row_stride, batch_stride};
  MapLayout layout = {tensor.data, element_bytes, {}, {}, {}};
  int64_t extent = 0;
  for (int i = 0; i < 4; ++i) {
    // An axis of size 1 never uses its stride, but the driver checks it all the same.
    int64_t bytes = i > 0 && sizes[i] == 1 ? extent : strides[i] * element_bytes;
    extent = round_up(sizes[i] * bytes, kMapAlignment);
    layout.sizes[i] = sizes[i];
    if (i == 0) continue;
    require(bytes % kMapAlignment == 0,
            "a tensor map needs strides that are multiples of 16 bytes");
    layout.stride_bytes[i - 1] = bytes;
  }
  layout.box[0] = kBoxBytes / element_bytes;
  layout.box[1] = box.heads;
  layout.box[2] = box.rows;
  layout.box[3] = 1;
  return layout;
}

// `encode(const MapLayout&, TensorMap&)` fills in one tensor map. The map of an empty array stays
// zero, since no kernel has a box to copy from it.
template <class Encode>
void make_parameters(const Program& program, const Launch& launch, std::span<const Tensor> tensors,
                     Encode encode, Parameters& parameters) {
  size_t size = launch.maps.size() * sizeof(TensorMap) + launch.tensors.size() * sizeof(Tensor) +
                launch.scalars.size();
  require(size <= sizeof parameters.bytes, "a kernel's parameters exceed 8192 bytes");
  parameters = {};
  parameters.size = round_up(size, alignof(TensorMap));

  char* next = parameters.bytes;
  auto append = [&](const auto& record) {
    std::memcpy(next, &record, sizeof record);
    next += sizeof record;
  };
  for (const Box& box : launch.maps) {
    alignas(128) TensorMap map = {};  // as CUDA 13 declares it
    if (box.buffer != kNone && !is_empty(tensors[box.buffer])) {
      encode(make_layout(tensors[box.buffer], program.buffers[box.buffer].element_bytes, box), map);
    }
    append(map);
  }
  for (int64_t buffer : launch.tensors) append(buffer == kNone ? Tensor{} : tensors[buffer]);
  launch.scalars.copy(next, launch.scalars.size());
}

}  // namespace sdpa::launcher
