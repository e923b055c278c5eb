// The forward pass on Hopper: one producer warp, and a warpgroup for each 64 rows of a tile.
//
// A consumer starts one block's scores together with the previous block's output, also across two
// tiles, so the pipeline drains only when the kernel ends.
#include "sm90/forward_producer.h"

namespace sdpa {

class Consumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : call_(params.call), shared_(shared), group_(group), turns_(group) {}

  DEVICE void run() {
    await_step();
    if (has_step()) {
      turns_.take();
      start_scores<true>();
      turns_.pass();
      weigh<true, 0>();
      await_step();
      pack_values<Element>(weights_, scores_);
      while (run_tile()) {
      }
    }
    turns_.close();
  }

 private:
  // Starts with the weights of the tile's first block. Tells whether another tile follows.
  DEVICE bool run_tile() {
    bool accumulate = false;
    for (; !ends_tile_; accumulate = true) overlap<false>(accumulate);
    Softmax finished = softmax_;
    u32 index = tile_index_++;
    bool more = has_step();
    if (more) {
      overlap<true>(accumulate);
    } else {
      start_output(accumulate);
      finish_matmuls<0>(output_, weights_);
    }
    store(shared_.tiles[index % kTileRecords], finished);
    return more;
  }

  // Adds the previous block to the output while it finds this block's weights.
  template <bool kFirst>
  DEVICE void overlap(bool accumulate) {
    turns_.take();
    start_scores<kFirst>();
    start_output(accumulate);
    turns_.pass();
    bool moved = weigh<kFirst, 1>();
    await_step();
    finish_matmuls<0>(output_, weights_);
    shared_.value_ring.release(value_cursor_);
    if (!kFirst && moved) scale_rows(output_, factor_);
    pack_values<Element>(weights_, scores_);
  }

  DEVICE void await_step() {
    shared_.key_ring.wait(key_cursor_);
    step_ = shared_.steps[key_cursor_.stage()];
  }

  DEVICE bool has_step() const { return agreed(step_.cover != Cover::kEmpty); }

  template <bool kFirst>
  DEVICE void start_scores() {
    if constexpr (kFirst) shared_.query_ring.wait(query_cursor_);
    const QueryTile& queries = shared_.queries[query_cursor_.stage()];
    auto keys = shared_.keys[key_cursor_.stage()].rows_from(0);
    if constexpr (kQueryInRegisters) {
      if constexpr (kFirst) {
#pragma unroll
        for (int i = 0; i < kQueryWords; i += 4) queries.read_square(query_ + i, strip(), 4 * i);
        shared_.query_ring.release(query_cursor_);
      }
      start_matmul(scores_, query_, keys);
    } else {
      start_matmul<kHeadDim>(scores_, queries.rows_from(64 * group_), keys);
    }
  }

  DEVICE void start_output(bool accumulate) {
    shared_.value_ring.wait(value_cursor_);
    start_matmul(output_, weights_, shared_.values[value_cursor_.stage()].columns_from(0), accumulate);
  }

  // Turns the scores into weights once all but kPending matmuls are done. Tells whether the output
  // must be scaled by factor_.
  template <bool kFirst, int kPending>
  DEVICE bool weigh() {
    const Tile& tile = shared_.tiles[tile_index_ % kTileRecords];
    bool partial = agreed(step_.cover != Cover::kFull);
    ends_tile_ = agreed(step_.is_last);
    Bits<kScores> visible, kept;
    if (partial) {
      visible = tile.visibility.visible<kScores>(call_, batch(tile), fragment(tile), step_.cover);
    }
    if constexpr (kDropout) kept = kept_by_dropout<kScores>(call_, batch(tile), fragment(tile));

    finish_matmuls<kPending>(scores_);
    if (!kQueryInRegisters && ends_tile_) shared_.query_ring.release(query_cursor_);
    Scores scores = Scores::of(call_, batch(tile));
    transform(scores, tile);
    if (partial) visible.fill_unset(scores_, -infinity());
    bool moved = softmax_.follow<kFirst>(scores_, scores.unit, factor_);
    in_place(call_, [&] { softmax_.weigh<kPolynomial>(scores_, scores.unit); });
    if constexpr (kDropout) kept.fill_unset(scores_, 0);
    return moved;
  }

  DEVICE void transform(const Scores& scores, const Tile& tile) {
    if constexpr (kStagedBias) {
      const BiasTile& bias = shared_.biases.get()[key_cursor_.stage()];
      scores.transform(scores_, StagedBias<false, BiasTile, BiasElement>{bias, strip()});
      shared_.key_ring.release(key_cursor_);
    } else {
      shared_.key_ring.release(key_cursor_);
      scores.transform(scores_, BiasReader(call_, batch(tile), tile.visibility, fragment(tile)));
    }
  }

  DEVICE void store(const Tile& tile, const Softmax& softmax) {
    Batch entry = batch(tile);
    float unit = Scores::of(call_, entry).unit;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = strip() + strip_row(r);
      int query = tile.query(row), head = tile.head(row);
      bool exists = row < kTokens * kPack && query < call_.queries();
      RowTotal total = softmax.finish(r, unit, sink_of(call_, entry, head));
      bool padding = exists && query >= tile.visibility.queries;
      if (__any_sync(kAllLanes, padding) && padding) {
        total = {0, -infinity(), 0};
        clear_row(output_, r);
      }
      float factor = kDropout ? total.factor * call_.dropout_gain : total.factor;
      store_row(exists ? entry.at<Element>(call_.out, head, query) : nullptr, output_, r, factor,
                kValueDim);
      if (exists && lane_index() % 4 == 0) store_lse(call_, entry, head, query, total);
    }
  }

  // The first of this warp's 16 rows.
  DEVICE int strip() const { return (threadIdx.x - kWarpgroup) / 32 * 16; }
  DEVICE Batch batch(const Tile& tile) const { return Batch(call_, tile.batch); }

  DEVICE Fragment<false> fragment(const Tile& tile) const {
    int upper = strip() + strip_row(0), lower = strip() + strip_row(1);
    return {{tile.query(upper), tile.query(lower)},
            {tile.head(upper), tile.head(lower)},
            step_.first_key};
  }

  static constexpr int kScores = kBlockKV / 2;
  static constexpr int kQueryWords = round_up(kHeadDim, 16) / 4;

  const Call& call_;
  Shared& shared_;
  int group_;
  Turns<kPingPong ? kConsumers : 1> turns_;
  Cursor<kQueryStages> query_cursor_;
  Cursor<kStages> key_cursor_, value_cursor_;
  u32 tile_index_ = 0;
  Step step_;       // the next one to weigh
  bool ends_tile_;  // whether the one before it was its tile's last
  Softmax softmax_;
  float factor_[2];
  u32 query_[kQueryWords];
  float scores_[kScores];
  u32 weights_[kScores / 2];
  float output_[round_up(kValueDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = ptx::shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.query_ring.init(4 * kConsumers);
    shared.key_ring.init(4 * kConsumers);
    shared.value_ring.init(4 * kConsumers);
    ptx::fence_async_shared();
  }
  __syncthreads();
  run_roles<kConsumers, kProducerRegisters>(
      [&] { Producer(params, shared).run(); },
      [&](int group) { Consumer(params, shared, group).run(); });
}
