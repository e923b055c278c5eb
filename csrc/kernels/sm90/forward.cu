// The forward pass on Hopper (FlashAttention-3): one producer warp, and a consumer warpgroup for
// each 64 rows of a tile.
//
// A consumer starts one block's scores together with the previous block's output, also across two
// tiles, so the pipeline drains only when the kernel ends.
#include "sm90/query_producer.h"

namespace sdpa {

DEVICE void store_empty(const Params& params, const Tile& tile) { store_unseen(params, tile); }

class Consumer : QueryConsumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : QueryConsumer(params.call, shared, group), params_(params), ping_pong_(group) {}

  DEVICE void run() {
    await_step();
    if (has_step()) {
      ping_pong_.take();
      start_scores<true>();
      ping_pong_.pass();
      look_ahead();
      finish_matmuls<0>(scores_);
      prepare_scores();
      weigh<true>();
      while (run_tile()) {
      }
    }
    ping_pong_.close();
  }

 private:
  // Starts with P of the tile's first block. Tells whether another tile follows.
  DEVICE bool run_tile() {
    bool accumulate = false;
    for (; !ends_tile_; accumulate = true) {
      await_step();
      start_both<false>(accumulate);
      softmax_.prepare(call_);
      // Or the compiler finds it after the wait, which costs up to 4%. A staged bias leaves no
      // registers for that.
      if constexpr (!kStagedBias) ptx::pin(softmax_.offset);
      look_ahead();
      finish_both();
      if (weigh<false>()) scale_rows(output_, factor_);
    }
    await_step();
    ++tile_;
    if (!has_step()) {
      start_output(accumulate);
      Ending ending = end_tile();
      finish_matmuls<0>(output_, p_);
      store(ending);
      return false;
    }
    start_both<true>(accumulate);
    Ending ending;
    if constexpr (!kStagedBias) ending = end_tile();
    look_ahead();
    finish_both();
    if constexpr (kStagedBias) ending = end_tile();  // once the weights' registers are free
    store(ending);
    weigh<true>();
    return true;
  }

  template <bool kFirst>
  DEVICE void start_both(bool accumulate) {
    ping_pong_.take();
    start_scores<kFirst>();
    start_output(accumulate);
    ping_pong_.pass();
  }

  template <bool kFirst>
  DEVICE void start_scores() {
    if constexpr (kFirst) {
      shared_.query_pipeline.wait(tile_);
      held_queries_.read(shared_.queries[QueryPipeline::stage(tile_)]);
    }
    start_matmul<kHeadDim>(scores_, held_queries_, own_queries(),
                           shared_.keys[BlockPipeline::stage(block_)].rows_from(0));
  }

  DEVICE void start_output(bool accumulate) {
    shared_.value_pipeline.wait(block_ - 1);
    start_matmul(output_, p_, shared_.values[BlockPipeline::stage(block_ - 1)].columns_from(0),
                 accumulate);
  }

  // What can be done for a block before its scores arrive.
  DEVICE void look_ahead() {
    partial_ = warp_any(step_.cover != Cover::kFull);
    ends_tile_ = warp_any(step_.is_last);
    if (partial_) visible_ = visible_scores();
    if constexpr (kDropout) kept_ = kept_by_dropout<kScores>(site());
  }

  DEVICE void finish_both() {
    u32 added = block_ - 1;
    finish_matmuls<1>(scores_);
    prepare_scores();
    finish_matmuls<0>(output_, p_);
    shared_.value_pipeline.release(added);
  }

  DEVICE void prepare_scores() {
    if (ends_tile_) shared_.query_pipeline.release(tile_);
    // A staged bias travels with the keys.
    if constexpr (!kStagedBias) shared_.key_pipeline.release(block_);
    Scores::of(call_, tile().batch)
        .apply(scores_, site(),
               bias_at(site(), tile().visibility, shared_.biases, BlockPipeline::stage(block_)));
    if constexpr (kStagedBias) shared_.key_pipeline.release(block_);
    ++block_;
    if (partial_) mask_scores(scores_, visible_, site(), step_.cover);
  }

  // Tells whether the output must be scaled by factor_.
  template <bool kFirst>
  DEVICE bool weigh() {
    return softmax_.try_update<kFirst>(call_, scores_, factor_, [&](int i, float a, float b) {
      if (kDropout && !kept_[i]) a = 0;
      if (kDropout && !kept_[i + 1]) b = 0;
      p_[i / 2] = ptx::pack<QElement>(a, b);
    });
  }

  // Writes the previous tile's LSE while its last matmul runs.
  DEVICE Ending end_tile() {
    if (is_part(ended())) return {};
    return Ending::of<kUsedRows, !kStagesResult>(call_, ended(), consumer_strip(), softmax_,
                                                 unit());
  }

  DEVICE const Tile& ended() const { return shared_.tiles[(tile_ - 1) % kTileRecords]; }

  DEVICE void store(const Ending& ending) {
    if (is_part(ended())) {
      write_strip(partial_rows<kBlockQ>(params_.partials, ended()) + consumer_strip(),
                  rows_in(call_, ended()) - consumer_strip(), output_, softmax_, unit());
      return;
    }
    // A padded query may be NaN, which a factor of zero would not clear.
    if (call_.query_lengths.data) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (ending.factor[r] == 0) clear_row(output_, r);
      }
    }
    if constexpr (kStagesResult) {
      store_staged(ended(), output_, ending.factor, params_.result_map);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) store_out(call_, ending.out[r], output_, r, ending.factor[r]);
    }
  }

  DEVICE float unit() const { return Scores::unit_of(call_); }

  const Params& params_;
  PingPong<kPingPong ? kConsumers : 1> ping_pong_;
  bool ends_tile_, partial_;
  Bits<kScores> visible_, kept_;
  Softmax softmax_;
  HeldColumns<kHeldColumns> held_queries_;
  float factor_[2];
  float scores_[kScores];
  u32 p_[kScores / 2];
  float output_[round_up(kValueDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_cta(params, [&](Shared& shared, int group) { Consumer(params, shared, group).run(); });
}
