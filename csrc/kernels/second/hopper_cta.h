// Runs a sweep on Hopper: a persistent CTA, whose producer warp loads by TMA.
#pragma once

#include "second/walk.h"
#include "sm90/producer.h"
#include "sm90/tiles.h"

namespace sdpa {

template <class C>
struct SweepRecords : TileRecords<SweepTile> {
  SweepStep steps[C::kStages];  // travel with the blocks
  Pipeline<C::kOwnStages> own_pipeline;
  Pipeline<C::kStages> block_pipeline;
};

template <class C>
using SweepShared = typename C::template SharedMemory<SweepRecords<C>>;

// The `loads` of sm90/producer.h.
template <class C>
class SweepLoads {
 public:
  DEVICE SweepLoads(const typename C::Params& params, SweepShared<C>& shared)
      : params_(params), shared_(shared) {}

  // The walk gives every tile a block.
  DEVICE void store_empty(const SweepTile&) const {}

  // The tile's own rows come free last, so they follow its first block.
  DEVICE void begin_tile(const SweepTile&, u32) const {}

  DEVICE void step(const SweepTile& tile, u32 nth, Block block, bool is_first, bool is_last) {
    SweepStep step = Walk::step(params_, tile, block, is_last);
    shared_.block_pipeline.fill(
        steps_++, bytes<C::kBlockBacks>(*shared_.blocks) + Walk::kStatBytes,
        [&](int stage) { shared_.steps[stage] = step; },
        [&](int stage, ptx::Barrier& full) {
          load<C::kBlockBacks>(shared_.blocks[stage], params_.streamed, params_.streamed_maps,
                               tile.batch, step.head, step.first_column, full);
          if constexpr (C::kOwnsKeys) {
            ptx::load_bytes(ptx::shared_address(shared_.stats + stage * Walk::kStatStrips),
                            Walk::stats(params_, tile, step), Walk::kStatBytes, full);
          }
        });
    if (!is_first) return;
    shared_.own_pipeline.fill(
        nth, bytes<C::kOwnBacks>(*shared_.own), [&](int stage, ptx::Barrier& full) {
          load<C::kOwnBacks>(shared_.own[stage], params_.own, params_.own_maps, tile.batch,
                             tile.head, tile.first_row, full);
        });
  }

  DEVICE void close() {
    shared_.block_pipeline.fill(
        steps_, 0, [&](int stage) { shared_.steps[stage] = {Cover::kEmpty}; },
        [](int, ptx::Barrier&) {});
  }

 private:
  using Walk = SweepWalk<C>;

  template <int kBacks>
  static DEVICE u32 bytes(auto& side) {
    u32 total = 0;
    for_each_tile<kBacks>(side, [&](auto& tile, auto) { total += sizeof(tile); });
    return total;
  }

  template <int kBacks>
  static DEVICE void load(auto& side, const auto& arrays, const auto& maps, const Batch& batch,
                          int head, int row, ptx::Barrier& full) {
    for_each_tile<kBacks>(side, [&](auto& tile, auto which) {
      tile.load(which(maps), 0, head, row, batch.map_index(which(arrays)), full);
    });
  }

  const typename C::Params& params_;
  SweepShared<C>& shared_;
  u32 steps_ = 0;
};

template <class C, class Body>
class SweepConsumer {
 public:
  DEVICE SweepConsumer(const typename C::Params& params, SweepShared<C>& shared, int group)
      : shared_(shared), body_(params, uniform(consumer_strip())), ping_pong_(group) {}

  DEVICE void run() {
    for (await_step(); warp_any(step_.cover != Cover::kEmpty); await_step()) {
      body_.begin(shared_.tile(tile_));
      shared_.own_pipeline.wait(tile_);
      while (!run_step()) await_step();
      body_.store();
      ++tile_;
    }
    ping_pong_.close();
  }

 private:
  DEVICE void await_step() {
    shared_.block_pipeline.wait(block_);
    step_ = shared_.steps[block_ % C::kStages];
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step() {
    int stage = block_ % C::kStages;
    ping_pong_.take();
    body_.start_dots(shared_.own[tile_ % C::kOwnStages], shared_.blocks[stage]);
    ping_pong_.pass();
    bool is_last = warp_any(step_.is_last);
    body_.find_masks(step_);
    body_.finish_dots();
    if (is_last) shared_.own_pipeline.release(tile_);
    body_.weigh(step_, shared_.stats + stage * SweepWalk<C>::kStatStrips);
    body_.add(shared_.blocks[stage]);
    shared_.block_pipeline.release(block_++);
    return is_last;
  }

  SweepShared<C>& shared_;
  Body body_;
  PingPong<C::kRows / 64> ping_pong_;
  u32 tile_ = 0, block_ = 0;
  SweepStep step_;
};

template <class C, class Body>
DEVICE void run_hopper_cta(const typename C::Params& params) {
  auto& shared = shared_memory<SweepShared<C>>();
  if (threadIdx.x == 0) {
    shared.feed.pipeline.init(1);
    shared.own_pipeline.init(C::kRows / 16);
    shared.block_pipeline.init(C::kRows / 16);
  }
  ptx::fence_async_shared();
  __syncthreads();
  run_roles<C::kRows / 64, C::kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          produce(shared, JudgedBlocks<SweepWalk<C>>{params}, SweepLoads<C>(params, shared));
        } else if (warp == 1) {
          shared.feed.run(
              params.tile_queue, params.order.tickets,
              [&](SweepTile& tile, int ticket) { SweepWalk<C>::describe(params, tile, ticket); },
              [](const SweepTile&) {});
        }
      },
      [&](int group) { SweepConsumer<C, Body>(params, shared, group).run(); });
}

}  // namespace sdpa
