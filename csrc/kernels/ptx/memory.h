// Shared memory, cp.async, and ordered access to global memory.
#pragma once

#include "ptx/types.h"

namespace sdpa::ptx {

// The CTA's dynamic shared memory, aligned for swizzled tiles.
template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i+7 give the addresses of matrix i's rows.
template <bool kTranspose = false>
DEVICE void load_matrices(u32* four, u32 address) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(address)
                 : "memory");
  }
}

// The reverse of load_matrices. Needs sm_90.
template <bool kTranspose = false>
DEVICE void store_matrices(u32 address, const u32* four) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                 : "memory");
  }
}

// Starts a copy of 16 bytes. When not `valid` it reads nothing and writes zeros. It takes no L2
// eviction policy: with one, ptxas 13.0 emits an illegal instruction for some forms of address.
DEVICE void copy_async(u32 address, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(address), "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for 4 bytes.
DEVICE void copy_word_async(u32 address, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(address), "l"(source), "r"(valid ? 4 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

DEVICE u32 load_acquire(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

DEVICE u64 load_acquire(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void store_release(u64* word, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DEVICE void add_release(u32* word, u32 value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

// Adds to four floats at a 16-byte boundary, each atomically. Needs sm_90.
DEVICE void add_floats(float* target, const float* four) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(target), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
               : "memory");
}

}  // namespace sdpa::ptx
