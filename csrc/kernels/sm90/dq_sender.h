// Takes a warpgroup's dQ tiles (sm90/dq_tiles.h) to global memory: in turn (sm90/dq_turns.h), or
// else in any order to a sum that has been cleared. A spare warp runs it, so that no consumer waits
// for that memory.
#pragma once

#include "sm90/dq_clearing.h"
#include "sm90/dq_tiles.h"

namespace sdpa {

template <class C, int kGroup>
class DqSender {
 public:
  DEVICE DqSender(const typename C::Params& params, KeyShared<C>& shared)
      : params_(params), shared_(shared), pipeline_(shared.dq_pipelines[kGroup]) {}

  DEVICE void run() {
    if constexpr (!C::kOrdersDq) return send_in_any_order();
    if (ptx::elect_one()) send_in_turn();
  }

 private:
  // With all its lanes in the loop, the warp holds its addresses in uniform registers. It then
  // sends without the arithmetic units, for which it would queue behind the consumers.
  DEVICE void send_in_any_order() {
    for (u32 index = 0;; ++index) {
      pipeline_.wait(index);
      __syncwarp();
      // The consumers wait for the room, so it comes before any read of shared memory.
      if (ptx::elect_one()) {
        if (index > 0) send(shared_.step(index - 1));
        ptx::wait_stores_read<0>();
        free_room();
      }
      __syncwarp();
      const QueryStep& step = shared_.step(index);
      if (warp_any(step.cover == Cover::kEmpty)) return;
      look_up(step);
      if (C::kClearsAhead && warp_any(index == 0 || shared_.step(index - 1).is_last))
        await_clearing(params_, shared_.tiles[step.tile]);
    }
  }

  DEVICE void send_in_turn() {
    for (u32 index = 0;; ++index) {
      pipeline_.wait(index);
      if (index > 0) send(shared_.step(index - 1));
      if (!await_turn(index)) return;
    }
  }

  // Frees the room for a step's dQ, and returns once that may be sent. Tells whether the step
  // exists.
  DEVICE bool await_turn(u32 index) {
    bool must_report = index > 0 && !turn_.finishes();
    u32 sent = block_;
    QueryStep step = shared_.step(index);
    bool exists = step.cover != Cover::kEmpty;
    if (exists) look_up(step);
    // The round trips of this load and of what was just sent overlap.
    bool is_due = exists && has_come();
    ptx::wait_stores_read<0>();
    bool frees_at_once = exists && (is_due || !turn_.loads());
    if (frees_at_once) free_room();
    // Before any wait, so that the tiles behind this one are not held up too.
    if (must_report) ptx::wait_stores(), ptx::add_release(added(sent), 1);
    if (!exists) return false;
    if (!is_due) spin_until([&] { return has_come(); });
    if (!frees_at_once) free_room();
    return true;
  }

  // Moves on to a step.
  DEVICE void look_up(QueryStep step) {
    const auto& tile = shared_.tiles[step.tile];
    u32 head = u32(tile.batch) * params_.call.heads + step.head;
    block_ = head * (u32(params_.gradients.query_sum.rows) / (C::kBlockQ / 16)) +
             u32(step.first_query - tile.query_origin) / C::kBlockQ;
    sum_ = static_cast<float4*>(params_.gradients.query_sum.data) +
           u64(block_) * (C::kBlockQ * kHeadDim / 4);
    if constexpr (C::kOrdersDq) turn_ = step.turn;
  }

  DEVICE u32* added(u32 block) const { return turns_of(params_.gradients)[block].added + kGroup; }

  // Whether the step's turn has come.
  DEVICE bool has_come() const {
    if (turn_.awaited() == 0) return true;
    if (ptx::load_acquire(added(block_)) < turn_.awaited()) return false;
    ptx::fence_async_global();
    return true;
  }

  // Calls `copy(sum, shared address, bytes)` for each strip of the dQ tile, or once where they lie
  // together.
  DEVICE void for_each_strip(auto copy) const {
    if (part_.runs() == 0) return;
    constexpr int kTogether = kHeadDim <= 64 ? 4 : 1;
#pragma unroll
    for (int i = 0; i < 4; i += kTogether) {
      copy(&part_.strip_in(sum_, i)->x, ptx::shared_address(part_.strip_in(shared_.dq, i)),
           kTogether * strip_bytes());
    }
  }

  DEVICE u32 strip_bytes() const { return part_.runs() * kSumStep * sizeof(float); }

  // Gives the consumers the room for the step's dQ, with the sum in it if they need that.
  DEVICE void free_room() {
    ptx::Barrier& freed = pipeline_.empty[0];
    if (!C::kFinishesDq || !turn_.loads()) return freed.arrive();
    freed.arrive_expecting(4 * strip_bytes());
    for_each_strip([&](const float* sum, u32 address, u32 bytes) {
      ptx::load_bytes(address, sum, bytes, freed);
    });
  }

  DEVICE void send(const QueryStep& step) const {
    if (C::kFinishesDq && turn_.finishes()) {
      int head = step.head, row = step.first_query, batch = shared_.tiles[step.tile].batch;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (part_.runs() == 0) break;
        part_.rounded(part_.strip_in(shared_.dq, i))
            .send(params_.d_query_map, part_.first_column(), head, row + part_.first_row() + 16 * i,
                  batch);
      }
    } else if (C::kOrdersDq && turn_.awaited() == 0) {
      for_each_strip([](auto... strip) { ptx::store_bytes(strip...); });
    } else {
      for_each_strip([](auto... strip) { ptx::add_bytes(strip...); });
    }
    ptx::commit_stores();
  }

  const typename C::Params& params_;
  KeyShared<C>& shared_;
  Pipeline<1>& pipeline_;
  DqTile<C::kBlockQ> part_ = {kGroup};
  // Of the current step. Shared memory answers slowly beside the matmuls, so they are found ahead.
  Turn turn_ = {};
  u32 block_ = 0;  // of queries, numbered through the heads and the batch
  float4* sum_ = nullptr;
};

}  // namespace sdpa
