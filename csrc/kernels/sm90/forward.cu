// The forward pass on Hopper: one producer warp, and a warpgroup for each 64 rows of a tile.
//
// A consumer starts one block's scores together with the previous block's output, also across two
// tiles, so the pipeline drains only when the kernel ends.
#include "common/softmax.h"
#include "sm90/query_producer.h"

namespace sdpa {

struct Params {
  TensorMap query_map, key_map, value_map, bias_map;
  Tensor queue;
  Call call;
  Schedule schedule;
};

DEVICE void store_empty(const Params& params, const Tile& tile, const Batch& batch) {
  const Call& call = params.call;
#pragma unroll 1
  for (int row = lane_index(); row < rows_in(call, tile); row += 32) {
    bool live = tile.query(row) < tile.visibility.queries;
    float lse = live ? sink_of(call, batch, tile.head(row)) : -infinity();
    store_lse(call, batch, tile.head(row), tile.query(row), {0, lse, 0});
  }
  store_zeros<kValueDim>(call, call.out, tile, batch);
}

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
      look_ahead();
      finish_matmuls<0>(scores_);
      prepare_scores();
      weigh<true>();
      while (run_tile()) {
      }
    }
    turns_.close();
  }

 private:
  // Where a finished tile's rows go, and what normalises them.
  struct Ending {
    Element* rows[2];
    float factor[2];
    bool padding[2];
  };

  // Starts with the weights of the tile's first block. Tells whether another tile follows.
  DEVICE bool run_tile() {
    bool accumulate = false;
    for (; !ends_tile_; accumulate = true) {
      await_step();
      start_both<false>(accumulate);
      look_ahead();
      finish_both();
      if (weigh<false>()) scale_rows(output_, factor_);
    }
    await_step();
    ++tile_;
    if (!has_step()) {
      start_output(accumulate);
      Ending ending = end_tile();
      finish_matmuls<0>(output_, weights_);
      store(ending);
      return false;
    }
    start_both<true>(accumulate);
    Ending ending = end_tile();
    look_ahead();
    finish_both();
    store(ending);
    weigh<true>();
    return true;
  }

  DEVICE void await_step() {
    shared_.key_ring.wait(block_);
    step_ = shared_.steps[BlockRing::stage(block_)];
  }

  DEVICE bool has_step() const { return agreed(step_.cover != Cover::kEmpty); }

  template <bool kFirst>
  DEVICE void start_both(bool accumulate) {
    turns_.take();
    start_scores<kFirst>();
    start_output(accumulate);
    turns_.pass();
  }

  template <bool kFirst>
  DEVICE void start_scores() {
    if constexpr (kFirst) shared_.query_ring.wait(tile_);
    start_matmul<kHeadDim>(scores_, shared_.queries[QueryRing::stage(tile_)].rows_from(64 * group_),
                           shared_.keys[BlockRing::stage(block_)].rows_from(0));
  }

  DEVICE void start_output(bool accumulate) {
    shared_.value_ring.wait(block_ - 1);
    start_matmul(output_, weights_, shared_.values[BlockRing::stage(block_ - 1)].columns_from(0),
                 accumulate);
  }

  // What can be done for a block before its scores arrive.
  DEVICE void look_ahead() {
    partial_ = agreed(step_.cover != Cover::kFull);
    ends_tile_ = agreed(step_.is_last);
    if (partial_) {
      visible_ = tile().visibility.visible<kScores>(call_, batch(), fragment(), step_.cover);
    }
    if constexpr (kDropout) kept_ = kept_by_dropout<kScores>(call_, batch(), fragment());
  }

  DEVICE void finish_both() {
    u32 added = block_ - 1;
    finish_matmuls<1>(scores_);
    prepare_scores();
    finish_matmuls<0>(output_, weights_);
    shared_.value_ring.release(added);
  }

  DEVICE void prepare_scores() {
    if (ends_tile_) shared_.query_ring.release(tile_);
    Scores scores = Scores::of(call_, batch());
    if constexpr (kStagedBias) {
      const ScoreTile& bias = shared_.biases.get()[BlockRing::stage(block_)];
      scores.transform(scores_, StagedBias<false, ScoreTile, BiasElement>{bias, consumer_strip()});
      shared_.key_ring.release(block_);
    } else {
      shared_.key_ring.release(block_);
      scores.transform(scores_, BiasReader(call_, batch(), tile().visibility, fragment()));
    }
    ++block_;
    if (partial_) visible_.fill_unset(scores_, -infinity());
  }

  // Tells whether the output must be scaled by factor_.
  template <bool kFirst>
  DEVICE bool weigh() {
    return softmax_.try_update<kFirst>(scores_, unit(), factor_, [&](int i, float a, float b) {
      if (kDropout && !kept_[i]) a = 0;
      if (kDropout && !kept_[i + 1]) b = 0;
      weights_[i / 2] = ptx::pack<Element>(a, b);
    });
  }

  // Writes the previous tile's LSE while its last matmul runs.
  DEVICE Ending end_tile() {
    Ending ending;
    const Tile& ended = shared_.tiles[(tile_ - 1) % kTileRecords];
    Batch entry(call_, ended.batch);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = consumer_strip() + strip_row(r);
      int query = row < kTokens * kPack ? ended.query(row) : call_.queries();
      int head = ended.head(row);
      RowTotal total = softmax_.finish(r, unit(), sink_of(call_, entry, head));
      ending.padding[r] = query >= ended.visibility.queries;
      if (ending.padding[r]) total = {0, -infinity(), 0};
      ending.factor[r] = kDropout ? total.factor * call_.dropout_gain : total.factor;
      bool exists = query < call_.queries();
      if (exists && lane_index() % 4 == 0) store_lse(call_, entry, head, query, total);
      ending.rows[r] = exists ? entry.at<Element>(call_.out, head, query) : nullptr;
    }
    return ending;
  }

  DEVICE void store(const Ending& ending) {
    // A padded query may be NaN, which a factor of zero would not clear.
    if (call_.query_lengths.data) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (ending.padding[r]) clear_row(output_, r);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) store_row(ending.rows[r], output_, r, ending.factor[r], kValueDim);
  }

  DEVICE const Tile& tile() const { return shared_.tiles[tile_ % kTileRecords]; }
  DEVICE float unit() const { return Scores::unit_of(call_); }
  DEVICE Batch batch() const { return Batch(call_, tile().batch); }
  DEVICE Fragment<false> fragment() const { return tile().fragment(step_); }

  static constexpr int kScores = kBlockKV / 2;

  const Call& call_;
  Shared& shared_;
  int group_;
  Turns<kTakeTurns ? kConsumers : 1> turns_;
  u32 tile_ = 0, block_ = 0;
  Step step_;
  bool ends_tile_, partial_;
  Bits<kScores> visible_, kept_;
  Softmax softmax_;
  float factor_[2];
  float scores_[kScores];
  u32 weights_[kScores / 2];
  float output_[round_up(kValueDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::run_block<sdpa::Consumer>(params);
}
