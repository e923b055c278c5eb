// The arrays of an XLA FFI call.
#pragma once

#include "parameters.h"
#include "xla/ffi/api/ffi.h"

namespace sdpa::launcher {

inline Array as_array(const xla::ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  return {buffer.untyped_data(), {shape.begin(), shape.size()}};
}

inline std::vector<Tensor> make_tensors(const Program& program, xla::ffi::RemainingArgs operands,
                                        xla::ffi::RemainingRets results) {
  std::vector<Array> in(operands.size()), out(results.size());
  for (size_t i = 0; i < in.size(); ++i) {
    in[i] = as_array(operands.get<xla::ffi::AnyBuffer>(i).value());
  }
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = as_array(*results.get<xla::ffi::AnyBuffer>(i).value());
  }
  return make_tensors(program, in, out);
}

}  // namespace sdpa::launcher
