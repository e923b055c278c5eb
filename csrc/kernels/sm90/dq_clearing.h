// With kClearsAhead, tiles clear dQ's sum a little before it is needed. That spares a pass over
// memory, and the first additions find the zeros in L2.
//
// Heads are numbered through the batch. prepare.cu clears the first `lead` of them, and a key
// head's first `parts` tiles each clear a part of the heads `lead` after their own. Those have
// later tickets, and tickets go out in order, so nobody waits for a CTA that has not started.
#pragma once

#include "ptx/tma.h"
#include "sm90/key_walk.h"

namespace sdpa {

DEVICE u32 flat_head(const auto& params, const auto& tile) {
  return u32(tile.batch) * params.call.heads + tile.first_head;
}

// How many parts are clear, of the key head whose query heads start at this one.
DEVICE u32* cleared_parts(const auto& params, u32 head) {
  return static_cast<u32*>(params.cleared_parts.data) + head;
}

// One warp calls it for each tile, an empty one too.
template <int kBlockKV>
DEVICE void clear_ahead(const auto& params, const KeyTile<kBlockKV>& tile) {
  // A multiprocessor sends 32 bytes a clock to L2, and a burst of zeros would hold up its additions
  // and its requests for loads. So the warp pauses after every 2 KB.
  constexpr int kBurst = 4 * 32, kPauseNanoseconds = 200;
  const Tensor& sum = params.gradients.query_sum;
  const auto& clearing = params.clearing;
  u32 head = flat_head(params, tile) + clearing.lead;
  int part = tile.position / kBlockKV;
  if (part >= clearing.parts || head >= u32(params.call.batch_size) * params.call.heads) return;

  // Strips come in fours, which are whole bursts.
  int first = part * clearing.part_strips;
  int strips = min(clearing.part_strips, int(params.heads.value) * sum.rows - first);
  uint4* target = reinterpret_cast<uint4*>(flat_sum_of(sum, head * sum.rows + first));
#pragma unroll 1
  for (int bursts = strips / 4 * (kHeadDim / 8); bursts > 0; --bursts, target += kBurst) {
#pragma unroll
    for (int i = 0; i < kBurst; i += 32) target[i] = make_uint4(0, 0, 0, 0);
    if (tile.blocks > 0) __nanosleep(kPauseNanoseconds);
  }
  __syncwarp();
  if (lane_index() == 0) ptx::add_release(cleared_parts(params, head), 1);
}

// A sender calls it before its first addition for a tile.
DEVICE void await_clearing(const auto& params, const auto& tile) {
  u32 head = flat_head(params, tile);
  if (head < u32(params.clearing.lead)) return;
  const u32* count = cleared_parts(params, head);
  spin_until([&] { return ptx::load_acquire(count) == u32(params.clearing.parts); });
  ptx::fence_async_global();
}

}  // namespace sdpa
