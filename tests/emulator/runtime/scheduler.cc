// Starts a launch, and chooses who runs next.
//
// The warp with the highest priority runs until it must wait. Priorities are random and change
// seldom, so some warps get far ahead of others.

#include <sys/mman.h>

#include "fiber.h"
#include "machine.h"

namespace emulator {
namespace {

constexpr u32 kPatience = 1u << 28;
// How often polling threads may look again with nothing else to run and nothing written.
constexpr int kIdleRounds = 10000;

void* host_stack_pointer;
bool lanes_descend;
int idle_rounds;
u64 idle_since;

u32 random_bits() {
  machine->random = machine->random * 6364136223846793005ull + 1442695040888963407ull;
  return machine->random >> 33;
}

Warp* best_warp(bool wake_all_polling) {
  Warp* best = nullptr;
  for (Block& block : machine->blocks) {
    for (Warp& warp : block.warps) {
      if (warp.polling && (wake_all_polling || warp.polled_at != machine->global_writes)) {
        warp.polling = false;
        warp.runnable = warp.alive;
      }
      if (warp.runnable && (!best || warp.priority > best->priority)) best = &warp;
    }
  }
  return best;
}

Warp& next_warp() {
  lanes_descend = random_bits() & 1;
  if (Warp* warp = best_warp(false)) return *warp;
  if (idle_since != machine->global_writes) idle_rounds = 0;
  idle_since = machine->global_writes;
  if (++idle_rounds < kIdleRounds) {
    if (Warp* warp = best_warp(true)) return *warp;
  }
  for (Block& block : machine->blocks) {
    if (block.live_warps) stop(who_waits());
  }
  stop("");
}

void run(Warp& warp, void** suspended) {
  const int lane =
      lanes_descend ? 31 - std::countl_zero(warp.runnable) : std::countr_zero(warp.runnable);
  Thread* const previous = self;
  self = &warp.lanes[lane];
  patience = kPatience;
  if (self != previous) emulator_switch(suspended, self->stack_pointer);
}

void thread_main() {
  machine->launch.enter(machine->launch.params);
  leave_wgmmas();
  Warp& warp = *self->warp;
  warp.alive &= ~(1u << self->lane);
  warp.runnable |= warp.meeting;
  if (!warp.alive) {
    --self->block->live_warps;
    leave_barriers();
  }
  leave_copies();
  sleep();
}

// A stack has a guard page below it and its register marks (memory.cc) above. Stacks are kept
// between launches, because touching new pages costs more than most launches do.
u8* stack_for(size_t thread) {
  constexpr u64 kGuardBytes = 1 << 16;
  static std::vector<u8*> stacks;
  if (thread == stacks.size()) {
    void* memory = mmap(nullptr, kGuardBytes + 2 * kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, kGuardBytes, PROT_NONE);
    stacks.push_back(static_cast<u8*>(memory) + kGuardBytes);
  }
  return stacks[thread];
}

void start_block(Block& block, int index, u8* shared) {
  const Launch& launch = machine->launch;
  block.index = index;
  block.shared = shared;
  block.history.resize(launch.shared_bytes / kChunk + 1);
  block.threads.resize(launch.threads);
  block.live_warps = launch.threads / kLanes;
  block.warps.resize(block.live_warps);
  block.warpgroups.resize(launch.threads / kWarpgroupThreads);
  for (int i = 0; i < block.live_warps; ++i) {
    Warp& warp = block.warps[i];
    warp.lanes = &block.threads[i * kLanes];
    warp.index = i;
    warp.priority = random_bits();
    warp.registers = launch.registers;
    warp.clock.of[i] = 1;
  }
  for (int i = 0; i < launch.threads; ++i) {
    Thread& thread = block.threads[i];
    thread.block = &block;
    thread.warp = &block.warps[i / kLanes];
    thread.index = i;
    thread.lane = i % kLanes;
    thread.awaited_wgmma = last_wgmma_id;
    thread.stack = stack_for(index * launch.threads + i);
    // Staggered, or the lanes' frames would compete for the same cache sets.
    thread.stack_pointer = new_fiber(thread.stack + kStackBytes - thread.lane * 192, thread_main);
  }
}

}  // namespace

std::string run_launch(const Launch& launch) {
  Machine state{launch};
  machine = &state;
  state.random = launch.seed * 0x9e3779b97f4a7c15ull + 1;

  // Bytes of 0xff are NaN in every float type. The gaps keep a stray access out of a neighbour.
  struct alignas(1024) Page {
    u8 bytes[1024];
  };
  constexpr int kPagesPerBlock = 1024;
  std::allocator<Page> allocator;
  Page* const pages = allocator.allocate(launch.blocks * kPagesPerBlock);
  state.blocks.resize(launch.blocks);
  for (int i = 0; i < launch.blocks; ++i) {
    u8* const shared = reinterpret_cast<u8*>(pages + i * kPagesPerBlock);
    std::memset(shared, 0xff, launch.shared_bytes);
    start_block(state.blocks[i], i, shared);
  }

  self = nullptr;
  idle_rounds = 0;
  run(next_warp(), &host_stack_pointer);
  if (state.failure.empty()) {
    for (Block& block : state.blocks) {
      for (Thread& thread : block.threads) write_stores(thread, thread.stores.size());
    }
  }
  allocator.deallocate(pages, launch.blocks * kPagesPerBlock);
  return state.failure;
}

void stop(std::string failure) {
  machine->failure = std::move(failure);
  void* abandoned;
  emulator_switch(&abandoned, host_stack_pointer);
  __builtin_unreachable();
}

void sleep() {
  Warp& warp = *self->warp;
  warp.runnable &= ~(1u << self->lane);
  if (warp.runnable) return run(warp, &self->stack_pointer);
  if (random_bits() % 8 == 0) warp.priority = random_bits();
  run(next_warp(), &self->stack_pointer);
}

void wake(u32 warps) {
  for_each_bit(warps, [](int index) {
    Warp& warp = self->block->warps[index];
    warp.runnable = warp.alive;
  });
}

void maybe_preempt() {
  if (random_bits() & 1) return;
  self->warp->priority = random_bits();
  run(next_warp(), &self->stack_pointer);
}

u32 thread_index() { return self->index; }
u32 block_index() { return self->block->index; }
u32 block_threads() { return machine->launch.threads; }
u32 grid_blocks() { return machine->launch.blocks; }

void trap() {
  ENTER();
  fail("trapped");
}

}  // namespace emulator
