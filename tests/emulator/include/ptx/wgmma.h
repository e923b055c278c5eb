// The host twin of csrc/kernels/ptx/wgmma.h.
#pragma once

#include "ptx/math.h"

namespace sdpa::ptx {

DEVICE void wgmma_fence() { emulator::wgmma_fence(); }

DEVICE void wgmma_commit() { emulator::wgmma_commit(); }

template <int kPending>
DEVICE void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

template <class Register, int kCount>
DEVICE void pin(Register (&)[kCount]) {}

template <class T, bool kTransposeA, bool kTransposeB, int kCount>
DEVICE void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  emulator::wgmma({emulator::kElement<T>, 2 * kCount, kTransposeA, kTransposeB, accumulate}, d,
                  nullptr, a, b);
}

template <class T, bool kTransposeB, int kCount>
DEVICE void wgmma(float (&d)[kCount], const u32* a, u64 b, bool accumulate) {
  emulator::wgmma({emulator::kElement<T>, 2 * kCount, false, kTransposeB, accumulate}, d, a, 0, b);
}

}  // namespace sdpa::ptx
