// Passes the blocks that one warp has judged on to the producer.
#pragma once

#include "common/visibility.h"
#include "sm90/pipeline.h"

namespace sdpa {

// Judging blocks by a mask_mod can take as long as several of them take to compute. So the warp
// that describes tiles does it, a tile ahead of the loads.
struct BlockRelay {
  static constexpr int kBatches = 4;

  BlockBatch batches[kBatches];
  Pipeline<kBatches> pipeline;

  // Sends all of a tile's blocks, and then a batch of none. `sent` counts batches.
  template <class Walk>
  DEVICE void send(Walk walk, u32& sent) {
    for (bool goes_on = true; goes_on; ++sent) {
      BlockBatch batch = walk.next_batch();
      goes_on = batch.left;
      pipeline.wait_until_free(sent);
      __syncwarp();
      if (ptx::elect_one()) batches[pipeline.stage(sent)] = batch;
      pipeline.hand_in(sent);
    }
  }

  // The producer's BlockWalk of a tile. `next` must be called until a block does not exist.
  struct Walk {
    BlockRelay& relay;
    u32& received;
    BlockBatch batch = {};

    DEVICE Block next() {
      if (!batch.left) {
        relay.pipeline.wait(received);
        batch = relay.batches[relay.pipeline.stage(received)];
        relay.pipeline.release(received++);
      }
      return warp_any(batch.left) ? batch.pop() : Block{0, Cover::kEmpty};
    }
  };
};

// The producer's end of a relay, as the `blocks` of sm90/producer.h.
struct RelayedBlocks {
  static constexpr bool kComeAhead = true;
  BlockRelay& relay;
  u32 received = 0;

  DEVICE BlockRelay::Walk of(const auto&) { return {relay, received}; }
};

}  // namespace sdpa
