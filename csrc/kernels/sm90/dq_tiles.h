// Fused dQ. A step's sums over the keys of both warpgroups, so their parts of dS meet
// in shared memory. Each then finds one dQ tile, which is added to the float32 sum in global
// memory.
#pragma once

#include "sm90/dq_clearing.h"
#include "sm90/key_records.h"
#include "sm90/staged_store.h"

namespace sdpa {

// A warpgroup's dQ tile is 64 by 64. Where a step has only one such tile, the first one counts.
template <int kQueries>
struct DqTile {
  int group;

  DEVICE int first_row() const { return kQueries == 64 ? 0 : 64 * group; }
  DEVICE int first_column() const { return kHeadDim <= 64 ? 0 : 64 * group; }

  // How many of its runs of eight columns count.
  DEVICE int runs() const {
    return kQueries == 64 && group == 1 ? max(kHeadDim - 64, 0) / 8 : min(kHeadDim, 64) / 8;
  }

  // Where its nth strip starts in a step's dQ, which is laid out like the sum.
  DEVICE float4* strip_in(float4* dq, int nth) const {
    return dq + ((first_row() / 16 + nth) * (kHeadDim / 8) + first_column() / 8) * 32;
  }
};

// A consumer's side. Steps are numbered as the producer makes them.
//
// A step's dQ waits for the next step, even across tiles. The warpgroups then need not meet, and
// one's matmuls cover the other's arithmetic.
template <class C>
class FusedDq {
 public:
  static_assert(!C::kFusedDq || (C::kWithDk && C::kWithDv && C::kKeyStages > 1));
  static_assert(!C::kFusedDq ||
                (C::kBlockQ % 64 == 0 && C::kBlockQ * ceil_div(kHeadDim, 64) <= 128));

  DEVICE FusedDq(KeyShared<C>& shared, int group) : shared_(shared), part_{group} {}

  // Writes this warp's 16 keys of the transposed dS. The stage is free once this step's `start`
  // has returned: each warp handed in the step before only after its matmul had read the stage.
  DEVICE void write_ds(u32 step, const u32 (&ds)[C::kBlockQ / 4]) {
    auto& tile = shared_.ds[step % kDsStages];
#pragma unroll
    for (int i = 0; i < C::kBlockQ / 4; i += 4) {
      tile.template write_square<true>(ds + i, 4 * i, consumer_strip());
    }
  }

  DEVICE void start(u32 step, const auto& keys) {
    shared_.ds_pipeline.wait(step);
    const auto& ds = shared_.ds[step % kDsStages];
    start_matmul<C::kBlockKV>(values_, ds.rows_from(part_.first_row()),
                              keys.columns_from(part_.first_column()));
  }

  // Waits until at most kPending matmuls run, and writes the dQ tile for add_dq_tiles.
  template <int kPending>
  DEVICE void finish(u32 step) {
    finish_matmuls<kPending>(values_);
    shared_.dq_pipelines[part_.group].wait_until_free(step);
    if constexpr (C::kStagesInDq) await_staged_reads();
    float4* strip = part_.strip_in(shared_.dq, consumer_strip() / 16 % 4);
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const float* four = values_ + 4 * run;
      if (run >= part_.runs()) continue;
      strip[32 * run + lane_index()] = make_float4(four[0], four[1], four[2], four[3]);
    }
  }

  // With kStagesInDq, the warp's 4 KB of the dQ tile, which are free until `finish(step)`.
  DEVICE u8* lend(u32 step) {
    shared_.dq_pipelines[part_.group].wait_until_free(step);
    return reinterpret_cast<u8*>(part_.strip_in(shared_.dq, uniform(consumer_strip() / 16 % 4)));
  }

  // Call it after a fence_async_shared.
  DEVICE void hand_in(u32 step) { shared_.dq_pipelines[part_.group].hand_in(step); }

  // Wakes the adding warp to find the last, empty step.
  DEVICE void close(u32 step) {
    shared_.dq_pipelines[part_.group].wait_until_free(step);
    shared_.dq_pipelines[part_.group].hand_in(step);
  }

 private:
  KeyShared<C>& shared_;
  DqTile<C::kBlockQ> part_;
  float values_[32];
};

// A warp for each warpgroup runs this, so that no consumer waits for global memory.
template <class C>
DEVICE void add_dq_tiles(const auto& params, KeyShared<C>& shared, DqTile<C::kBlockQ> part) {
  Pipeline<1>& pipeline = shared.dq_pipelines[part.group];
  int first_strip = part.first_row() / 16, first_run = part.first_column() / 8;
  int bytes = part.runs() * kSumStep * sizeof(float);
  for (u32 index = 0;; ++index) {
    // A dQ tile comes a step late, so its record is there as soon as the one before came.
    if (index == 0) pipeline.wait(index);
    const QueryStep& step = shared.step(index);
    if (warp_any(step.cover == Cover::kEmpty)) return;
    const auto& tile = shared.tiles[step.tile];
    if (C::kClearsAhead && warp_any(index == 0 || shared.step(index - 1).is_last)) {
      await_clearing(params, tile);
    }
    int strip = u32(step.first_query - tile.query_origin) / 16 + first_strip;
    float* target = Batch(params.call, tile.batch)
                        .template at<float>(params.gradients.query_sum, step.head, strip);
    pipeline.wait(index);
    __syncwarp();
    if (ptx::elect_one()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!bytes) break;
        ptx::add_bytes(target + first_run * kSumStep + i * 16 * kHeadDim,
                       ptx::shared_address(part.strip_in(shared.dq, i)), bytes);
      }
      ptx::commit_stores();
      ptx::wait_stores_read<0>();
      pipeline.empty[0].arrive();
    }
    __syncwarp();
  }
}

}  // namespace sdpa
