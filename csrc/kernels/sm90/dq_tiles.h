// Fused dQ. A step's sums over the keys of both warpgroups, so their parts of dS meet
// in shared memory. Each then finds one dQ tile, which sm90/dq_sender.h takes to global memory.
#pragma once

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

  // The same room, once the strip has been rounded.
  static DEVICE auto& rounded(float4* strip) {
    return *reinterpret_cast<StagedStrip<MatmulElement, 64>*>(strip);
  }
};

// A consumer's side. Steps are numbered as the producer makes them.
//
// A step's dQ waits for the next step, even across tiles. The warpgroups then need not meet, and
// one's matmuls cover the other's arithmetic.
//
// In the pipeline to sm90/dq_sender.h, a step's dQ is item `step + 1`. Each item also tells that
// the next step's record has come, and item 0 tells only that.
template <class C>
class FusedDq {
 public:
  static_assert(!C::kFusedDq || C::kKeyStages > 1);
  static_assert(!C::kFusedDq ||
                (C::kBlockQ % 64 == 0 && C::kBlockQ * ceil_div(kHeadDim, 64) <= 128));

  DEVICE FusedDq(KeyShared<C>& shared, int group) : shared_(shared), part_{group} {}

  // Writes this warp's 16 keys of the transposed dS. The stage is free once this step's `start`
  // has returned: each warp handed in the step before only after its matmul had read the stage.
  DEVICE void write_ds(u32 step, const u32* ds) {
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

  // Waits until at most kPending matmuls run, and writes the dQ tile for the sender.
  template <int kPending>
  DEVICE void finish(const Call& call, u32 step) {
    Turn turn = shared_.step(step).turn;
    bool finishes = C::kFinishesDq && warp_any(turn.finishes());
    finish_matmuls<kPending>(values_);
    pipeline().wait_until_free(step + 1);
    if constexpr (C::kStagesInDq) await_staged_reads();
    float4* strip = part_.strip_in(shared_.dq, consumer_strip() / 16 % 4);
    if (finishes) {
      float gain = shared_.tiles[shared_.step(step).tile].gain;
      return write_gradient(strip, turn, without_gain(call.fixed_scale, gain));
    }
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const float* four = values_ + 4 * run;
      if (run >= part_.runs()) continue;
      strip[32 * run + lane_index()] = make_float4(four[0], four[1], four[2], four[3]);
    }
  }

  // With kStagesInDq, the warp's 4 KB of the dQ tile are free until `finish(step)`, unless the sum
  // is loaded there.
  DEVICE bool can_lend(u32 step) const {
    return !C::kFinishesDq || !warp_any(shared_.step(step).turn.loads());
  }

  DEVICE u8* lend(u32 step) {
    pipeline().wait_until_free(step + 1);
    return reinterpret_cast<u8*>(part_.strip_in(shared_.dq, uniform(consumer_strip() / 16 % 4)));
  }

  // Call it once the first step's record has come.
  DEVICE void open() { pipeline().hand_in(0); }

  // Call it after a fence_async_shared.
  DEVICE void hand_in(u32 step) { pipeline().hand_in(step + 1); }

 private:
  DEVICE Pipeline<1>& pipeline() const { return shared_.dq_pipelines[part_.group]; }

  // Replaces the other tiles' sum, if there is one, by the finished gradient.
  DEVICE void write_gradient(float4* strip, Turn turn, float scale) {
    // In halves, to save registers. All of the rounded strip lies on the first.
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      if (first >= part_.runs()) break;
      float total[16];
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        float4 sum = turn.loads() ? strip[32 * (first + run) + lane_index()] : float4{};
        const float* own = values_ + 4 * (first + run);
        float* four = total + 4 * run;
        four[0] = own[0] + sum.x, four[1] = own[1] + sum.y;
        four[2] = own[2] + sum.z, four[3] = own[3] + sum.w;
      }
      __syncwarp();
      // If NVRTC knew the column, it would find these addresses ahead and hold them in registers.
      part_.rounded(strip).write(total, {scale, scale}, ptx::opaque(8 * first) & 32);
    }
  }

  KeyShared<C>& shared_;
  DqTile<C::kBlockQ> part_;
  float values_[32];
};

}  // namespace sdpa
