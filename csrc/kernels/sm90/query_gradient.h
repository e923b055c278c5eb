// A consumer's part of a step's query gradient. It sums over the keys of both warpgroups, so their
// score gradients meet in shared memory. It is then added to the float32 sum in global memory.
#pragma once

#include "sm90/backward_shared.h"

namespace sdpa {

class QueryGradient {
 public:
  // Where a step's result goes.
  struct Target {
    float* sum;
    u32* adders;
    int earlier;
  };

  DEVICE QueryGradient(const Params& params, Shared& shared, int group)
      : strip_stride_(params.gradients.query_sum.columns), shared_(shared), group_(group) {}

  // Writes this warp's 16 keys of the transposed score gradients.
  DEVICE void write(u32 step, const u32 (&d_scores)[kBlockQ / 4]) {
    shared_.score_ring.wait_until_free(step);
    ScoreTile& tile = shared_.d_scores.get()[step % kScoreStages];
#pragma unroll
    for (int i = 0; i < kBlockQ / 4; i += 4) {
      tile.write_square<true>(d_scores + i, 4 * i, 16 * warp());
    }
  }

  // The fence is slow, so this is best done with a matmul running.
  DEVICE void hand_in(u32 step) {
    ptx::fence_async_shared();
    shared_.score_ring.hand_in(step);
  }

  DEVICE void await(u32 step) { shared_.score_ring.wait(step); }

  // Starts the matmul once the step was awaited.
  DEVICE void start(u32 step, const KeyTile& keys) {
    start_matmul<kBlockKV>(piece_, shared_.d_scores.get()[step % kScoreStages].rows_from(first_row()),
                           keys.columns_from(first_column()));
  }

  template <int kPending>
  DEVICE void finish(u32 step) {
    finish_matmuls<kPending>(piece_);
    shared_.score_ring.release(step);
  }

  DEVICE void add_to(const Target& target) {
    // Pieces overlap where the head dim is not twice their width. The first one counts.
    constexpr int kOverlap = kBlockQ == 64 ? kPieceColumns - kSecondColumn : 0;
    int begin = group_ ? kOverlap / 8 : 0;
    int end = min(kPieceColumns, group_ ? kHeadDim - kSecondColumn : kHeadDim) / 8;
    float* strip = target.sum + (first_row() / 16 + warp() % 4) * strip_stride_ +
                   first_column() / 8 * kSumStep;
    close();
    if constexpr (kDeterministic) {
      while (ptx::load_acquire(target.adders) < 4 * kConsumers * target.earlier) {
      }
      unreported_ = target.adders;
    }
    if constexpr (kStagedSum) {
      auto& staged = shared_.pieces.get()[warp()];
#pragma unroll
      for (int j = 0; j < kPieceColumns / 8; ++j) {
        const float* four = piece_ + 4 * j;
        staged[j][lane_index()] = make_float4(four[0], four[1], four[2], four[3]);
      }
      ptx::fence_async_shared();
      __syncwarp();
      if (ptx::elect_one() && begin < end) {
        if constexpr (kDeterministic) ptx::fence_async_global();
        ptx::add_bytes(strip + begin * kSumStep, ptx::shared_address(staged[begin]),
                       (end - begin) * sizeof(staged[0]));
        ptx::commit_stores();
      }
    } else {
#pragma unroll
      for (int j = 0; j < kPieceColumns / 8; ++j) {
        if (j >= begin && j < end) {
          ptx::add_floats(strip + j * kSumStep + 4 * lane_index(), piece_ + 4 * j);
        }
      }
    }
  }

  // Ends the last addition. It is left open for a step, by when it has long arrived.
  DEVICE void close() {
    if constexpr (kDeterministic) {
      __syncwarp();
      if (ptx::elect_one() && unreported_) {
        if constexpr (kStagedSum) {
          ptx::wait_stores<0>();
          ptx::fence_async_global();
        }
        ptx::add_release(unreported_, 1);
      }
      __syncwarp();
    } else if constexpr (kStagedSum) {
      if (ptx::elect_one()) ptx::wait_stores_read<0>();
      __syncwarp();
    }
  }

 private:
  static constexpr int kSecondColumn = 64 * KeyTile::kSlabs - kPieceColumns;

  DEVICE int warp() const { return (threadIdx.x - kWarpgroup) / 32; }
  DEVICE int first_row() const { return kBlockQ == 64 ? 0 : 64 * group_; }
  DEVICE int first_column() const { return group_ * kSecondColumn; }

  int strip_stride_;
  Shared& shared_;
  int group_;
  u32* unreported_ = nullptr;
  float piece_[kPieceColumns / 2];
};

}  // namespace sdpa
