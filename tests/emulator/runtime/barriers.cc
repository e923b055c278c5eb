// Named barriers, mbarriers and register reallocation.

#include "meeting.h"

namespace emulator {
namespace {

int threads_needed(const Block& block, const NamedBarrier& barrier) {
  return barrier.expected ? barrier.expected : block.live_warps * kLanes;
}

void open_if_full(NamedBarrier& barrier) {
  Block& block = *self->block;
  if (!barrier.arrived || barrier.arrived < threads_needed(block, barrier)) return;
  for_each_bit(barrier.waiting_warps, [&](int index) {
    Warp& warp = block.warps[index];
    warp.clock.join(barrier.gathered);
    warp.barrier_votes = barrier.votes;
    warp.at_barrier = false;
  });
  wake(barrier.waiting_warps);
  barrier = {};
}

// `threads` is 0 for the whole block. A warp counts as 32 threads, however many of its lanes live.
int use_named_barrier(int id, int threads, bool vote, bool wait) {
  Block& block = *self->block;
  Warp& warp = *self->warp;
  if (id < 0 || id >= int(block.named_barriers.size())) fail("there is no named barrier %d", id);
  if (threads % kLanes || threads < 0 || threads > machine->launch.threads) {
    fail("a named barrier cannot count %d threads in this block", threads);
  }
  NamedBarrier& barrier = block.named_barriers[id];
  struct Slot {
    int id;
    bool vote;
  } slot{id, vote};
  meet(wait ? "a named barrier" : "barrier_arrive", kAllLanes, slot, [&](Slots<Slot> slots) {
    const int before = threads_needed(block, barrier);
    barrier.expected = threads;
    if (barrier.arrived && before != threads_needed(block, barrier)) {
      fail("counts %d threads on named barrier %d, where others count %d",
           threads_needed(block, barrier), id, before);
    }
    for_each_bit(slots.present, [&](int lane) {
      if (slots[lane].id != id) fail("the lanes of a warp name different barriers");
      barrier.votes += slots[lane].vote;
    });
    barrier.arrived += kLanes;
    release(barrier.gathered);
    warp.at_barrier = wait;
    barrier.waiting_warps |= u32(wait) << warp.index;
    open_if_full(barrier);
  });
  if (!wait) return 0;
  wait_until([&] { return !warp.at_barrier; },
             [&] {
               return text("on named barrier %d, where %d of %d threads have arrived", id,
                           barrier.arrived, threads_needed(block, barrier));
             });
  return warp.barrier_votes;
}

i64 bytes_in_flight(const Mbarrier& barrier) {
  i64 bytes = 0;
  for (const Load& load : barrier.loads) bytes += load.bytes;
  return bytes;
}

// Ends the phase if it can end. Copies land only here, and only when somebody waits for them.
void advance(Mbarrier& barrier, u32 address, bool awaited) {
  if (barrier.missing) return;
  const i64 coming = bytes_in_flight(barrier);
  if (coming > barrier.bytes) {
    fail("the mbarrier at offset %u expects %lld bytes, but copies bring %lld; the last is%s",
         address - kSharedStart, barrier.bytes, coming,
         location(barrier.loads.back().site).c_str());
  }
  if (coming < barrier.bytes || (coming && !awaited)) return;
  for (const Load& load : barrier.loads) land(load);
  barrier.loads.clear();
  barrier.bytes = 0;
  barrier.missing = barrier.arrivals;
  barrier.gathered.of[barrier.agent] = ++barrier.phase;
  barrier.published = barrier.gathered;
  wake(std::exchange(barrier.waiting_warps, 0));
}

}  // namespace

int sync_block(bool vote) {
  ENTER();
  return use_named_barrier(0, 0, vote, true);
}

int barrier_sync(int id, int threads, bool vote) {
  ENTER();
  return use_named_barrier(id, threads, vote, true);
}

void barrier_arrive(int id, int threads) {
  ENTER();
  use_named_barrier(id, threads, false, false);
}

// __syncthreads does not wait for warps that have exited.
void leave_barriers() { open_if_full(self->block->named_barriers[0]); }

Mbarrier& mbarrier_at(u32 address) {
  const auto found = self->block->mbarriers.find(address);
  if (found == self->block->mbarriers.end()) {
    fail("the mbarrier at offset %u is not initialised", address - kSharedStart);
  }
  touch(address, 8, Access::kAtomic);
  return found->second;
}

void mbarrier_init(u32 address, int arrivals) {
  ENTER();
  check_shared(address, 8, 8);
  touch(address, 8, Access::kWrite);
  if (arrivals < 1 || arrivals >= 1 << 20) fail("an mbarrier cannot count %d arrivals", arrivals);
  auto& barriers = self->block->mbarriers;
  const int agent = kFirstBarrierAgent + barriers.size();
  if (agent == kAgents) fail("the emulator follows at most %zu mbarriers", barriers.size());
  if (!barriers.insert({address, {agent, arrivals, arrivals}}).second) {
    fail("the mbarrier at offset %u is initialised twice", address - kSharedStart);
  }
}

void mbarrier_arrive(u32 address, u32 expected_bytes) {
  ENTER();
  Mbarrier& barrier = mbarrier_at(address);
  if (!barrier.missing) {
    fail(
        "one arrival too many on the mbarrier at offset %u: phase %u has all its %d, and nobody "
        "has waited for its bytes",
        address - kSharedStart, barrier.phase, barrier.arrivals);
  }
  barrier.bytes += expected_bytes;
  release(barrier.gathered);
  if (--barrier.missing) return;
  wake(barrier.waiting_warps);
  advance(barrier, address, false);
  maybe_preempt();
}

void mbarrier_wait(u32 address, u32 parity) {
  ENTER();
  if (parity > 1) fail("an mbarrier's parity is 0 or 1, not %u", parity);
  Mbarrier& barrier = mbarrier_at(address);
  wait_until(
      [&] {
        if (barrier.phase % 2 == parity) advance(barrier, address, true);
        if (barrier.phase % 2 != parity) return true;
        barrier.waiting_warps |= 1u << self->warp->index;
        return false;
      },
      [&] {
        return text(
            "on the mbarrier at offset %u, whose phase %u has %d of %d arrivals and %lld of %lld "
            "bytes",
            address - kSharedStart, barrier.phase, barrier.arrivals - barrier.missing,
            barrier.arrivals, bytes_in_flight(barrier), barrier.bytes);
      });
  self->warp->clock.join(barrier.published);
}

void set_registers(int count, bool grow) {
  ENTER();
  Block& block = *self->block;
  Warp& warp = *self->warp;
  if (count < 24 || count > 256 || count % 8) fail("a thread cannot have %d registers", count);
  if (grow ? count < warp.registers : count > warp.registers) {
    fail("cannot %s from %d registers to %d", grow ? "grow" : "shrink", warp.registers, count);
  }
  meet_all("setmaxnreg");
  wait_until([&] { return count - warp.registers <= block.free_registers; },
             [&] { return text("to grow from %d registers to %d", warp.registers, count); });
  if (warp.registers == count) return;
  block.free_registers -= count - std::exchange(warp.registers, count);
  wake(kAllLanes >> (kLanes - block.warps.size()));
}

}  // namespace emulator
