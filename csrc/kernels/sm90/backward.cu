// The backward pass on Hopper. A block owns a tile of keys, 64 for each consumer warpgroup, and
// visits every block of queries that sees it, for all the query heads of its group.
//
// Scores are computed transposed, keys by queries, so that the weights and their gradients feed
// the key and value gradients straight from registers.
#include "sm90/backward_producer.h"
#include "sm90/query_gradient.h"

namespace sdpa {

class Consumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : params_(params),
        call_(params.call),
        shared_(shared),
        group_(group),
        turns_(group),
        d_query_(params, shared, group) {}

  DEVICE void run() {
    // The first step has no step before it, so it finds the query gradient of zeros and drops it.
    if constexpr (kDeferred) d_query_.publish({});
    while (next_step()) {
      shared_.key_ring.wait(key_cursor_);
      if constexpr (kWithKeys) shared_.value_ring.wait(value_cursor_);
      for (bool accumulate = false; !run_step(accumulate); accumulate = true) next_step();
      store(tile());
      ++tile_index_;
      key_cursor_.advance();
    }
    if (kDeferred && owed_.sum) {
      d_query_.start(shared_.keys[owed_cursor_.stage()]);
      d_query_.finish<0>();
      d_query_.add_to(owed_);
    }
    if constexpr (kWithKeys) d_query_.close();
    turns_.close();
  }

 private:
  DEVICE bool next_step() {
    shared_.query_ring.wait(query_cursor_);
    return agreed(step().cover != Cover::kEmpty);
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    const QueryTile& queries = shared_.queries[query_cursor_.stage()];
    const OutTile& d_out = shared_.d_out[d_out_cursor_.stage()];
    turns_.take();
    start_matmul<kHeadDim>(scores_, shared_.keys[key_cursor_.stage()].rows_from(64 * group_),
                           queries.rows_from(0));
    shared_.d_out_ring.wait(d_out_cursor_);
    if constexpr (kWithKeys) {
      start_matmul<kValueDim>(d_weights_, shared_.values.get().rows_from(64 * group_),
                              d_out.rows_from(0));
    }
    if constexpr (kPingPong == 1) turns_.pass();
    bool is_last = agreed(step().is_last);
    weigh();
    if constexpr (kPingPong == 2) turns_.pass();
    if constexpr (kWithValues && kEarlyValues) {
      pack_weights();
      start_matmul(d_value_, weights_, d_out.columns_from(0), accumulate);
    }

    if constexpr (kWithKeys) {
      finish_matmuls<kWithValues && kEarlyValues>(d_weights_);
      if (is_last) shared_.value_ring.release(value_cursor_);
      if constexpr (!kWithValues) shared_.d_out_ring.release(d_out_cursor_);
      differentiate();
      if constexpr (kWithValues && !kEarlyValues) pack_weights();
      if constexpr (kPingPong == 3) turns_.pass();
      add_gradients(queries, d_out, accumulate, is_last);
    } else {
      if constexpr (kPingPong == 3) turns_.pass();
      shared_.query_ring.release(query_cursor_);
      if (is_last) shared_.key_ring.release(owed_cursor_);
      finish_matmuls<0>(d_value_, weights_);
      shared_.d_out_ring.release(d_out_cursor_);
    }
    return is_last;
  }

  DEVICE void add_gradients(const QueryTile& queries, const OutTile& d_out, bool accumulate,
                            bool is_last) {
    constexpr bool kLateValues = kWithValues && !kEarlyValues;
    QueryGradient::Target target = {step().query_sum, step().adders, step().earlier};
    if constexpr (kDeferred) d_query_.start(shared_.keys[owed_cursor_.stage()]);
    if constexpr (kLateValues) start_matmul(d_value_, weights_, d_out.columns_from(0), accumulate);
    d_query_.wait_for_room();
    d_query_.publish(d_scores_);
    start_matmul(d_key_, d_scores_, queries.columns_from(0), accumulate);

    if constexpr (kDeferred) {
      d_query_.finish<1 + kLateValues>();
      // In a tile's first step, that was the last use of the keys before.
      if (owed_.sum && !accumulate) shared_.key_ring.release(owed_cursor_);
      if (owed_.sum) d_query_.add_to(owed_);
      owed_ = target;
      release_step<0>();
    } else {
      d_query_.start(shared_.keys[owed_cursor_.stage()]);
      release_step<1>();
      d_query_.finish<0>();
      if (is_last) shared_.key_ring.release(owed_cursor_);
      d_query_.add_to(target);
    }
  }

  template <int kPending>
  DEVICE void release_step() {
    finish_matmuls<kPending>(d_key_, d_scores_);
    shared_.query_ring.release(query_cursor_);
    if constexpr (kWithValues) {
      ptx::pin(d_value_);
      ptx::pin(weights_);
      shared_.d_out_ring.release(d_out_cursor_);
    }
  }

