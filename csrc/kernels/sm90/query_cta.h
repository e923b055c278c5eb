// A CTA of a kernel that owns tiles of queries: forward.cu, fp8_forward.cu, backward_dq.cu and
// tangent.cu.
#pragma once

#include "sm90/producer.h"
#include "sm90/query_loads.h"
#include "sm90/staged_bias.h"
#include "sm90/staged_store.h"

namespace sdpa {

// A consumer warpgroup's place in the stream of tiles and steps.
template <class C>
class QueryConsumer {
 public:
  DEVICE QueryConsumer(const Call& call, QueryShared<C>& shared, int group)
      : call_(call), shared_(shared), group_(group), ping_pong_(group) {}

 protected:
  using Tile = typename QueryWalk<C>::Tile;
  static constexpr int kScores = C::kBlockKV / 2;

  DEVICE void await_step() {
    shared_.key_pipeline.wait(block_);
    step_ = shared_.steps[stage()];
  }

  DEVICE bool has_step() const { return warp_any(step_.cover != Cover::kEmpty); }
  DEVICE const Tile& tile() const { return shared_.tile(tile_); }

  // Where tiles are planned on the device, one may have no rows for this warpgroup. Wider heads and
  // mods leave no registers to tell.
  static constexpr bool kMayIdle =
      (kHasWorkList || C::kReadsPrefixes) && kValueDim <= 128 && !kScoreMod && !kMaskMod;

  DEVICE bool is_idle() const { return kMayIdle && warp_any(tile().rows(call_) <= 64 * group_); }

  // Lets the steps of such tiles pass, which leaves the tensor cores to the other warpgroup.
  DEVICE void sit_out() {
    while (kMayIdle && has_step() && is_idle()) {
      ping_pong_.take();
      ping_pong_.pass();
      if (warp_any(step_.is_last)) {
        shared_.query_pipeline.wait(tile_);
        shared_.query_pipeline.release(tile_++);
      }
      shared_.key_pipeline.release(block_);
      shared_.value_pipeline.wait(block_);
      shared_.value_pipeline.release(block_++);
      await_step();
    }
    // Found anew, it is not taken for a value that outlives the main loop. ptxas would work out
    // what follows from it again in every step.
    if constexpr (kMayIdle) ping_pong_.group = group_ = warp_index() / 4 - 1;
  }

  // Of the current tile's queries, and of the block that is `back` before the current one.
  DEVICE int query_stage() const { return tile_ % C::kQueryStages; }
  DEVICE int stage(int back = 0) const { return (block_ - back) % C::kStages; }

  DEVICE auto own_queries() const { return shared_.queries[query_stage()].rows_from(64 * group_); }
  DEVICE auto site() const { return tile().site(call_, consumer_strip(), step_.first_key); }

  DEVICE auto biases() const {
    return bias_at<C::kStagesBias>(site(), tile().visibility, shared_.biases, stage());
  }

  DEVICE Bits<kScores> visible_scores() const {
    return tile().visibility.template visible<kScores>(call_, tile().batch, site().fragment,
                                                       step_.cover);
  }

  // With kStagesResult. A warp's rows are then whole tokens.
  template <class Stored = OutElement, int kCount>
  DEVICE void store_staged(const Tile& tile, const float (&values)[kCount],
                           const float (&factor)[2], const TensorMap& map) {
    shared_.result->template store<0, Stored>(values, factor, map, tile.first_head,
                                              tile.query(consumer_strip()),
                                              tile.batch.map_index(call_.out));
  }

  const Call& call_;
  QueryShared<C>& shared_;
  int group_;
  PingPong<C::kPingPong ? C::kBlockQ / 64 : 1> ping_pong_;
  u32 tile_ = 0, block_ = 0;
  KeyStep step_;
};

// The whole of such a kernel. Each consumer warpgroup runs `consume(shared, group)`.
template <class C, class Inputs, class Consume>
DEVICE void run_query_cta(const typename C::Params& params, Consume consume) {
  using Walk = QueryWalk<C>;
  using Tile = typename Walk::Tile;
  using Rows = QueryRows<Inputs, Tile>;
  if (!Walk::prepare(params)) return;
  auto& shared = shared_memory<QueryShared<C>>();
  if (threadIdx.x == 0) shared.init();
  Rows::template clear_unused<C::kQueryStages, C::kThreads>(params, shared);
  ptx::fence_async_shared();
  __syncthreads();
  run_roles<C::kBlockQ / 64, C::kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          QueryLoads<C, Inputs> loads(params, shared);
          if constexpr (C::kRelaysBlocks) {
            produce(shared, RelayedBlocks{shared.relay}, loads);
          } else {
            produce(shared, JudgedBlocks<Walk>{params}, loads);
          }
        } else if (warp == 1) {
          u32 batches = 0;
          shared.feed.run(
              params.tile_queue, Walk::tickets(params),
              [&](Tile& tile, int ticket) {
                Walk::describe(params, tile, ticket);
                if constexpr (C::kQueryStages == 1) Rows::prefetch(params, shared, tile);
              },
              [&](const Tile& tile) {
                if constexpr (C::kRelaysBlocks)
                  shared.relay.send(Walk::blocks(params, tile), batches);
              });
        } else if constexpr (!kLoadsBoxes<C>) {
          run_copier(params, shared.copiers, warp - 2, shared.keys, shared.values);
        }
      },
      [&](int group) {
        consume(shared, group);
        if constexpr (C::kStagesResult) finish_staged_stores();
        Walk::template finish<2 * C::kBlockQ>(params, shared.merge_word);
      });
}

}  // namespace sdpa
