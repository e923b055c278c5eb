// The backward pass on Hopper. A block owns a tile of keys, 64 for each consumer warpgroup, and
// visits every block of queries that sees it, for all the query heads of its group.
//
// Scores are computed transposed, keys by queries, so that the weights and their gradients feed
// the key and value gradients straight from registers.
#include "sm90/key_producer.h"
#include "sm90/pieces.h"

namespace sdpa {

class Consumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : params_(params),
        call_(params.call),
        shared_(shared),
        group_(group),
        d_query_(shared, group) {}

  DEVICE void run() {
    await_step();
    while (agreed(cover_ != Cover::kEmpty)) {
      shared_.key_ring.wait(tile_);
      if constexpr (kWithKeys) shared_.value_ring.wait(tile_);
      for (bool accumulate = false; !run_step(accumulate);) accumulate = true;
      store(tile());
      ++tile_;
    }
    if constexpr (kWithQueries) {
      if (step_ > 0) {
        d_query_.start(step_ - 1, shared_.keys[(tile_ - 1) % kKeyStages]);
        d_query_.finish<0>(step_ - 1);
        d_query_.hand_in(step_ - 1);
      }
      d_query_.close(step_);
    }
  }

 private:
  DEVICE void await_step() {
    shared_.query_ring.wait(step_);
    cover_ = step().cover;
    is_last_ = step().is_last;
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    // Shared memory answers slowly while matmuls run.
    if constexpr (kReadAhead) read_stat(lse_, kBias ? kShift : kOffset);
    start_matmul<kHeadDim>(scores_, shared_.keys[tile_ % kKeyStages].rows_from(64 * group_),
                           queries().rows_from(0));
    shared_.d_out_ring.wait(step_);
    if constexpr (kWithKeys) {
      start_matmul<kValueDim>(d_weights_, shared_.values.get().rows_from(64 * group_),
                              d_out().rows_from(0));
    }
    bool is_last = agreed(is_last_);
    weigh();
    if (!kWithQueries && is_last) shared_.key_ring.release(tile_);

    if constexpr (kWithKeys) {
      finish_matmuls<0>(d_weights_);
      if (is_last) shared_.value_ring.release(tile_);
      if constexpr (!kWithValues) shared_.d_out_ring.release(step_);
      differentiate();
    } else {
      shared_.query_ring.release(step_);
    }
    if constexpr (kWithValues) pack_weights();

    if constexpr (!kWithQueries) {
      // In this order the packed weights can take the registers of their gradients.
      if constexpr (kWithKeys) start_keys(accumulate);
      if constexpr (kWithValues) start_values(accumulate);
      finish_step();
    } else if (step_ > 0) {
      add_all<true>(accumulate);
    } else {
      add_all<false>(accumulate);
    }
    return is_last;
  }

  // Finds this step's key and value gradients and the previous step's query gradient.
  template <bool kAnyBefore>
  DEVICE void add_all(bool accumulate) {
    if constexpr (kAnyBefore) {
      d_query_.start(step_ - 1, shared_.keys[(accumulate ? tile_ : tile_ - 1) % kKeyStages]);
    }
    start_values(accumulate);
    d_query_.write_scores(step_, d_scores_);
    start_keys(accumulate);
    // Fences are slow, so they come after the matmuls have started.
    if constexpr (kAnyBefore) {
      d_query_.finish<2>(step_ - 1);
      if (!accumulate) shared_.key_ring.release(tile_ - 1);
      d_query_.hand_in(step_ - 1);
    } else {
      ptx::fence_async_shared();
    }
    shared_.score_ring.hand_in(step_);
    finish_step();
  }

  DEVICE void start_values(bool accumulate) {
    start_matmul(d_value_, weights_, d_out().columns_from(0), accumulate);
  }

  DEVICE void start_keys(bool accumulate) {
    start_matmul(d_key_, d_scores_, queries().columns_from(0), accumulate);
  }

  DEVICE void finish_step() {
    ptx::wgmma_wait<0>();
    if constexpr (kWithKeys) {
      ptx::pin(d_key_), ptx::pin(d_scores_);
      shared_.query_ring.release(step_);
    }
    if constexpr (kWithValues) {
      ptx::pin(d_value_), ptx::pin(weights_);
      shared_.d_out_ring.release(step_);
    }
    ++step_;
    await_step();
  }

