// Starts a launch, and chooses who runs next.
//
// The warp with the highest priority runs until it must wait. Priorities are random and change
// seldom, so some warps get far ahead of others. Blocks that do not fit at once start as others
// end: in order, or with a negative seed from the last one down.

#include <sys/mman.h>

#include "fiber.h"
#include "machine.h"

namespace emulator {
namespace {

// A stack is two mappings, and Linux gives a process about 65,000.
constexpr int kMaxThreads = 16384;
constexpr int kFrameBytes = 16384;  // more than a kernel's frames take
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

// Null after a deadlock.
Warp* next_warp() {
  lanes_descend = random_bits() & 1;
  if (Warp* warp = best_warp(false)) return warp;
  if (idle_since != machine->global_writes) idle_rounds = 0;
  idle_since = machine->global_writes;
  if (++idle_rounds < kIdleRounds) {
    if (Warp* warp = best_warp(true)) return warp;
  }
  machine->failure = who_waits();
  return nullptr;
}

void run(Warp& warp, void** suspended) {
  const int lane =
      lanes_descend ? 31 - std::countl_zero(warp.runnable) : std::countr_zero(warp.runnable);
  Thread* const previous = self;
  self = &warp.lanes[lane];
  patience = kPatience;
  if (self != previous) emulator_switch(suspended, self->stack_pointer);
}

void run_next_warp() {
  Warp* const warp = next_warp();
  if (!warp) stop(machine->failure);
  run(*warp, &self->stack_pointer);
}

void thread_main() {
  machine->launch.enter(machine->launch.params);
  leave_wgmmas();
  Warp& warp = *self->warp;
  warp.alive &= ~(1u << self->lane);
  warp.runnable = (warp.runnable | warp.meeting) & warp.alive;
  if (!warp.alive) {
    --self->block->live_warps;
    leave_barriers();
  }
  leave_copies();
  if (!self->block->live_warps) stop("");
  sleep();
}

// Address space that is kept between launches, because touching new pages costs more than most
// launches do. Each piece has a guard below it.
u8* piece_of(std::vector<u8*>& pool, size_t index, u64 bytes) {
  constexpr u64 kGuardBytes = 1 << 16;
  if (index == pool.size()) {
    void* memory = mmap(nullptr, kGuardBytes + bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, kGuardBytes, PROT_NONE);
    pool.push_back(static_cast<u8*>(memory) + kGuardBytes);
  }
  return pool[index];
}

// Bytes of 0xff are NaN in every float type. Shared memory and registers start so.
void start_block(int place, int index) {
  static std::vector<u8*> shared_memories, stacks;
  const Launch& launch = machine->launch;
  Block& block = machine->blocks[place];
  std::vector<History> history = std::move(block.history);
  history.assign(launch.shared_bytes / kChunk + 1, {});
  if (i64(launch.seed) < 0) index = launch.blocks - 1 - index;
  block = {index, piece_of(shared_memories, place, kSharedReach), std::move(history)};
  std::memset(block.shared, 0xff, launch.shared_bytes);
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
    // The stack's marks (memory.cc) lie above it.
    thread.stack = piece_of(stacks, place * launch.threads + i, 2 * kStackBytes);
    // Staggered, or the lanes' frames would compete for the same cache sets.
    u8* const top = thread.stack + kStackBytes - thread.lane * 192;
    std::memset(top - kFrameBytes, 0xff, kFrameBytes);
    thread.stack_pointer = new_fiber(top, thread_main);
  }
}

}  // namespace

std::string run_launch(const Launch& launch) {
  Machine state{launch};
  machine = &state;
  state.random = launch.seed * 0x9e3779b97f4a7c15ull + 1;
  state.blocks.resize(
      std::min({launch.blocks, launch.resident_blocks, kMaxThreads / launch.threads}));
  int started = 0;
  for (; started < int(state.blocks.size()); ++started) start_block(started, started);

  std::vector<Store> unwritten;
  for (int ended = 0; ended < launch.blocks; ++ended) {
    self = nullptr;
    idle_rounds = 0;
    if (Warp* warp = next_warp()) run(*warp, &host_stack_pointer);
    if (!state.failure.empty()) return state.failure;
    for (const Thread& thread : self->block->threads) {
      unwritten.insert(unwritten.end(), thread.stores.begin(), thread.stores.end());
    }
    if (started < launch.blocks) start_block(self->block - state.blocks.data(), started++);
  }
  for (Store& store : unwritten) write(store);
  return "";
}

// Returns to run_launch, for good or, with no failure, because the running block has ended.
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
  run_next_warp();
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
  run_next_warp();
}

void pause() {
  self->warp->priority = 0;
  run_next_warp();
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
