// Forward mode on Hopper: the tangents of the output and the logsumexp, given those two.
//
// With S' the tangent of the logits and W = P S', they are
//
//   lse' = rowsum(W)        O' = W V + P V' - lse' O
//
// That is five matmuls a block. A consumer starts them all in one turn: two for the previous
// block's output, and three for this block's S and S'.
#include "common/epilogue.h"
#include "common/normalizer.h"
#include "sm90/query_cta.h"

namespace sdpa {

using Tile = QueryWalk<Config>::Tile;

DEVICE Normalizer normalizer_of(const Call& call, const Tile& tile, int row) {
  return Normalizer::of(call, tile.batch, tile.head(row), tile.row_of(tile.query(row)),
                        row < tile.rows(call));
}

// The sink's part of lse'.
DEVICE float sink_term(const Params& params, const Tile& tile, int row, const RowTarget& target,
                       Normalizer normalizer) {
  if (target.sink == -infinity()) return 0;
  float tangent = tile.batch.value_or(params.tangents.sinks, 0.f, tile.head(row));
  return normalizer.probability(target.sink) * tangent;
}

DEVICE void store_lse_tangent(const Params& params, const Tile& tile, int row, float tangent) {
  *tile.batch.at<float>(params.tangents.residual, tile.head(row), tile.query(row)) = tangent;
}

template <class T>
DEVICE float2 pair_at(const T* place) {
  if constexpr (kSame<T, float>) {
    return __ldg(reinterpret_cast<const float2*>(place));
  } else {
    return unpack<T>(__ldg(reinterpret_cast<const u32*>(place)));
  }
}

// Each tangent travels with the array that it is the tangent of.
struct Inputs : ForwardInputs {
  static DEVICE void with_queries(const Params& params, auto& shared, auto visit) {
    ForwardInputs::with_queries(params, shared, visit);
    visit(shared.query_tangents, params.query_tangent_map, params.tangents.query);
  }

  static DEVICE void with_keys(const Params& params, auto& shared, auto visit) {
    ForwardInputs::with_keys(params, shared, visit);
    visit(shared.key_tangents, params.key_tangent_map, params.tangents.key);
  }

  static DEVICE void with_values(const Params& params, auto& shared, auto visit) {
    ForwardInputs::with_values(params, shared, visit);
    visit(shared.value_tangents, params.value_tangent_map, params.tangents.value);
  }

  static DEVICE void store_empty(const Params& params, const Tile& tile) {
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows(params.call); row += 32) {
      RowTarget target = RowTarget::of(params.call, tile, row);
      Normalizer normalizer = normalizer_of(params.call, tile, row);
      store_lse_tangent(params, tile, row, sink_term(params, tile, row, target, normalizer));
    }
    store_zeros<OutElement, kValueDim>(params.call, params.tangents.out, tile);
  }
};

class Consumer : QueryConsumer<Config> {
 public:
  DEVICE Consumer(const Params& params, QueryShared<Config>& shared, int group)
      : QueryConsumer(params.call, shared, group), params_(params) {}

  DEVICE void run() {
    for (await_step(); has_step(); await_step()) {
      run_tile();
      ++tile_;
    }
    ping_pong_.close();
  }

