// Hands out tiles to CTAs through a counter in global memory.
#pragma once

#include "common/basics.h"
#include "common/tensor.h"
#include "ptx/memory.h"

namespace sdpa {

// Hands out the tickets 0 to count - 1 in order, through 8 bytes of scratch. One warp of each
// CTA takes part, and draws until it gets a ticket past the end.
//
// Scratch starts as garbage, and clearing it would cost a launch. So the counter counts from a
// value that garbage does not hold. Whichever CTA comes first sets it, without waiting for any
// other, and whoever draws last wipes it.
//
// With kInOrder no ticket is out before all lower ones are with running CTAs, so a tile may wait
// for earlier ones. Otherwise each CTA starts on its own index without asking.
template <bool kInOrder = false>
class TileQueue {
 public:
  DEVICE TileQueue(const Tensor& scratch, int count)
      : counter_(static_cast<u64*>(scratch.data)), count_(count) {}

  // Each CTA calls it once, before `next`.
  DEVICE void open() const {
    if (!is_needed() || lane_index() != 0) return;
    for (u64 expected = 0;;) {
      u64 found = atomicCAS(counter_, expected, kStart);
      if (found == expected || found - kStart < draws()) return;
      expected = found;
    }
  }

  // One thread of an earlier launch may call this instead, which spares the CTAs that wait.
  static DEVICE void open_ahead(const Tensor& scratch) {
    *static_cast<u64*>(scratch.data) = kStart;
  }

  DEVICE int next() const {
    if (!is_needed()) return count_;
    u32 drawn = 0;
    if (lane_index() == 0) {
      drawn = atomicAdd(counter_, u64(1)) - kStart;
      if (drawn == draws() - 1) *counter_ = 0;
    }
    return uniform(int(drawn)) + (kInOrder ? 0 : gridDim.x);
  }

 private:
  static constexpr u64 kStart = 0x9d3c5a7e61f04b27;

  DEVICE bool is_needed() const { return kInOrder || count_ > int(gridDim.x); }
  DEVICE u32 draws() const { return count_ + (kInOrder ? gridDim.x : 0); }

  u64* counter_;
  int count_;
};

// Numbers the CTAs in the order in which they start, which need not be that of their indices.
// One warp of each calls it.
DEVICE int start_order(const Tensor& scratch) {
  TileQueue<true> queue(scratch, 0);
  queue.open();
  return queue.next();
}

}  // namespace sdpa
