// The host twin of csrc/kernels/ptx/memory.h.
#pragma once

#include "ptx/types.h"

namespace sdpa::ptx {

template <class Layout>
DEVICE Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::shared_memory(sizeof(Layout)));
}

DEVICE u32 shared_address(const void* pointer) { return emulator::shared_address(pointer); }

template <bool kTranspose = false>
DEVICE void load_matrices(u32* four, u32 address) {
  emulator::load_matrices(four, 4, address, kTranspose);
}

template <bool kTranspose = false>
DEVICE void store_matrices(u32 address, const u32* four) {
  static_assert(__CUDA_ARCH__ >= 900 || (kTranspose && !kTranspose), "stmatrix needs sm_90");
  emulator::store_matrices(address, four, 4, kTranspose);
}

DEVICE void copy_async(u32 address, const void* source, bool valid) {
  emulator::copy_async(address, source, 16, valid);
}

DEVICE void copy_word_async(u32 address, const void* source, bool valid) {
  emulator::copy_async(address, source, 4, valid);
}

DEVICE void commit_copies() { emulator::commit_copies(); }

template <int kPending>
DEVICE void wait_copies() {
  emulator::wait_copies(kPending);
}

DEVICE u32 load_acquire(const u32* word) { return u32(emulator::poll(word, 4)); }
DEVICE u64 load_acquire(const u64* word) { return emulator::poll(word, 8); }
DEVICE void store_release(u64* word, u64 value) { atomicExch(word, value); }
DEVICE void add_release(u32* word, u32 value) { atomicAdd(word, value); }

DEVICE void add_floats(float* target, const float* four) {
  emulator::atomic_access(target, 16);
  for (int i = 0; i < 4; ++i) target[i] += four[i];
}

}  // namespace sdpa::ptx
