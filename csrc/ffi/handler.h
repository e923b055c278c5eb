// The XLA FFI handler that runs a described program on a stream.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_sdpa_launch_v1);