 private:
  DEVICE void run_tile() {
    shared_.query_pipeline.wait(tile_);
    ping_pong_.take();
    start_scores();
    ping_pong_.pass();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      normalizers_[r] = normalizer_of(call_, tile(), row_index(r));
      sum_[r] = rounded_sum_[r] = 0;
      gain_[r] = kHasGain ? kFirstGain : 1;
    }
    softmax_step();
    bool accumulate = false;
    for (; !ends_tile_; accumulate = true) {
      await_step();
      ping_pong_.take();
      start_output(accumulate);
      start_scores();
      ping_pong_.pass();
      finish_matmuls<3>(output_, p_, w_);
      shared_.value_pipeline.release(block_ - 1);
      softmax_step();
    }
    start_output(accumulate);
    finish_matmuls<0>(output_, p_, w_);
    shared_.value_pipeline.release(block_ - 1);
    store();
  }

  DEVICE void start_scores() {
    auto queries = own_queries();
    auto keys = shared_.keys[stage()].rows_from(0);
    start_matmul<kHeadDim>(scores_, queries, keys);
    start_matmul<kHeadDim>(score_tangents_,
                           shared_.query_tangents[query_stage()].rows_from(64 * group_), keys);
    start_matmul<kHeadDim>(score_tangents_, queries, shared_.key_tangents[stage()].rows_from(0),
                           true);
  }

  DEVICE void start_output(bool accumulate) {
    shared_.value_pipeline.wait(block_ - 1);
    start_matmul(output_, w_, shared_.values[stage(1)].columns_from(0), accumulate);
    start_matmul(output_, p_, shared_.value_tangents[stage(1)].columns_from(0), true);
  }

  // From the dot products and their tangents to the packed P and W.
  DEVICE void softmax_step() {
    bool partial = warp_any(step_.cover != Cover::kFull);
    ends_tile_ = warp_any(step_.is_last);
    Bits<kScores> visible, kept;
    if (partial) visible = visible_scores();
    if constexpr (kDropout) kept = kept_by_dropout<kScores>(site());
    finish_matmuls<0>(scores_, score_tangents_);
    if (ends_tile_) shared_.query_pipeline.release(tile_);
    shared_.key_pipeline.release(block_++);

    to_weights();
    if (partial) visible.fill_unset(scores_, 0), visible.fill_unset(score_tangents_, 0);
    if constexpr (kHasGain) apply_gain();
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      float2 rounded = make_float2(score_tangents_[i], score_tangents_[i + 1]);
      if constexpr (kFloatParts == 1) rounded = as_operand<MatmulElement>(rounded.x, rounded.y);
      sum_[row_of(i)] += score_tangents_[i] + score_tangents_[i + 1];
      rounded_sum_[row_of(i)] += rounded.x + rounded.y;
    }
    if constexpr (kDropout) kept.fill_unset(scores_, 0), kept.fill_unset(score_tangents_, 0);
    pack_words(p_, scores_);
    pack_words(w_, score_tangents_);
  }

  // Turns scores_ into P and score_tangents_ into W.
  DEVICE void to_weights() {
    Scores rules = Scores::of(call_, tile().batch);
    float scale_tangent =
        Config::kScaleTangent ? tile().batch.value_or(params_.tangents.scale, 0.f) : 0;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      score_tangents_[i] *= rules.scale;
      if constexpr (Config::kScaleTangent)
        score_tangents_[i] = fmaf(scores_[i], scale_tangent, score_tangents_[i]);
    }
    float slope[kScores];
    rules.apply(scores_, site(), BiasReader(site(), tile().visibility), slope);
    BiasReader bias_tangent(site(), tile().visibility, params_.tangents.bias);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if constexpr (kHasSlope) score_tangents_[i] *= slope[i];
      if constexpr (Config::kBiasTangent) score_tangents_[i] += bias_tangent(i);
      scores_[i] = normalizers_[row_of(i)].probability(__fmul_rn(scores_[i], rules.unit));
      score_tangents_[i] = with_slope(scores_[i], score_tangents_[i]);
    }
  }

  // P and W can leave float16's range while O' is inside it. So a row's are multiplied by a power
  // of two, which starts as large as P allows, and falls when a W would overflow.
  DEVICE void apply_gain() {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      largest[row_of(i)] = fmaxf(largest[row_of(i)], fabsf(score_tangents_[i]));
    if (warp_any(fmaxf(largest[0] * gain_[0], largest[1] * gain_[1]) > 2 * kFirstGain)) {
      float factor[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int exponent = __float_as_int(quad_max(largest[r] * gain_[r])) >> 23;
        factor[r] = __int_as_float(clamp(127 + 14 + 127 - exponent, 1, 127) << 23);
        gain_[r] *= factor[r], sum_[r] *= factor[r], rounded_sum_[r] *= factor[r];
      }
      scale_rows(output_, factor);
    }
    scale_rows(scores_, gain_);
    scale_rows(score_tangents_, gain_);
  }

  DEVICE void store() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowTarget row = target(r);
      float over_gain = kHasGain ? 1 / gain_[r] : 1;
      float sink = sink_term(params_, tile(), row_index(r), row, normalizers_[r]);
      float lse = fmaf(quad_sum(sum_[r]), over_gain, sink);
      // W V took the rounded weights. With their sum, a peak's rounding cancels.
      float weight = fmaf(quad_sum(rounded_sum_[r]), over_gain, sink);
      if (row.is_live) {
        subtract_output(row.out, r, over_gain * (kDropout ? call_.dropout_gain : 1), weight);
      } else {
        clear_row(output_, r);  // a padded query may be NaN
      }
      store_row(matching_place<OutElement>(call_, params_.tangents.out, row.out), output_, r, 1,
                kValueDim);
      if (row.out && lane_index() % 4 == 0) {
        store_lse_tangent(params_, tile(), row_index(r), row.is_live ? lse : 0);
      }
    }
  }

  // Row r becomes `factor` times itself, minus `weight` times the output.
  DEVICE void subtract_output(OutElement* out, int r, float factor, float weight) {
#pragma unroll
    for (int i = 2 * r; i < kValueDim / 2; i += 4) {
      float2 o = pair_at(out + strip_column(slot_of(i)));
      if constexpr (kOutError && !kSame<OutElement, float>) {
        float2 error =
            pair_at(matching_place<bf16>(call_, call_.out_error, out) + strip_column(slot_of(i)));
        o = make_float2(o.x + error.x, o.y + error.y);
      }
      output_[i] = fmaf(-weight, o.x, output_[i] * factor);
      output_[i + 1] = fmaf(-weight, o.y, output_[i + 1] * factor);
    }
  }

  DEVICE int row_index(int r) const { return consumer_strip() + strip_row(r); }
  DEVICE RowTarget target(int r) const {
    return RowTarget::of(call_, tile(), row_index(r), Tile::is_used(row_index(r)));
  }

  static constexpr bool kHasGain = kSame<MatmulElement, f16>;
  static constexpr float kFirstGain = 1 << 14;

  const Params& params_;
  bool ends_tile_;
  Normalizer normalizers_[2];
  float sum_[2], rounded_sum_[2], gain_[2];          // of W, as far as this thread has it
  float scores_[kScores], score_tangents_[kScores];  // S and S', and then P and W
  u32 p_[kFloatParts * kScores / 2], w_[kFloatParts * kScores / 2];
  float output_[round_up(kValueDim, 16) / 2] = {};
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_query_cta<Config, Inputs>(
      params, [&](auto& shared, int group) { Consumer(params, shared, group).run(); });
}
