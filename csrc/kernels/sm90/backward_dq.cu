// Split dQ on Hopper, where backward.cu does not find it. A CTA owns a tile of queries, as in the
// forward pass, and computes the scores once more.
//
// That is more arithmetic, but each row is summed in registers: in a fixed order, and with no
// float32 copy to clear and convert.
#include "sm90/query_cta.h"
#include "sm90/query_gradient.h"

namespace sdpa {

template <bool kFarRows>
class Consumer : QueryConsumer<Config> {
 public:
  DEVICE Consumer(const Params& params, QueryShared<Config>& shared, int group)
      : QueryConsumer(params.call, shared, group), params_(params) {}

  DEVICE void run() {
    for (await_step(); has_step(); ++tile_) {
      gain_ = score_gradient_gain(call_, params_.gradients, tile().batch, tile().key_head);
      stats_.read(params_, tile(), consumer_strip());
      shared_.query_pipeline.wait(tile_);
      held_queries_.read(shared_.queries[query_stage()]);
      held_d_out_.read(shared_.d_out[query_stage()]);
      for (bool accumulate = false; !run_step(accumulate); accumulate = true) await_step();
      store();
      await_step();
    }
    ping_pong_.close();
  }

 private:
  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    ping_pong_.take();
    start_matmul<kHeadDim>(scores_, held_queries_, own_queries(),
                           shared_.keys[stage()].rows_from(0));
    shared_.value_pipeline.wait(block_);
    start_matmul<kValueDim>(dp_, held_d_out_, shared_.d_out[query_stage()].rows_from(64 * group_),
                            shared_.values[stage()].rows_from(0));
    ping_pong_.pass();
    bool is_last = warp_any(step_.is_last);
    find_probabilities();

    finish_matmuls<0>(dp_);
    shared_.value_pipeline.release(block_);
    if (is_last) shared_.query_pipeline.release(tile_);
    differentiate();
    start_matmul(dq_, ds_, shared_.keys[stage()].columns_from(0), accumulate);
    finish_matmuls<0>(dq_, ds_);
    shared_.key_pipeline.release(block_++);
    return is_last;
  }

  DEVICE void find_probabilities() {
    bool partial = warp_any(step_.cover != Cover::kFull);
    Bits<kScores> visible;
    if (partial) visible = visible_scores();
    gradient_.draw_dropout(site());

    finish_matmuls<1>(scores_);
    gradient_.to_probabilities(scores_, Scores::of(call_, tile().batch), site(), biases(), stats_);
    // As in key_cta.h, this branch keeps the exponentials beside the matmul.
    if (partial) visible.fill_unset(scores_, 0);
  }

  DEVICE void differentiate() {
    gradient_.to_gradients(dp_, scores_, call_, stats_, gain_);
    pack_words(ds_, dp_);
  }

  DEVICE void store() {
    if constexpr (Config::kStagesResult) {
      for_both_rows([&](int r) {
        bool is_live = tile().query(consumer_strip() + strip_row(r)) < tile().visibility.queries;
        if (call_.query_lengths.data && !is_live) clear_row(dq_, r);
      });
      float scale = without_gain(Scores::of(call_, tile().batch).scale, gain_);
      store_staged(tile(), dq_, {scale, scale}, params_.result_map);
    } else {
      store_query_gradient(params_, tile(), consumer_strip(), dq_, gain_);
    }
  }

  const Params& params_;
  HeldColumns<Config::kHeldColumns> held_queries_;
  HeldColumns<Config::kHeldValueColumns> held_d_out_;
  RowStats<Config::kStatsBlock> stats_;
  float gain_;
  ScoreGradient<kScores, Wanted::kProducts, kFarRows> gradient_;
  float scores_[kScores], dp_[kScores];
  u32 ds_[kFloatParts * kScores / 2];
  float dq_[round_up(kHeadDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_query_cta<Config, QueryGradientInputs>(params, [&](auto& shared, int group) {
    with_far_rows(has_far_rows(params.call, params.gradients),
                  [&](auto far) { Consumer<decltype(far)::kIsSet>(params, shared, group).run(); });
  });
}
