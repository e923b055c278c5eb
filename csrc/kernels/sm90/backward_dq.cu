// Split dQ on Hopper, where backward.cu does not find it. A CTA owns a tile of queries, as in the
// forward pass, and computes the scores once more.
//
// That is more arithmetic, but each row is summed in registers: in a fixed order, and with no
// float32 copy to clear and convert.
#include "common/score_gradient.h"
#include "sm90/query_producer.h"

namespace sdpa {

DEVICE void store_empty(const Params& params, const Tile& tile) {
  store_zeros<QElement, kHeadDim>(params.call, params.gradients.d_query, tile);
}

template <bool kFarRows>
class Consumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : call_(params.call),
        gradients_(params.gradients),
        shared_(shared),
        group_(group),
        ping_pong_(group) {}

  DEVICE void run() {
    for (await_step(); warp_any(step_.cover != Cover::kEmpty); ++tile_) {
      read_stats();
      shared_.query_pipeline.wait(tile_);
      for (bool accumulate = false; !run_step(accumulate); accumulate = true) await_step();
      store();
      await_step();
    }
    ping_pong_.close();
  }

 private:
  DEVICE void await_step() {
    shared_.key_pipeline.wait(block_);
    step_ = shared_.steps[BlockPipeline::stage(block_)];
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    int held = QueryPipeline::stage(tile_), stage = BlockPipeline::stage(block_);
    ping_pong_.take();
    start_matmul<kHeadDim>(scores_, shared_.queries[held].rows_from(64 * group_),
                           shared_.keys[stage].rows_from(0));
    shared_.value_pipeline.wait(block_);
    start_matmul<kValueDim>(dp_, shared_.d_out.get()[held].rows_from(64 * group_),
                            shared_.values[stage].rows_from(0));
    ping_pong_.pass();
    bool is_last = warp_any(step_.is_last);
    weigh();

    finish_matmuls<0>(dp_);
    shared_.value_pipeline.release(block_);
    if (is_last) shared_.query_pipeline.release(tile_);
    differentiate();
    start_matmul(dq_, ds_, shared_.keys[stage].columns_from(0), accumulate);
    finish_matmuls<0>(dq_, ds_);
    shared_.key_pipeline.release(block_++);
    return is_last;
  }

  DEVICE void weigh() {
    bool partial = warp_any(step_.cover != Cover::kFull);
    Bits<kScores> visible;
    if (partial) {
      visible =
          tile().visibility.template visible<kScores>(call_, batch(), site().fragment, step_.cover);
    }
    gradient_.draw_dropout(site());

    finish_matmuls<1>(scores_);
    gradient_.to_probabilities(
        scores_, Scores::of(call_, batch()), site(),
        bias_at(site(), tile().visibility, shared_.biases, BlockPipeline::stage(block_)), stats());
    // As in backward.cu, this branch keeps the exponentials beside the matmul.
    if (partial) visible.fill_unset(scores_, 0);
  }

  DEVICE void differentiate() {
    gradient_.to_gradients(dp_, scores_, call_, stats(), gain_);
    pack_values<KVElement>(ds_, dp_);
  }

  DEVICE auto stats() const {
    return [this](Stat which, int i) { return stats_[row_of(i)][which]; };
  }

  // A row that is not live takes the stats of one that is, and is cleared at the end.
  DEVICE void read_stats() {
    gain_ = score_gradient_gain(call_, gradients_, batch(), tile().key_head);
    int live = tile().visibility.queries;
    int origin = origin_of(call_.query_lengths, live, kStatsBlock);
    Fragment<false> fragment = site().fragment;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float* stats = batch().template at<float>(gradients_.row_stats, fragment.head[r]);
      stats += stat_index(u32(min(fragment.row[r], live - 1) - origin), Stat(0));
#pragma unroll
      for (int stat = 0; stat < kStats; ++stat) {
        stats_[r][stat] = __ldg(stats + stat_index(0, Stat(stat)));
      }
    }
  }

  DEVICE void store() {
    Batch entry = batch();
    float scale = without_gain(Scores::of(call_, entry).scale, gain_);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = consumer_strip() + strip_row(r);
      int query = row < kUsedRows ? tile().query(row) : call_.queries;
      int head = tile().head(row);
      bool live = query < tile().visibility.queries;
      if (call_.query_lengths.data && !live) clear_row(dq_, r);
      QElement* target = entry.at<QElement>(gradients_.d_query, head, query);
      store_row(query < call_.queries ? target : nullptr, dq_, r, scale, kHeadDim);
      if (kScaleFirst && gradients_.d_scale.data) {
        float dot =
            dot_with_query(live ? entry.at<QElement>(call_.query, head, query) : nullptr, dq_, r);
        if (live && lane_index() % 4 == 0)
          *entry.at<float>(gradients_.d_scale, head, query) = without_gain(dot, gain_);
      }
    }
  }

  DEVICE const Tile& tile() const { return shared_.tiles[tile_ % kTileRecords]; }
  DEVICE Batch batch() const { return tile().batch; }
  DEVICE ScoreSite<false> site() const {
    return {call_, batch(), tile().fragment(consumer_strip(), step_.first_key)};
  }

  static constexpr int kScores = kBlockKV / 2;

  const Call& call_;
  const Gradients& gradients_;
  Shared& shared_;
  int group_;
  PingPong<kPingPong ? kConsumers : 1> ping_pong_;
  u32 tile_ = 0, block_ = 0;
  Step step_;
  float stats_[2][kStats], gain_;
  ScoreGradient<kScores, Wanted::kProducts, kFarRows> gradient_;
  float scores_[kScores], dp_[kScores];
  u32 ds_[kScores / 2];
  float dq_[round_up(kHeadDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_cta(params, [&](Shared& shared, int group) {
    with_far_rows(has_far_rows(params.call, params.gradients),
                  [&](auto far) { Consumer<decltype(far)::kIsSet>(params, shared, group).run(); });
  });
}
