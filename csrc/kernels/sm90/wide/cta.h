// A CTA of a kernel for wide heads. It holds its tile's rows throughout, and streams the blocks.
#pragma once

#include "sm90/producer.h"
#include "sm90/wide/products.h"

namespace sdpa {

// `StepData` is what comes with each step, and has the `step` itself.
template <class C, class Tile, class StepData>
struct WideRecords : TileRecords<Tile> {
  Products<C> products;
  StepData steps[2];
  Pipeline<1> held_pipeline;
  Pipeline<2> step_pipeline;

  // Where warps gather the parts, each of their threads arrives for a part, and they read the
  // steps.
  DEVICE void init(int gatherers = 0) {
    products.init(gatherers ? 32 * gatherers : 1);
    this->feed.pipeline.init(1);
    held_pipeline.init(4);
    step_pipeline.init(4 + gatherers);
  }

  // The producer calls it after so many steps.
  DEVICE void close(u32 count) {
    step_pipeline.fill(
        count, 0, [&](int stage) { steps[stage].step.cover = Cover::kEmpty; },
        [](int, ptx::Barrier&) {});
  }
};

// The leader's place in the stream of tiles and steps.
template <class Shared>
class Steps {
 public:
  DEVICE explicit Steps(Shared& shared) : shared_(shared) { await(); }

  DEVICE const auto& tile() const { return shared_.tile(tiles_ - 1); }
  DEVICE const auto& data() const { return shared_.steps[steps_ % 2]; }

  // Starts the next tile, if there is one.
  DEVICE bool next_tile() {
    if (warp_any(data().step.cover == Cover::kEmpty)) return false;
    shared_.held_pipeline.wait(tiles_++);
    is_first = true;
    return true;
  }

  // Waits for the next step, and tells whether it is of the same tile. With this wait at the top of
  // a loop instead, ptxas would take the whole loop for divergent.
  DEVICE bool next_step() {
    bool goes_on = !is_last;
    await();
    is_first = false;
    return goes_on;
  }

  // So it would if the lanes that store a tile's rows did not meet again here.
  DEVICE void end_tile() const { __syncwarp(); }

  // Call both in each step, after its last use of the tile's rows and of its data.
  DEVICE void release_held() {
    if (is_last) shared_.held_pipeline.release(tiles_ - 1);
  }
  DEVICE void release_data() { shared_.step_pipeline.release(steps_++); }

  bool is_first, is_last, is_partial;

 private:
  DEVICE void await() {
    shared_.step_pipeline.wait(steps_);
    is_last = warp_any(data().step.is_last);
    is_partial = warp_any(data().step.cover != Cover::kFull);
  }

  Shared& shared_;
  u32 tiles_ = 0, steps_ = 0;
};

// A launch that keeps its weights takes only some of the tiles (weights/kept.h).
DEVICE int first_ticket(const auto& params) {
  if constexpr (requires { params.kept; }) return params.kept.first_tile;
  return 0;
}

// `Loads` is the `loads` of sm90/producer.h, and has the CTA's `Walk` and `Shared`, and the work of
// its other assisting warps. `lead(shared, leader)` is the leader's loop, and
// `store(tile, sum, factors)` the follower's end of a tile.
template <class C, class Loads, class Lead, class Store>
DEVICE void run_wide_cta(const typename C::Params& params, Lead lead, Store store) {
  using Walk = typename Loads::Walk;
  auto& shared = shared_memory<typename Loads::Shared>();
  if (threadIdx.x == 0) shared.init();
  Loads::clear_unused(params, shared);
  ptx::fence_async_shared();
  __syncthreads();
  run_roles<2, C::kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          produce(shared, JudgedBlocks<Walk>{params}, Loads(params, shared));
        } else if (warp == 1) {
          shared.feed.run(
              params.tile_queue, Walk::tickets(params),
              [&](auto& tile, int ticket) {
                Loads::describe(params, shared, tile, first_ticket(params) + ticket);
              },
              [](const auto&) {});
        } else {
          Loads::copy(params, shared, warp - 2);
        }
      },
      [&](int group) {
        if (group == 0) {
          Leader<C> leader(shared.products, shared.parts);
          lead(shared, leader);
          leader.close();
        } else {
          follow(shared.products, shared.parts, [&](u32 nth, auto& sum, const float (&factors)[2]) {
            store(shared.tile(nth), sum, factors);
          });
        }
        if constexpr (kHasWorkList)
          Walk::template finish<2 * kWarpgroup>(params, shared.merge_word);
      });
}

}  // namespace sdpa
