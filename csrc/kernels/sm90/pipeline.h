// How the warps of a block hand work to each other.
#pragma once

#include "common/basics.h"
#include "common/call.h"
#include "ptx/barrier.h"

namespace sdpa {

constexpr int kWarpgroup = 128;

// A place in a ring of stages. The producer and each consumer keep their own.
template <int kStages>
class Cursor {
 public:
  DEVICE int stage() const { return kWraps ? count_ % kStages : count_ - lap() * kStages; }
  DEVICE u32 lap() const { return kWraps ? count_ / kStages % 2 : count_ >= kStages; }
  DEVICE void advance() { count_ = !kWraps && count_ == 2 * kStages - 1 ? 0 : count_ + 1; }

 private:
  static constexpr bool kWraps = (kStages & (kStages - 1)) == 0;
  u32 count_ = 0;
};

// The barriers of a ring of stages that `writers` warps fill and `readers` warps read.
template <int kStages>
struct Ring {
  ptx::Barrier full[kStages], empty[kStages];

  DEVICE void init(int readers, int writers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }

  // The producer's warp calls it. Once the stage is free, one lane runs `write(stage)` for plain
  // stores and then `load(stage, barrier)`, which starts copies of `bytes` in all.
  template <class Write, class Load>
  DEVICE void fill(Cursor<kStages>& cursor, u32 bytes, Write write, Load load) {
    wait_until_free(cursor);
    // No lane may still be waiting when the stage comes round again.
    __syncwarp();
    if (ptx::elect_one()) {
      write(cursor.stage());
      full[cursor.stage()].arrive_expecting(bytes);
      load(cursor.stage(), full[cursor.stage()]);
    }
    cursor.advance();
  }

  template <class Load>
  DEVICE void fill(Cursor<kStages>& cursor, u32 bytes, Load load) {
    fill(cursor, bytes, [](int) {}, load);
  }

  DEVICE void wait_until_free(const Cursor<kStages>& cursor) {
    empty[cursor.stage()].wait(cursor.lap() ^ 1);
  }

  // A warp calls it after writing its part of the stage itself.
  DEVICE void hand_in(Cursor<kStages>& cursor) {
    __syncwarp();
    if (ptx::elect_one()) full[cursor.stage()].arrive();
    cursor.advance();
  }

  DEVICE void wait(const Cursor<kStages>& cursor) { full[cursor.stage()].wait(cursor.lap()); }

  // A reader's warp calls it.
  DEVICE void release(Cursor<kStages>& cursor) {
    __syncwarp();
    if (ptx::elect_one()) empty[cursor.stage()].arrive();
    cursor.advance();
  }
};

// Makes warpgroups start their matmuls in rotation, so that one's exponentials run beside
// another's matmuls. It uses the named barriers 1 to kGroups.
template <int kGroups>
struct Turns {
  int group;

  DEVICE explicit Turns(int group) : group(group) {
    if (group == kGroups - 1) pass();
  }

  DEVICE void take() const {
    if constexpr (kGroups > 1) ptx::barrier_sync(1 + group, 2 * kWarpgroup);
  }

  DEVICE void pass() const {
    if constexpr (kGroups > 1) {
      ptx::barrier_arrive(group == kGroups - 1 ? 1 : 2 + group, 2 * kWarpgroup);
    }
  }

  // Takes up the turn that the last warpgroup passed on at its end.
  DEVICE void close() const {
    if (group == 0) take();
  }
};

// Runs `work` here and no later. ptxas would move arithmetic below a wait for a matmul, which it is
// meant to overlap, unless it is under a condition that might be false.
template <class Work>
DEVICE void in_place(const Call& call, Work work) {
  if (!kHold || call.queries() > 0) work();
}

// Runs `produce()` in the block's first warp and `consume(group)` in the warpgroups after the
// first, which get nearly all the registers.
template <int kConsumers, int kProducerRegisters, class Produce, class Consume>
DEVICE void run_roles(Produce produce, Consume consume) {
  constexpr int kAtLaunch = 512 / (kConsumers + 1) / 8 * 8;
  constexpr int kForConsumers = (kAtLaunch * (kConsumers + 1) - kProducerRegisters) / kConsumers;
  int warp = warp_index();
  if (warp < 4) {
    if constexpr (kConsumers > 1) ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) produce();
  } else {
    if constexpr (kConsumers > 1) ptx::grow_registers<kForConsumers / 8 * 8>();
    consume(warp / 4 - 1);
  }
}

}  // namespace sdpa
