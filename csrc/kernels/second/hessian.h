// The tangents of the backward pass's gradients. With Z the logits, and the stats of prepare.cu,
//
//   P'  = P (Z' - lse')
//   dZ  = P (dP - delta)        dZ' = P' (dP - delta) + P (dP' - delta')
//   dQ' = dS' K + dS K'         dK' = dS' Q + dS Q'         dV' = P' dO + P dO'
//
// where dS is dZ taken back through the score pipeline. A tile of queries finds dQ', and a tile of
// keys dK' and dV'. The tangents of the other operands' gradients are added up on the way. Every
// difference is taken in float32, before anything is rounded for a matmul.
#pragma once

#include "common/capture_sums.h"
#include "second/sweep.h"

namespace sdpa {

template <class C>
class HessianSweep : Sweep<C> {
  using Base = Sweep<C>;
  using Base::call_, Base::params_, Base::tile_, Base::scores_, Base::score_tangents_;
  using Base::kCount, Base::kPart;

 public:
  using Base::Base, Base::find_masks;

  DEVICE void begin(const SweepTile& tile) {
    Base::begin(tile);
    if constexpr (C::kFindsFront) front_.clear();
    if constexpr (C::kFindsBack) back_.clear();
    if constexpr (!C::kOwnsKeys) {
      for_both_rows([&](int r) { stats_[r] = this->read_stats(r), d_scale_[r] = 0; });
    }
  }

  DEVICE void start_dots(auto& own, auto& block) {
    this->start_scores(own, block);
    if constexpr (C::kFindsFront) this->start_dp(dp_, dp_tangents_, own, block);
  }

  DEVICE void finish_dots() {
    finish_matmuls<0>(scores_[0], score_tangents_[0]);
    if constexpr (C::kFindsFront) ptx::pin(dp_[0]), ptx::pin(dp_tangents_[0]);
  }

  // `stats` are those of a block of queries.
  DEVICE void weigh(const SweepStep& step, const StatStrip* stats) {
    d_bias_[0] = d_bias_[1] = 0;
#pragma unroll
    for (int first = 0; first < kCount; first += kPart) {
      MovingScores<C> part = this->moving_scores(step, first);
      QueryStats of_columns[4];
      if constexpr (C::kOwnsKeys) stats[first / kPart].read_columns(of_columns);
#pragma unroll
      for (int j = 0; j < kPart; ++j)
        weigh(step, part, first + j, C::kOwnsKeys ? of_columns[slot_of(j)] : stats_[row_of(j)]);
    }
    if constexpr (C::kSumsBias) {
      for_both_rows([&](int r) {
        float sum = quad_sum(d_bias_[r]);
        if (sum != 0 && lane_index() % 4 == 0) add_to_bias(step, 2 * r, sum);
      });
    }
    if constexpr (C::kFindsFront) {
      front_.apply_gain(dp_[0], dp_tangents_[0], [](int, float) {});
      front_.pack(dp_, dp_tangents_);
    }
    if constexpr (C::kFindsBack) {
      back_.apply_gain(scores_[0], score_tangents_[0], [](int, float) {});
      back_.pack(scores_, score_tangents_);
    }
  }

  DEVICE void add(auto& block) {
    if constexpr (C::kFindsFront) front_.start(block.front);
    if constexpr (C::kFindsBack) back_.start(block.back);
    if constexpr (C::kFindsFront) front_.finish();
    if constexpr (C::kFindsBack) back_.finish();
  }

  DEVICE void store() {
    const auto& results = params_.results;
    if constexpr (C::kFindsFront)
      store<kHeadDim>(results.front, front_, C::kScaleTangent ? 1 : this->rules_.scale);
    if constexpr (C::kFindsBack) store<kValueDim>(results.back, back_, call_.dropout_gain);
    if constexpr (C::kScaleGradient) {
      for_both_rows([&](int r) {
        float sum = quad_sum(d_scale_[r]),
              *target = this->template place<float>(results.per_row, r);
        if (target && lane_index() % 4 == 0) *target = this->is_live(r) ? sum : 0;
      });
    }
    if constexpr (C::kAddsToCaptures) captures_.flush(params_.capture_sums, tile_->batch, 1);
  }

