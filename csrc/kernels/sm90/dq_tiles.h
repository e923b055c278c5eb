// Fused dQ. A step's sums over the keys of both warpgroups, so their parts of dS meet
// in shared memory. Each then finds one dQ tile, which is added to the float32 sum in global
// memory.
#pragma once

#include "sm90/dq_clearing.h"
#include "sm90/key_tile.h"

namespace sdpa {

static_assert(!kFusedDq || (kBlockQ % 64 == 0 && kBlockQ * KeyTile::kSlabs <= 128));

// A warpgroup's dQ tile is 64 by 64. Where a step has only one such tile, the first one counts.
struct DqTile {
  int group;

  DEVICE int first_row() const { return kBlockQ == 64 ? 0 : 64 * group; }
  DEVICE int first_column() const { return KeyTile::kSlabs == 1 ? 0 : 64 * group; }

  // How many of its runs of eight columns count.
  DEVICE int runs() const {
    return kBlockQ == 64 && group == 1 ? max(kHeadDim - 64, 0) / 8 : min(kHeadDim, 64) / 8;
  }
};

// A consumer's side. Steps are numbered as the producer makes them.
class FusedDq {
 public:
  DEVICE FusedDq(Shared& shared, int group) : shared_(shared), part_{group} {}

  // Writes this warp's 16 keys of the transposed dS. The stage is free once this step's `start`
  // has returned: each warp handed in the step before only after its matmul had read the stage.
  DEVICE void write_ds(u32 step, const u32 (&ds)[kBlockQ / 4]) {
    DsTile& tile = shared_.ds.get()[step % kDsStages];
#pragma unroll
    for (int i = 0; i < kBlockQ / 4; i += 4) {
      tile.write_square<true>(ds + i, 4 * i, consumer_strip());
    }
  }

  DEVICE void start(u32 step, const KeyTile& keys) {
    shared_.ds_pipeline.wait(step);
    const DsTile& ds = shared_.ds.get()[step % kDsStages];
    start_matmul<kBlockKV>(values_, ds.rows_from(part_.first_row()),
                           keys.columns_from(part_.first_column()));
  }

  // Waits until at most kPending matmuls run, and writes the dQ tile for add_dq_tiles.
  template <int kPending>
  DEVICE void finish(u32 step) {
    finish_matmuls<kPending>(values_);
    shared_.dq_pipelines[part_.group].wait_until_free(step);
    if constexpr (kStagesInDq) await_staged_reads();
    auto& strip = shared_.dq.get()[part_.first_row() / 16 + consumer_strip() / 16 % 4];
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const float* four = values_ + 4 * run;
      if (run >= part_.runs()) continue;
      strip[part_.first_column() / 8 + run][lane_index()] =
          make_float4(four[0], four[1], four[2], four[3]);
    }
  }

  // With kStagesInDq, the warp's 4 KB of the dQ tile, which are free until `finish(step)`.
  DEVICE u8* lend(u32 step) {
    shared_.dq_pipelines[part_.group].wait_until_free(step);
    auto& strip = shared_.dq.get()[part_.first_row() / 16 + uniform(consumer_strip() / 16 % 4)];
    return reinterpret_cast<u8*>(strip[part_.first_column() / 8]);
  }

  // Call it after a fence_async_shared.
  DEVICE void hand_in(u32 step) { shared_.dq_pipelines[part_.group].hand_in(step); }

  // Wakes the adding warp to find the last, empty step.
  DEVICE void close(u32 step) {
    shared_.dq_pipelines[part_.group].wait_until_free(step);
    shared_.dq_pipelines[part_.group].hand_in(step);
  }

 private:
  Shared& shared_;
  DqTile part_;
  float values_[32];
};

// A warp for each warpgroup runs this, so that no consumer waits for global memory.
DEVICE void add_dq_tiles(const Params& params, Shared& shared, DqTile part) {
  Pipeline<1>& pipeline = shared.dq_pipelines[part.group];
  int first_strip = part.first_row() / 16, first_run = part.first_column() / 8;
  int bytes = part.runs() * kSumStep * sizeof(float);
  for (u32 index = 0;; ++index) {
    // A dQ tile comes a step late, so its record is there as soon as the one before came.
    if (index == 0) pipeline.wait(index);
    const Step& step = shared.steps[index % kRecords];
    if (warp_any(step.cover == Cover::kEmpty)) return;
    const Tile& tile = shared.tiles[step.tile];
    if (kClearsAhead && warp_any(index == 0 || shared.steps[(index - 1) % kRecords].is_last)) {
      await_clearing(params, tile);
    }
    int strip = u32(step.first_query - tile.query_origin) / 16 + first_strip;
    float* target =
        Batch(params.call, tile.batch).at<float>(params.gradients.query_sum, step.head, strip);
    pipeline.wait(index);
    __syncwarp();
    if (ptx::elect_one()) {
      for (int i = 0; i < 4 && bytes; ++i) {
        ptx::add_bytes(target + first_run * kSumStep + i * 16 * kHeadDim,
                       ptx::shared_address(shared.dq.get()[first_strip + i][first_run]), bytes);
      }
      ptx::commit_stores();
      ptx::wait_stores_read<0>();
      pipeline.empty[0].arrive();
    }
    __syncwarp();
  }
}

}  // namespace sdpa
