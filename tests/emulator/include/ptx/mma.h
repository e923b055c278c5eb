// The host twin of csrc/kernels/ptx/mma.h.
#pragma once

#include "ptx/math.h"

namespace sdpa::ptx {

template <class T>
DEVICE void mma(float* d, const u32* a, u32 b0, u32 b1) {
  emulator::mma(emulator::kElement<T>, d, a, b0, b1);
}

}  // namespace sdpa::ptx