 private:
  // Turns value i of S and S' into P and P', and that of dP and dP' into dS and dS'.
  DEVICE void weigh(const SweepStep& step, const MovingScores<C>& part, int i,
                    const QueryStats& stats) {
    int j = i % kPart;
    float p = stats.normalizer.probability(this->if_visible(i, part.logit(j)));
    float centred = this->if_weighed(p, part.logit_tangent(j) - stats.lse_tangent);
    if constexpr (C::kFindsFront) {
      Dual dp = {this->after_dropout(i, dp_[0][i]), this->after_dropout(i, dp_tangents_[0][i])};
      pull_back(step, part, i, p, stats.logit_gradient(p, centred, dp));
    }
    scores_[0][i] = this->dropped(i, p);
    score_tangents_[0][i] = this->dropped(i, p * centred);
  }

  DEVICE void pull_back(const SweepStep& step, const MovingScores<C>& part, int i, float p,
                        Dual of_logit) {
    int j = i % kPart;
    if constexpr (C::kAddsToCaptures) add_to_captures(part, j, p, of_logit);
    Dual of_bias = part.before_mod(j, of_logit);
    if constexpr (kScoreMod)
      of_bias = {this->if_weighed(p, of_bias.value), this->if_weighed(p, of_bias.tangent)};
    if constexpr (C::kSumsBias) {
      d_bias_[row_of(i)] += p == 0 ? 0 : of_bias.tangent;
    } else if constexpr (C::kBiasGradient) {
      if (p != 0) add_to_bias(step, i, of_bias.tangent);
    }
    Dual ds = part.before_cap(j, of_bias);
    if constexpr (C::kScaleGradient) {
      d_scale_[row_of(i)] += fmaf(ds.tangent, scores_[0][i], ds.value * score_tangents_[0][i]);
    }
    if constexpr (C::kScaleTangent) {
      float scale = this->rules_.scale;
      ds = {ds.value * scale, fmaf(ds.tangent, scale, ds.value * this->scale_tangent_)};
    }
    dp_[0][i] = ds.value, dp_tangents_[0][i] = ds.tangent;
  }

  DEVICE void add_to_bias(const SweepStep& step, int i, float x) const {
    auto fragment = this->site(step).fragment;
    atomicAdd(tile_->batch.template at<float>(params_.results.bias, fragment.head[0],
                                              fragment.query(i), fragment.key(i)),
              x);
  }

  // A load whose index follows the key alone is left to the tiles of keys, and any other to those
  // of queries: along a row its element then stays the same, and takes one addition.
  template <class Places = ScoreCaptures>
  DEVICE void add_to_captures(const MovingScores<C>& part, int j, float p, Dual of_logit) {
    part.to_captures(j, of_logit, [&](int site, int capture, int index, float change) {
      if ((site < 31 && C::kKeySites >> site & 1) != C::kOwnsKeys) return;
      captures_.add(params_.capture_sums, tile_->batch, 1, 2 * site + row_of(j),
                    Places::start(capture) + index, p == 0 ? 0 : change);
    });
  }

  template <int kWidth>
  DEVICE void store(const Tensor& result, auto& sum, float factor) {
    for_both_rows([&](int r) {
      if (!this->is_live(r)) clear_row(sum.values[0], r);
      store_row(this->template place<typename C::Result>(result, r), sum.values[0], r,
                factor * sum.over_gain(r), kWidth);
    });
  }

  QueryStats stats_[2];
  float d_scale_[2], d_bias_[2];
  float dp_[1][kCount], dp_tangents_[1][kCount];
  TangentSum<C::kWgmma, kHeadDim, kCount, true> front_;
  TangentSum<C::kWgmma, kValueDim, kCount, C::kCotangentTangent> back_;
  CaptureSums<C> captures_;
};

}  // namespace sdpa
