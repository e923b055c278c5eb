// The query gradient on Hopper, where backward.cu does not find it. A block owns a tile of queries,
// as in the forward pass, and computes the scores once more.
//
// That is more arithmetic, but each row is summed in registers: in a fixed order, and with no
// float32 copy to clear and convert.
#include "common/gradients.h"
#include "sm90/query_producer.h"

namespace sdpa {

struct Params {
  TensorMap query_map, key_map, value_map, bias_map, d_out_map;
  Tensor queue;
  Gradients gradients;
  Call call;
  Schedule schedule;
};

DEVICE void store_empty(const Params& params, const Tile& tile, const Batch& batch) {
  store_zeros<kHeadDim>(params.call, params.gradients.d_query, tile, batch);
}

class Consumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : call_(params.call),
        gradients_(params.gradients),
        shared_(shared),
        group_(group),
        turns_(group) {}

  DEVICE void run() {
    for (await_step(); agreed(step_.cover != Cover::kEmpty); ++tile_) {
      read_stats();
      shared_.query_ring.wait(tile_);
      for (bool accumulate = false; !run_step(accumulate); accumulate = true) await_step();
      store();
      await_step();
    }
    turns_.close();
  }

 private:
  DEVICE void await_step() {
    shared_.key_ring.wait(block_);
    step_ = shared_.steps[BlockRing::stage(block_)];
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    int held = QueryRing::stage(tile_), stage = BlockRing::stage(block_);
    turns_.take();
    start_matmul<kHeadDim>(scores_, shared_.queries[held].rows_from(64 * group_),
                           shared_.keys[stage].rows_from(0));
    shared_.value_ring.wait(block_);
    start_matmul<kValueDim>(d_weights_, shared_.d_out.get()[held].rows_from(64 * group_),
                            shared_.values[stage].rows_from(0));
    turns_.pass();
    bool is_last = agreed(step_.is_last);
    weigh();

    finish_matmuls<0>(d_weights_);
    shared_.value_ring.release(block_);
    if (is_last) shared_.query_ring.release(tile_);
    differentiate();
    start_matmul(d_query_, d_scores_, shared_.keys[stage].columns_from(0), accumulate);
    finish_matmuls<0>(d_query_, d_scores_);
    shared_.key_ring.release(block_++);
    return is_last;
  }

  // Turns the scores into the forward pass's probabilities, times the slope of a soft cap.
  DEVICE void weigh() {
    bool partial = agreed(step_.cover != Cover::kFull);
    Bits<kScores> visible;
    if (partial) {
      visible = tile().visibility.visible<kScores>(call_, batch(), fragment(), step_.cover);
    }
    if constexpr (kDropout) kept_ = kept_by_dropout<kScores>(call_, batch(), fragment());

    finish_matmuls<1>(scores_);
    Scores scores = Scores::of(call_, batch());
    float slope[kScores];
    if constexpr (kStagedBias) {
      const ScoreTile& bias = shared_.biases.get()[BlockRing::stage(block_)];
      scores.transform(scores_, StagedBias<false, ScoreTile, BiasElement>{bias, consumer_strip()},
                       slope);
    } else {
      scores.transform(scores_, BiasReader(call_, batch(), tile().visibility, fragment()), slope);
    }
    if (!kBias && agreed(stats_[0][kShift] != 0 || stats_[1][kShift] != 0)) {
      shift_far_rows(scores_, scores.unit, [&](int i) { return stats_[row_of(i)][kShift]; });
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const float* stats = stats_[row_of(i)];
      scores_[i] = probability(scores_[i], scores.unit, stats[kOffset], stats[kShift]);
      if constexpr (kSoftCap) scores_[i] *= slope[i];
    }
    // As in backward.cu, this branch keeps the exponentials beside the matmul.
    if (partial) visible.fill_unset(scores_, 0);
  }

  DEVICE void differentiate() {
    if constexpr (kDropout) kept_.fill_unset(d_weights_, 0);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      float d_weight = kDropout ? d_weights_[i] * call_.dropout_gain : d_weights_[i];
      scores_[i] = with_gain(scores_[i] * (d_weight - stats_[row_of(i)][kDelta]), gain_);
    }
    pack_values<Element>(d_scores_, scores_);
  }

  // A row that is not live takes the stats of one that is, and is cleared at the end.
  DEVICE void read_stats() {
    gain_ = score_gradient_gain(call_, gradients_, batch(), tile().key_head);
    int live = tile().visibility.queries;
    int origin = origin_of(call_.query_lengths, live, kStatsBlock);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int position = min(fragment().row[r], live - 1) - origin;
#pragma unroll
      for (int stat = 0; stat < kStats; ++stat) {
        stats_[r][stat] =
            __ldg(batch().at<float>(gradients_.row_stats, fragment().head[r], stat, position));
      }
    }
  }

  DEVICE void store() {
    Batch entry = batch();
    float scale = without_gain(Scores::of(call_, entry).scale, gain_);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = consumer_strip() + strip_row(r);
      int query = row < kTokens * kPack ? tile().query(row) : call_.queries();
      int head = tile().head(row);
      bool live = query < tile().visibility.queries;
      if (call_.query_lengths.data && !live) clear_row(d_query_, r);
      Element* target = entry.at<Element>(gradients_.d_query, head, query);
      store_row(query < call_.queries() ? target : nullptr, d_query_, r, scale, kHeadDim);
      if (kScaleFirst && gradients_.d_scale.data) {
        float dot = dot_with_query(live ? entry.at<Element>(call_.query, head, query) : nullptr,
                                   d_query_, r);
        if (live && lane_index() % 4 == 0)
          *entry.at<float>(gradients_.d_scale, head, query) = without_gain(dot, gain_);
      }
    }
  }

  DEVICE const Tile& tile() const { return shared_.tiles[tile_ % kTileRecords]; }
  DEVICE Batch batch() const { return Batch(call_, tile().batch); }
  DEVICE Fragment<false> fragment() const { return tile().fragment(step_); }

  static constexpr int kScores = kBlockKV / 2;

  const Call& call_;
  const Gradients& gradients_;
  Shared& shared_;
  int group_;
  Turns<kTakeTurns ? kConsumers : 1> turns_;
  u32 tile_ = 0, block_ = 0;
  Step step_;
  float stats_[2][kStats], gain_;
  Bits<kScores> kept_;
  float scores_[kScores], d_weights_[kScores];
  u32 d_scores_[kScores / 2];
  float d_query_[round_up(kHeadDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::run_block<sdpa::Consumer>(params);
}
