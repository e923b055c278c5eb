// Finds the arrays that kernels cannot use where XLA has put them.
//
// XLA folds slices and update-slices into FFI calls. An array may then start at any element of a
// larger one, and a result may lie on top of an operand.
#pragma once

#include "parameters.h"

namespace sdpa::launcher {

constexpr int64_t kVectorBytes = 16;

inline int64_t bytes_of(const Buffer& buffer, const Array& array) {
  int64_t bytes = buffer.element_bytes;
  for (int64_t size : array.shape) bytes *= size;
  return bytes;
}

// Kernels move a row by TMA or by vector instructions only if it is a whole number of vectors.
inline bool is_misaligned(const Buffer& buffer, const Array& array) {
  bool has_vectors = !buffer.axes.empty() && buffer.axes.back().role == kColumn &&
                     array.shape.back() * buffer.element_bytes % kVectorBytes == 0;
  return has_vectors && reinterpret_cast<uintptr_t>(array.data) % kVectorBytes != 0;
}

// The buffers that must be used through a copy: misaligned ones, and operands under a result.
// `arrays` has one array for each of the program's buffers.
inline std::vector<size_t> misplaced(const Program& program, std::span<const Array> arrays) {
  auto bytes = [&](size_t i) { return bytes_of(program.buffers[i], arrays[i]); };
  auto starts_before_end_of = [&](size_t i, size_t j) {
    return reinterpret_cast<uintptr_t>(arrays[i].data) <
           reinterpret_cast<uintptr_t>(arrays[j].data) + bytes(j);
  };
  std::vector<size_t> found;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (bytes(i) == 0) continue;
    bool is_overwritten = false;
    for (size_t j = 0; j < arrays.size(); ++j) {
      is_overwritten |= j != i && program.buffers[j].is_result && starts_before_end_of(i, j) &&
                        starts_before_end_of(j, i) && bytes(j) != 0;
    }
    require(!(is_overwritten && program.buffers[i].is_result), "two of its results overlap");
    if (is_overwritten || is_misaligned(program.buffers[i], arrays[i])) found.push_back(i);
  }
  return found;
}

}  // namespace sdpa::launcher
