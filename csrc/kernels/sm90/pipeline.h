// How the warps of a CTA hand work to each other (warp specialisation).
#pragma once

#include "common/basics.h"
#include "ptx/barrier.h"

namespace sdpa {

constexpr int kWarpgroup = 128;

// The first of the 16 rows that a consumer's warp has of a tile.
DEVICE int consumer_strip() { return (threadIdx.x - kWarpgroup) / 32 * 16; }

// A thread's place in its own warpgroup, and the first of its warp's 16 rows there.
DEVICE int own_thread() { return threadIdx.x % kWarpgroup; }
DEVICE int own_strip() { return own_thread() / 32 * 16; }

// The barriers of a circular buffer of stages that `writers` warps fill and `readers` warps read.
// Whole warps call its functions. Each counts the items for itself, from 0.
template <int kStages>
struct Pipeline {
  ptx::Barrier full[kStages], empty[kStages];

  static DEVICE int stage(u32 item) { return item % kStages; }

  DEVICE void init(int readers, int writers = 1) {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(writers);
      empty[i].init(readers);
    }
  }

  // Once the item's stage is free, one lane runs `write(stage)` for plain stores and then
  // `load(stage, barrier)`, which starts copies of `bytes` in all.
  template <class Write, class Load>
  DEVICE void fill(u32 item, u32 bytes, Write write, Load load) {
    wait_until_free(item);
    // No lane may still be waiting when the stage comes round again.
    __syncwarp();
    if (ptx::elect_one()) {
      write(stage(item));
      full[stage(item)].arrive_expecting(bytes);
      load(stage(item), full[stage(item)]);
    }
  }

  template <class Load>
  DEVICE void fill(u32 item, u32 bytes, Load load) {
    fill(item, bytes, [](int) {}, load);
  }

  DEVICE void wait_until_free(u32 item) { empty[stage(item)].wait(lap(item) ^ 1); }
  // For a warp that wrote its part of the stage itself.
  DEVICE void hand_in(u32 item) { arrive(full[stage(item)]); }
  DEVICE void wait(u32 item) { full[stage(item)].wait(lap(item)); }
  DEVICE void release(u32 item) { arrive(empty[stage(item)]); }

 private:
  static DEVICE u32 lap(u32 item) { return item / kStages % 2; }

  static DEVICE void arrive(ptx::Barrier& barrier) {
    __syncwarp();
    if (ptx::elect_one()) barrier.arrive();
  }
};

// FlashAttention-3's ping-pong: warpgroups start their matmuls in rotation, so that one's
// exponentials run beside another's matmuls. It uses the named barriers 1 to kGroups.
template <int kGroups>
struct PingPong {
  int group;

  DEVICE explicit PingPong(int group) : group(group) {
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

// Runs `assist(warp)` in the CTA's first warpgroup and `consume(group)` in the others,
// which get nearly all the registers.
template <int kConsumers, int kProducerRegisters, class Assist, class Consume>
DEVICE void run_roles(Assist assist, Consume consume) {
  constexpr int kAtLaunch = 512 / (kConsumers + 1) / 8 * 8;
  constexpr int kForConsumers = (kAtLaunch * (kConsumers + 1) - kProducerRegisters) / kConsumers;
  int warp = warp_index();
  if (warp < 4) {
    if constexpr (kConsumers > 1) ptx::shrink_registers<kProducerRegisters>();
    assist(warp);
  } else {
    if constexpr (kConsumers > 1) ptx::grow_registers<kForConsumers / 8 * 8>();
    consume(warp / 4 - 1);
  }
}

}  // namespace sdpa