  // Turns the scores into the forward pass's probabilities.
  DEVICE void weigh() {
    Cover cover = step().cover;
    bool partial = agreed(cover != Cover::kFull);
    Bits<kScores> visible;
    if (partial) visible = tile().visibility.visible<kScores>(call_, batch(), fragment(), cover);
    if constexpr (kDropout) kept_ = kept_by_dropout<kScores>(call_, batch(), fragment());

    finish_matmuls<kWithKeys>(scores_);
    Scores scores = Scores::of(call_, batch());
    if constexpr (kStagedBias) {
      const ScoreTile& bias = shared_.biases.get()[query_cursor_.stage()];
      scores.transform(scores_, StagedBias<true, ScoreTile, BiasElement>{bias, strip()}, slope_);
    } else {
      scores.transform(scores_, BiasReader(call_, batch(), tile().visibility, fragment()), slope_);
    }
    if (partial) visible.fill_unset(scores_, -infinity());
    in_place(call_, [&] {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        scores_[i] =
            probability(scores_[i], scores.unit, stat(kLse, i), kBias ? stat(kLseError, i) : 0);
      }
    });
  }

  DEVICE void pack_weights() {
    float weights[kScores];
#pragma unroll
    for (int i = 0; i < kScores; ++i) weights[i] = scores_[i];
    if constexpr (kDropout) kept_.fill_unset(weights, 0);
    pack_values<Element>(weights_, weights);
  }

  DEVICE void differentiate() {
    if constexpr (kDropout) kept_.fill_unset(d_weights_, 0);
    float d_scores[kScores];
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      float d_weight = kDropout ? d_weights_[i] * call_.dropout_gain : d_weights_[i];
      float weight = kSoftCap ? scores_[i] * slope_[i] : scores_[i];
      d_scores[i] = weight * (d_weight - stat(kDelta, i));
    }
    pack_values<Element>(d_scores_, d_scores);
  }

  DEVICE void store(const Tile& tile) {
    const Gradients& gradients = params_.gradients;
    if constexpr (kWithValues) {
      store(tile, d_value_, call_.dropout_gain, kValueDim, gradients.d_value, gradients.value_sum);
    }
    if constexpr (kWithKeys) {
      float scale = Scores::of(call_, batch()).scale;
      store(tile, d_key_, scale, kHeadDim, gradients.d_key, gradients.key_sum);
    }
  }

  template <int kCount>
  DEVICE void store(const Tile& tile, const float (&values)[kCount], float factor, int columns,
                    const Tensor& gradient, const Tensor& sum) {
    if (params_.splits > 1) {
      float* target = sum_of(sum, batch(), tile.key_head, (tile.position + strip()) / 16);
#pragma unroll
      for (int j = 0; j < columns / 8; ++j) ptx::add_floats(target + j * kSumStep, values + 4 * j);
      return;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int key = token_at(tile.position + strip() + strip_row(r), tile.origin,
                         round_up(call_.keys(), kBlockKV));
      store_row(key < call_.keys() ? batch().at<Element>(gradient, tile.key_head, key) : nullptr,
                values, r, factor, columns);
    }
  }

  DEVICE const Tile& tile() const { return shared_.tiles[tile_index_ % kTileRecords]; }
  DEVICE const Step& step() const { return shared_.steps[query_cursor_.stage()]; }
  DEVICE Batch batch() const { return Batch(call_, tile().batch); }
  // The first of this warp's 16 keys.
  DEVICE int strip() const { return (threadIdx.x - kWarpgroup) / 32 * 16; }

  DEVICE float stat(Stat which, int i) const {
    const float* row = shared_.stats[query_cursor_.stage()][which];
    float2 pair = *reinterpret_cast<const float2*>(row + strip_column(slot_of(i) / 2 * 2));
    return i % 2 ? pair.y : pair.x;
  }

  DEVICE Fragment<true> fragment() const {
    int first = tile().first_key() + strip();
    return {{first + strip_row(0), first + strip_row(1)},
            {step().head, step().head},
            step().first_query};
  }

  static constexpr int kScores = kBlockQ / 2;
  // Starting the value gradient before the score gradients exist takes registers.
  static constexpr bool kEarlyValues = !kWithKeys || (kEarly && !kSoftCap);

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  int group_;
  Turns<kPingPong ? kConsumers : 1> turns_;
  Cursor<kKeyStages> key_cursor_;
  Cursor<kKeyStages> owed_cursor_;  // the oldest keys not yet released
  Cursor<1> value_cursor_;
  Cursor<kStages> query_cursor_, d_out_cursor_;
  u32 tile_index_ = 0;
  QueryGradient d_query_;
  QueryGradient::Target owed_ = {};
  Bits<kScores> kept_;
  float scores_[kScores], slope_[kScores], d_weights_[kScores];
  u32 weights_[kScores / 2], d_scores_[kScores / 2];
  float d_key_[round_up(kHeadDim, 16) / 2], d_value_[round_up(kValueDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = ptx::shared_memory<Shared>();
  if (threadIdx.x == 0) {
    constexpr int kWarps = 4 * kConsumers;
    shared.key_ring.init(kWarps);
    shared.value_ring.init(kWarps);
    shared.query_ring.init(kWarps);
    shared.d_out_ring.init(kWarps);
    shared.score_ring.init(kWarps, kWarps);
    ptx::fence_async_shared();
  }
  __syncthreads();
  run_roles<kConsumers, kProducerRegisters>(
      [&] { Producer(params, shared).run(); },
      [&](int group) { Consumer(params, shared, group).run(); });
}
