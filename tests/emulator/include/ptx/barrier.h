// The host twin of csrc/kernels/ptx/barrier.h.
#pragma once

#include "ptx/memory.h"

namespace sdpa::ptx {

DEVICE void barrier_sync(int id, int threads) { emulator::barrier_sync(id, threads, false); }

DEVICE void barrier_arrive(int id, int threads) { emulator::barrier_arrive(id, threads); }

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) { emulator::mbarrier_init(shared_address(this), arrivals); }
  DEVICE void arrive() { emulator::mbarrier_arrive(shared_address(this), 0); }
  DEVICE void arrive_after_copies() {
    commit_copies(), wait_copies<0>();
    emulator::fence_async_shared();
    arrive();
  }
  DEVICE void arrive_expecting(u32 bytes) {
    emulator::mbarrier_arrive(shared_address(this), bytes);
  }
  DEVICE void wait(u32 parity) { emulator::mbarrier_wait(shared_address(this), parity); }
};

DEVICE bool elect_one() { return emulator::elect_one(); }

template <int kRegisters>
DEVICE void shrink_registers() {
  emulator::set_registers(kRegisters, false);
}

template <int kRegisters>
DEVICE void grow_registers() {
  emulator::set_registers(kRegisters, true);
}

}  // namespace sdpa::ptx
