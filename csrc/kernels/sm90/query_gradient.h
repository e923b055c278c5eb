// A step's query gradient. It sums over the keys of both warpgroups, so their score gradients meet
// in shared memory. Each then finds one piece, which is added to the float32 sum in global memory.
#pragma once

#include "sm90/backward_shared.h"

namespace sdpa {

// A warpgroup's piece is 64 rows by kPieceColumns. Pieces overlap where the head dim is not twice
// that, and then the first one counts.
struct Piece {
  static constexpr int kSecondColumn = 64 * KeyTile::kSlabs - kPieceColumns;
  static constexpr int kOverlap = kBlockQ == 64 ? kPieceColumns - kSecondColumn : 0;
  int group;

  DEVICE int first_row() const { return kBlockQ == 64 ? 0 : 64 * group; }
  DEVICE int first_column() const { return group * kSecondColumn; }

  // Which of the piece's runs of eight columns count.
  DEVICE Span runs() const {
    return {group ? kOverlap / 8 : 0,
            min(kPieceColumns, group ? kHeadDim - kSecondColumn : kHeadDim) / 8};
  }
};

// Where a step's query gradient goes. Whole warps use it.
class Destination {
 public:
  DEVICE Destination(const Params& params, const Shared& shared, u32 step)
      : params_(params), step_(shared.steps[step % kRecords]), tile_(shared.tiles[step_.tile]) {}

  DEVICE float* strip(int index) const { return at<float>(params_.gradients.query_sum, index); }

  // In a deterministic pass, waits until the tiles of lower rank have added their piece, and gives
  // the counter that this tile's `adders` must each raise after adding theirs.
  DEVICE u32* await_turn(Piece piece, int adders) const {
    if constexpr (!kDeterministic) return nullptr;
    u32 due = adders * earlier_tiles();
    u32* counter = at<u32>(params_.gradients.adders, piece.group);
    while (agreed(ptx::load_acquire(counter) < due)) {
    }
    return counter;
  }

 private:
  DEVICE Batch batch() const { return Batch(params_.call, tile_.batch); }

  template <class T>
  DEVICE T* at(const Tensor& tensor, int strip) const {
    return batch().at<T>(tensor, step_.head,
                         u32(step_.first_query - tile_.query_origin) / 16 + strip);
  }

  // How many tiles of lower rank visit the step's block.
  DEVICE int earlier_tiles() const {
    auto queries = [&] { return Span{step_.first_query, step_.first_query + kBlockQ}; };
    int lowest = (tile_.visibility.keys_seen_by(queries()).begin - tile_.origin) / kBlockKV;
    int count = uniform(tile_.position / kBlockKV - lowest);
    if constexpr (!kHasLookups) return count;
    int visitors = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += 32) {
      int key = tile_.first_key() - (first + lane_index() + 1) * kBlockKV;
      Cover cover = tile_.visibility.cover(params_.call, batch(), {step_.head, step_.head + 1},
                                           queries(), {key, key + kBlockKV});
      visitors += __popc(__ballot_sync(kAllLanes, cover != Cover::kEmpty));
    }
    return visitors;
  }

  const Params& params_;
  const Step& step_;
  const Tile& tile_;
};

// A consumer's side. Steps are numbered as the producer makes them.
class QueryGradient {
 public:
  DEVICE QueryGradient(const Params& params, Shared& shared, int group)
      : params_(params), shared_(shared), piece_{group} {}

  // Writes this warp's 16 keys of the transposed score gradients.
  DEVICE void write_scores(u32 step, const u32 (&d_scores)[kBlockQ / 4]) {
    shared_.score_ring.wait_until_free(step);
    ScoreTile& tile = shared_.d_scores.get()[step % kScoreStages];
#pragma unroll
    for (int i = 0; i < kBlockQ / 4; i += 4) {
      tile.write_square<true>(d_scores + i, 4 * i, 16 * warp());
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

  // Leaves the piece for add_staged_pieces.
  DEVICE void stage(u32 step) {
    shared_.piece_rings[piece_.group].wait_until_free(step);
    auto& strip = shared_.pieces.get()[piece_.first_row() / 16 + warp() % 4];
    for_runs([&](int run, const float* four) {
      strip[run][lane_index()] = make_float4(four[0], four[1], four[2], four[3]);
    });
  }

  // Adds the piece straight from registers, which stalls the warp.
  DEVICE void add(u32 step) {
    Destination destination(params_, shared_, step);
    u32* counter = destination.await_turn(piece_, 4);
    float* strip = destination.strip(piece_.first_row() / 16 + warp() % 4);
    for_runs([&](int run, const float* four) {
      ptx::add_floats(strip + run * kSumStep + 4 * lane_index(), four);
    });
    if constexpr (kDeterministic) {
      __syncwarp();
      if (ptx::elect_one()) ptx::add_release(counter, 1);
    }
  }

 private:
  DEVICE int warp() const { return (threadIdx.x - kWarpgroup) / 32; }

  template <class Take>
  DEVICE void for_runs(Take take) const {
    Span runs = piece_.runs();
#pragma unroll
    for (int j = 0; j < kPieceColumns / 8; ++j) {
      if (j >= runs.begin && j < runs.end) take(piece_.first_column() / 8 + j, values_ + 4 * j);
    }
  }

  const Params& params_;
  Shared& shared_;
  Piece piece_;
  float values_[kPieceColumns / 2];
};

// A warp for each warpgroup runs this, so that no consumer waits for global memory.
DEVICE void add_staged_pieces(const Params& params, Shared& shared, Piece piece) {
  Ring<1>& ring = shared.piece_rings[piece.group];
  int first_strip = piece.first_row() / 16;
  int first_run = piece.first_column() / 8 + piece.runs().begin;
  int bytes = piece.runs().size() * kSumStep * sizeof(float);
  for (u32 step = 0;; ++step) {
    // A deferred piece comes a step late, so its record is there as soon as the one before came.
    if (!kDeferred || step == 0) ring.wait(step);
    if (agreed(shared.steps[step % kRecords].cover == Cover::kEmpty)) return;
    Destination destination(params, shared, step);
    u32* counter = destination.await_turn(piece, 1);
    ring.wait(step);
    __syncwarp();
    if (ptx::elect_one()) {
      if constexpr (kDeterministic) ptx::fence_async_global();
      float* target = destination.strip(first_strip) + first_run * kSumStep;
      for (int i = 0; i < 4 && bytes; ++i) {
        ptx::add_bytes(target + i * 16 * kHeadDim,
                       ptx::shared_address(shared.pieces.get()[first_strip + i][first_run]), bytes);
      }
      ptx::commit_stores();
      ptx::wait_stores_read<0>();
      ring.empty[0].arrive();
      if constexpr (kDeterministic) {
        ptx::wait_stores<0>();
        ptx::fence_async_global();
        ptx::add_release(counter, 1);
      }
    }
    __syncwarp();
  }
}

}  // namespace sdpa
