// The XLA FFI handlers that load a described program's kernels, and run it on a stream.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_sdpa_load_v1);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_sdpa_launch_v1);

namespace sdpa::launcher {

// How many kernels were loaded in the execute stage, because XLA had not initialized their call.
int64_t late_loads();

}  // namespace sdpa::launcher