  // Turns the scores into the forward pass's probabilities.
  DEVICE void weigh() {
    bool partial = agreed(cover_ != Cover::kFull);
    Bits<kScores> visible;
    if (partial) visible = tile().visibility.visible<kScores>(call_, batch(), fragment(), cover_);
    if constexpr (kDropout) kept_ = kept_by_dropout<kScores>(call_, batch(), fragment());
    bool is_far = has_far_rows(shared_.stats[step_ % kStages][kShift]);

    finish_matmuls<kWithKeys>(scores_);
    Scores scores = Scores::of(call_, batch());
    if constexpr (kStagedBias) {
      const ScoreTile& bias = shared_.biases.get()[step_ % kStages];
      scores.transform(scores_, StagedBias<true, ScoreTile, BiasElement>{bias, consumer_strip()},
                       slope_);
    } else {
      scores.transform(scores_, BiasReader(call_, batch(), tile().visibility, fragment()), slope_);
    }
    if (is_far) {
      const float* shifts = shared_.stats[step_ % kStages][kShift];
      shift_far_rows(scores_, scores.unit, [&](int i) { return shifts[strip_column(slot_of(i))]; });
    }
    if constexpr (!kReadAhead) read_stat(lse_, kBias ? kShift : kOffset);
    float offset[kScores / 2];
    if constexpr (kBias) read_stat(offset, kOffset);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores_[i] = probability(scores_[i], scores.unit, (kBias ? offset : lse_)[slot_of(i)],
                               lse_[slot_of(i)]);
      // Only the values' gradient needs the two factors apart.
      if constexpr (kSoftCap && !kWithValues) scores_[i] *= slope_[i];
    }
    if constexpr (kWithKeys && kReadAhead) read_stat(delta_, kDelta);
    // This branch also keeps ptxas from moving the exponentials below the wait for the next matmul,
    // which they are meant to overlap.
    if (partial) visible.fill_unset(scores_, 0);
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
    if constexpr (!kReadAhead) read_stat(delta_, kDelta);
    float gain = tile().gain, d_scores[kScores];
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      float d_weight = kDropout ? d_weights_[i] * call_.dropout_gain : d_weights_[i];
      float weight = kSoftCap && kWithValues ? scores_[i] * slope_[i] : scores_[i];
      d_scores[i] = with_gain(weight * (d_weight - delta_[slot_of(i)]), gain);
    }
    pack_values<Element>(d_scores_, d_scores);
  }

  DEVICE void store(const Tile& tile) {
    const Gradients& gradients = params_.gradients;
    if constexpr (kWithValues) {
      store(tile, d_value_, call_.dropout_gain, kValueDim, gradients.d_value, gradients.value_sum);
    }
    if constexpr (kWithKeys) {
      float scale = without_gain(Scores::of(call_, batch()).scale, tile.gain);
      store(tile, d_key_, scale, kHeadDim, gradients.d_key, gradients.key_sum);
    }
  }

  template <int kCount>
  DEVICE void store(const Tile& tile, const float (&values)[kCount], float factor, int columns,
                    const Tensor& gradient, const Tensor& sum) {
    if (params_.splits.value > 1) {
      float* target = sum_of(sum, batch(), tile.key_head, (tile.position + consumer_strip()) / 16);
#pragma unroll
      for (int j = 0; j < columns / 8; ++j) ptx::add_floats(target + j * kSumStep, values + 4 * j);
      return;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int key = token_at(tile.position + consumer_strip() + strip_row(r), tile.origin,
                         round_up(call_.keys(), kBlockKV));
      store_row(key < call_.keys() ? batch().at<Element>(gradient, tile.key_head, key) : nullptr,
                values, r, factor, columns);
    }
  }

  DEVICE const Tile& tile() const { return shared_.tiles[tile_ % kRecords]; }
  DEVICE const Step& step() const { return shared_.steps[step_ % kRecords]; }
  DEVICE const QueryTile& queries() const { return shared_.queries[step_ % kStages]; }
  DEVICE const OutTile& d_out() const { return shared_.d_out[step_ % kStages]; }
  DEVICE Batch batch() const { return Batch(call_, tile().batch); }

  template <int kSlots>
  DEVICE void read_stat(float (&values)[kSlots], Stat which) const {
    const float* row = shared_.stats[step_ % kStages][which];
#pragma unroll
    for (int slot = 0; slot < kSlots; slot += 2) {
      float2 pair = *reinterpret_cast<const float2*>(row + strip_column(slot));
      values[slot] = pair.x, values[slot + 1] = pair.y;
    }
  }

  DEVICE Fragment<true> fragment() const {
    int first = tile().first_key() + consumer_strip();
    return {{first + strip_row(0), first + strip_row(1)},
            {step().head, step().head},
            step().first_query};
  }

  static constexpr int kScores = kBlockQ / 2;

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  int group_;
  u32 tile_ = 0, step_ = 0;
  Cover cover_;
  int is_last_;
  float lse_[kScores / 2], delta_[kScores / 2];
  QueryGradient d_query_;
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
    shared.feed.ring.init(1);
    shared.key_ring.init(kWarps);
    shared.value_ring.init(kWarps);
    shared.query_ring.init(kWarps);
    shared.d_out_ring.init(kWarps);
    shared.score_ring.init(kWarps, kWarps);
    for (Ring<1>& ring : shared.piece_rings) ring.init(1, 4);
    ptx::fence_async_shared();
  }
  __syncthreads();
  run_roles<kConsumers, kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          Producer(params, shared).run();
        } else if (warp == 3) {
          shared.feed.run(params.queue, params.order,
                          [&](Tile& tile, Place place) { describe(params, tile, place); });
        } else if (kWithQueries) {
          add_pieces(params, shared, Piece{warp - 1});
        }
      },
      [&](int group) { Consumer(params, shared, group).run(); });
}
