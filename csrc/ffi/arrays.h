// The arrays of an XLA FFI call.
#pragma once

#include "parameters.h"
#include "xla/ffi/api/ffi.h"

namespace sdpa::launcher {

inline Array as_array(const xla::ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  return {buffer.untyped_data(), {shape.begin(), shape.size()}};
}

// The array of each of the program's buffers.
inline std::vector<Array> arrays_of(const Program& program, xla::ffi::RemainingArgs operands,
                                    xla::ffi::RemainingRets results) {
  std::vector<Array> arrays;
  arrays.reserve(program.buffers.size());
  for (const Buffer& buffer : program.buffers) {
    require(size_t(buffer.index) < (buffer.is_result ? results.size() : operands.size()),
            "the call has fewer arrays than its description");
    arrays.push_back(as_array(buffer.is_result
                                  ? *results.get<xla::ffi::AnyBuffer>(buffer.index).value()
                                  : operands.get<xla::ffi::AnyBuffer>(buffer.index).value()));
    require(buffer.axes.size() == arrays.back().shape.size(),
            "an array's rank differs from its description");
  }
  return arrays;
}

}  // namespace sdpa::launcher
