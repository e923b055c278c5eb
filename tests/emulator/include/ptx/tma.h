// The host twin of csrc/kernels/ptx/tma.h.
#pragma once

#include "common/tensor.h"
#include "ptx/barrier.h"

namespace sdpa::ptx {

DEVICE void fence_async_shared() { emulator::fence_async_shared(); }

DEVICE void fence_async_global() {}

enum class Eviction { kNormal, kFirst };

DEVICE void load_box(u32 address, const TensorMap& map, int column, int head, int row, int batch,
                     Barrier& barrier, Eviction = Eviction::kNormal) {
  emulator::load_box(address, map, column, head, row, batch, shared_address(&barrier));
}

DEVICE void store_box(const TensorMap& map, int column, int head, int row, int batch, u32 address) {
  emulator::store_box(map, column, head, row, batch, address);
}

DEVICE void prefetch_box(const TensorMap& map, int, int, int, int) { emulator::prefetch_box(map); }

DEVICE void load_bytes(u32 address, const void* source, u32 bytes, Barrier& barrier) {
  emulator::load_bytes(address, source, bytes, shared_address(&barrier));
}

DEVICE void store_bytes(void* target, u32 address, u32 bytes) {
  emulator::store_bytes(target, address, bytes, false);
}

DEVICE void add_bytes(float* target, u32 address, u32 bytes) {
  emulator::store_bytes(target, address, bytes, true);
}

DEVICE void commit_stores() { emulator::commit_stores(); }

template <int kPending>
DEVICE void wait_stores_read() {
  emulator::wait_stores_read(kPending);
}

DEVICE void wait_stores() { emulator::wait_stores(); }

}  // namespace sdpa::ptx
