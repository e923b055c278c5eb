// Runs a sweep by mma.sync: a CTA has one tile, and all its threads load by cp.async.
#pragma once

#include "second/walk.h"
#include "sm80/tiles.h"

namespace sdpa {

struct WarpSweepRecords {
  SweepTile tile;
};

template <class C, class Body>
DEVICE void run_warp_cta(const typename C::Params& params) {
  using Walk = SweepWalk<C>;
  static_assert(C::kStages == 2 && C::kOwnStages == 1);
  auto& shared = shared_memory<typename C::template SharedMemory<WarpSweepRecords>>();
  if (threadIdx.x == 0) Walk::describe(params, shared.tile, blockIdx.x);
  __syncthreads();
  const SweepTile& tile = shared.tile;
  auto live = [&](bool of_keys) {
    return of_keys ? tile.visibility.keys : tile.visibility.queries;
  };
  auto loader = [&](const auto& arrays, int head, int first, int live) {
    return [&arrays, &tile, head, first, live](auto& target, auto which) {
      const Tensor& array = which(arrays);
      target.template load<C::kThreads>(
          threadIdx.x,
          strided_rows(tile.batch.at<const QElement>(array, head), array.row_stride, first, live));
    };
  };
  auto stats_of = [&](int stage) { return shared.stats + stage * Walk::kStatStrips; };
  auto load_block = [&](int stage, const SweepStep& step) {
    for_each_tile<C::kBlockBacks>(
        shared.blocks[stage],
        loader(params.streamed, step.head, step.first_column, live(!C::kOwnsKeys)));
    if constexpr (C::kOwnsKeys) {
      const u8* stats = reinterpret_cast<const u8*>(Walk::stats(params, tile, step));
#pragma unroll
      for (u32 first = 0; first < Walk::kStatBytes; first += 16 * C::kThreads) {
        if (u32 own = first + 16 * threadIdx.x; own < Walk::kStatBytes)
          ptx::copy_async(ptx::shared_address(stats_of(stage)) + own, stats + own, true);
      }
    }
    ptx::commit_copies();
  };
  auto round = [](auto& target, auto) { target.template round<C::kThreads>(threadIdx.x); };

  for_each_tile<C::kOwnBacks>(*shared.own,
                              loader(params.own, tile.head, tile.first_row, live(C::kOwnsKeys)));
  ptx::commit_copies();
  auto walk = Walk::blocks(params, tile);
  SweepStep step = Walk::step(params, tile, walk.next(), false);
  load_block(0, step);
  Body body(params, 16 * warp_index());
  body.begin(tile);
  ptx::wait_copies<1>();
  for_each_tile<C::kOwnBacks>(*shared.own, round);
  for (int stage = 0; step.cover != Cover::kEmpty; stage ^= 1) {
    SweepStep next = Walk::step(params, tile, walk.next(), false);
    auto& block = shared.blocks[stage];
    ptx::wait_copies<0>();
    for_each_tile<C::kBlockBacks>(block, round);
    __syncthreads();
    if (next.cover != Cover::kEmpty) load_block(stage ^ 1, next);
    body.start_dots(*shared.own, block);
    body.find_masks(step);
    body.weigh(step, stats_of(stage));
    body.add(block);
    step = next;
  }
  body.store();
}

}  // namespace sdpa
