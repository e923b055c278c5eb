// A step's query gradient. It sums over the keys of both warpgroups, so their score gradients meet
// in shared memory. Each then finds one piece, which is added to the float32 sum in global memory.
#pragma once

#include "sm90/key_tile.h"

namespace sdpa {

static_assert(!kWithQueries || (kBlockQ % 64 == 0 && kBlockQ * KeyTile::kSlabs <= 128));

// A warpgroup's piece is 64 by 64. Where a step has only one such piece, the first one counts.
struct Piece {
  int group;

  DEVICE int first_row() const { return kBlockQ == 64 ? 0 : 64 * group; }
  DEVICE int first_column() const { return KeyTile::kSlabs == 1 ? 0 : 64 * group; }

  // How many of the piece's runs of eight columns count.
  DEVICE int runs() const {
    return kBlockQ == 64 && group == 1 ? max(kHeadDim - 64, 0) / 8 : min(kHeadDim, 64) / 8;
  }
};

// A consumer's side. Steps are numbered as the producer makes them.
class QueryGradient {
 public:
  DEVICE QueryGradient(Shared& shared, int group) : shared_(shared), piece_{group} {}

  // Writes this warp's 16 keys of the transposed score gradients.
  DEVICE void write_scores(u32 step, const u32 (&d_scores)[kBlockQ / 4]) {
    shared_.score_ring.wait_until_free(step);
    ScoreTile& tile = shared_.d_scores.get()[step % kScoreStages];
#pragma unroll
    for (int i = 0; i < kBlockQ / 4; i += 4) {
      tile.write_square<true>(d_scores + i, 4 * i, consumer_strip());
    }
  }

  DEVICE void start(u32 step, const KeyTile& keys) {
    shared_.score_ring.wait(step);
    const ScoreTile& d_scores = shared_.d_scores.get()[step % kScoreStages];
    start_matmul<kBlockKV>(values_, d_scores.rows_from(piece_.first_row()),
                           keys.columns_from(piece_.first_column()));
  }

  template <int kPending>
  DEVICE void finish(u32 step) {
    finish_matmuls<kPending>(values_);
    shared_.score_ring.release(step);
  }

  // Leaves the piece for add_pieces. Its fence also serves the stores before it.
  DEVICE void hand_in(u32 step) {
    Ring<1>& ring = shared_.piece_rings[piece_.group];
    ring.wait_until_free(step);
    auto& strip = shared_.pieces.get()[piece_.first_row() / 16 + consumer_strip() / 16 % 4];
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const float* four = values_ + 4 * run;
      if (run >= piece_.runs()) continue;
      strip[piece_.first_column() / 8 + run][lane_index()] =
          make_float4(four[0], four[1], four[2], four[3]);
    }
    ptx::fence_async_shared();
    ring.hand_in(step);
  }

  // Wakes the adding warp to find the last, empty step.
  DEVICE void close(u32 step) {
    shared_.piece_rings[piece_.group].wait_until_free(step);
    shared_.piece_rings[piece_.group].hand_in(step);
  }

 private:
  Shared& shared_;
  Piece piece_;
  float values_[32];
};

// A warp for each warpgroup runs this, so that no consumer waits for global memory.
DEVICE void add_pieces(const Params& params, Shared& shared, Piece piece) {
  Ring<1>& ring = shared.piece_rings[piece.group];
  int first_strip = piece.first_row() / 16, first_run = piece.first_column() / 8;
  int bytes = piece.runs() * kSumStep * sizeof(float);
  for (u32 index = 0;; ++index) {
    // A piece comes a step late, so its record is there as soon as the piece before came.
    if (index == 0) ring.wait(index);
    const Step& step = shared.steps[index % kRecords];
    if (agreed(step.cover == Cover::kEmpty)) return;
    const Tile& tile = shared.tiles[step.tile];
    int strip = u32(step.first_query - tile.query_origin) / 16 + first_strip;
    float* target =
        Batch(params.call, tile.batch).at<float>(params.gradients.query_sum, step.head, strip);
    ring.wait(index);
    __syncwarp();
    if (ptx::elect_one()) {
      for (int i = 0; i < 4 && bytes; ++i) {
        ptx::add_bytes(target + first_run * kSumStep + i * 16 * kHeadDim,
                       ptx::shared_address(shared.pieces.get()[first_strip + i][first_run]), bytes);
      }
      ptx::commit_stores();
      ptx::wait_stores_read<0>();
      ring.empty[0].arrive();
    }
    __syncwarp();
  }
}

}  // namespace sdpa
