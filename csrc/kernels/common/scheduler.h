// How persistent blocks share out tiles.
#pragma once

#include "common/basics.h"
#include "common/tensor.h"
#include "ptx/memory.h"

namespace sdpa {

// Hands out the tickets 0 to count - 1 in order, through 16 bytes of scratch. One warp of each
// block takes part, and draws until it gets a ticket past the end.
//
// Scratch starts as garbage, and clearing it would cost a launch. So whichever block comes first
// clears the counter and raises a flag, which whoever draws last lowers again.
//
// With kInOrder no ticket is out before all lower ones are with running blocks, so a tile may wait
// for earlier ones. Otherwise each block starts on its own index without asking.
template <bool kInOrder = false>
class TileQueue {
 public:
  DEVICE TileQueue(const Tensor& scratch, int count)
      : state_(static_cast<State*>(scratch.data)), count_(count) {}

  // Each block calls it once, before `next`.
  DEVICE void open() const {
    if (!is_needed() || lane_index() != 0) return;
    spin_until([&] {
      u64 flag = ptx::load_acquire(&state_->flag);
      if (flag == kReady) return true;
      if (flag == kClearing || atomicCAS(&state_->flag, flag, kClearing) != flag) return false;
      state_->drawn = 0;
      ptx::store_release(&state_->flag, kReady);
      return true;
    });
  }

  DEVICE int next() const {
    if (!is_needed()) return count_;
    int drawn = 0;
    if (lane_index() == 0) {
      drawn = atomicAdd(&state_->drawn, 1u);
      if (drawn == count_ + (kInOrder ? int(gridDim.x) : 0) - 1) state_->flag = 0;
    }
    return uniform(drawn) + (kInOrder ? 0 : gridDim.x);
  }

 private:
  struct State {
    u64 flag;
    u32 drawn;
  };
  static constexpr u64 kClearing = 0x5be1c7094a3d62f8, kReady = 0x9d3c5a7e61f04b27;

  DEVICE bool is_needed() const { return kInOrder || count_ > int(gridDim.x); }

  State* state_;
  int count_;
};

// Numbers the blocks in the order in which they start, which need not be that of their indices.
// One warp of each calls it.
DEVICE int start_rank(const Tensor& scratch) {
  TileQueue<true> queue(scratch, 0);
  queue.open();
  return queue.next();
}

// A ticket's place: the stream (a batch entry's key head, whose K and V its tiles share) and the
// rank among that stream's tiles.
struct Place {
  int stream, rank;
};

// Tickets go through sections of `width` streams, rank by rank within one. With rank 0 the longest
// tile, wide sections even out the finish, and narrow ones keep their data in L2. The odd section
// comes first, because only the last one decides the finish.
DEVICE Place place_of(int ticket, int streams, int ranks, int width) {
  int odd = streams % width;
  if (ticket < odd * ranks) return {ticket % odd, ticket / odd};
  ticket -= odd * ranks;
  int inside = ticket % (width * ranks);
  return {odd + ticket / (width * ranks) * width + inside % width, inside / width};
}

}  // namespace sdpa
