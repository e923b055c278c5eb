// Hopper's bulk copy engine. Addresses and sizes are multiples of 16 bytes.
#pragma once

#include "common/tensor.h"
#include "ptx/barrier.h"

namespace sdpa::ptx {

// Orders this thread's ordinary shared-memory accesses before later ones by TMA or wgmma.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory, and for other threads' stores that this one has acquired.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Copies the map's box at the given corner, and counts all the box's bytes on `barrier`.
DEVICE void load_box(u32 address, const TensorMap& map, int column, int head, int row, int batch,
                     Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(address), "l"(&map), "r"(column), "r"(head), "r"(row), "r"(batch),
        "r"(shared_address(&barrier))
      : "memory");
}

// How soon L2 gives up what a load has brought.
enum class Eviction : u64 { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

DEVICE void load_box(u32 address, const TensorMap& map, int column, int head, int row, int batch,
                     Barrier& barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(address), "l"(&map), "r"(column), "r"(head), "r"(row), "r"(batch),
        "r"(shared_address(&barrier)), "l"(u64(eviction))
      : "memory");
}

// The reverse of load_box. It joins this thread's next committed group.
DEVICE void store_box(const TensorMap& map, int column, int head, int row, int batch, u32 address) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               :
               : "l"(&map), "r"(column), "r"(head), "r"(row), "r"(batch), "r"(address)
               : "memory");
}

// Brings a box into L2.
DEVICE void prefetch_box(const TensorMap& map, int column, int head, int row, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(&map), "r"(column), "r"(head), "r"(row), "r"(batch)
               : "memory");
}

DEVICE void load_bytes(u32 address, const void* source, u32 bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(address), "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// The reverse of load_bytes. It joins this thread's next committed group.
DEVICE void store_bytes(void* target, u32 address, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               :
               : "l"(target), "r"(address), "r"(bytes)
               : "memory");
}

// Adds floats in shared memory to floats in global memory, each atomically.
DEVICE void add_bytes(float* target, u32 address, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(target), "r"(address), "r"(bytes)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but kPending of this thread's committed groups have read their source.
template <int kPending>
DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all of them have reached global memory.
DEVICE void wait_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace sdpa::ptx
