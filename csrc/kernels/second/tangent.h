// The tangents of the output and the logsumexp, for a tile of queries. With Z the logits,
//
//   W = P Z'        lse' = rowsum(W)        O' = W V + P V' - lse' O
//
// Under an attention sink, dO O' nearly cancels against dP' in hessian.h. So O' is normalised by
// the weights as they were rounded for the matmuls, and what rounding takes from it can be saved.
#pragma once

#include "second/sweep.h"

namespace sdpa {

template <class C>
class TangentSweep : Sweep<C> {
  using Base = Sweep<C>;
  using Base::call_, Base::params_, Base::tile_, Base::scores_, Base::score_tangents_;
  using Base::kCount, Base::kPart;

 public:
  using Base::Base, Base::find_masks;

  DEVICE void begin(const SweepTile& tile) {
    Base::begin(tile);
    out_.clear();
    for_both_rows([&](int r) {
      normalizers_[r] =
          Normalizer::of(call_, tile.batch, tile.head, this->row(r), this->is_live(r));
      sums_[r] = {};
    });
  }

  DEVICE void start_dots(auto& own, auto& block) { this->start_scores(own, block); }

  DEVICE void finish_dots() { finish_matmuls<0>(scores_[0], score_tangents_[0]); }

  DEVICE void weigh(const SweepStep& step, const StatStrip*) {
    float (&p)[kCount] = scores_[0], (&w)[kCount] = score_tangents_[0];
#pragma unroll
    for (int first = 0; first < kCount; first += kPart) {
      MovingScores<C> part = this->moving_scores(step, first);
#pragma unroll
      for (int j = 0, i = first; j < kPart; ++j, ++i) {
        p[i] = normalizers_[row_of(i)].probability(this->if_visible(i, part.logit(j)));
        w[i] = this->if_weighed(p[i], p[i] * part.logit_tangent(j));
        sums_[row_of(i)].w += w[i];
      }
    }
    out_.apply_gain(p, w, [&](int r, float factor) {
      sums_[r].rounded_p *= factor, sums_[r].rounded_w *= factor;
    });
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      float2 rounded_p = as_operand<QElement>(p[i], p[i + 1]);
      float2 rounded_w = as_operand<QElement>(w[i], w[i + 1]);
      sums_[row_of(i)].rounded_p += rounded_p.x + rounded_p.y;
      sums_[row_of(i)].rounded_w += rounded_w.x + rounded_w.y;
    }
    if constexpr (kDropout) this->kept_.fill_unset(p, 0), this->kept_.fill_unset(w, 0);
    out_.pack(scores_, score_tangents_);
  }

  DEVICE void add(auto& block) {
    out_.start(block.back);
    out_.finish();
  }

  DEVICE void store() {
    for_both_rows([&](int r) { store(r); });
  }

 private:
  static constexpr int kWidth = round_up(kValueDim, 16) / 2;

  DEVICE void store(int r) {
    const Batch& batch = tile_->batch;
    float (&out)[kWidth] = out_.values[0];
    float sink = normalizers_[r].of_sink(call_, batch, tile_->head);
    float sink_tangent =
        sink == 0 ? 0 : sink * batch.value_or(params_.moves.sinks, 0.f, tile_->head);
    float lse = quad_sum(sums_[r].w) + sink_tangent;
    float total = fmaf(quad_sum(sums_[r].rounded_p), out_.over_gain(r), sink);
    float moved = fmaf(quad_sum(sums_[r].rounded_w), out_.over_gain(r), sink_tangent);
    if (normalizers_[r].is_empty()) {
      clear_row(out, r), lse = 0;
    } else {
      float over_total = total == 0 ? 0 : 1 / total;
      subtract_output(r, over_total * out_.over_gain(r) * call_.dropout_gain, moved * over_total);
    }
    const auto& results = params_.results;
    store_row(this->template place<OutElement>(results.back, r), out, r, 1, kValueDim);
    if constexpr (C::kSavesError) {
#pragma unroll
      for (int i = 2 * r; i < kWidth; i += 4) {
        float2 rounded = as_operand<OutElement>(out[i], out[i + 1]);
        out[i] -= rounded.x, out[i + 1] -= rounded.y;
      }
      store_row(this->template place<bf16>(results.error, r), out, r, 1, kValueDim);
    }
    float* target = this->template place<float>(results.per_row, r);
    if (target && lane_index() % 4 == 0) *target = lse;
  }

  // Row r becomes `factor` times itself, minus `weight` times the output.
  DEVICE void subtract_output(int r, float factor, float weight) {
    float (&out)[kWidth] = out_.values[0];
#pragma unroll
    for (int i = 2 * r; i < kValueDim / 2; i += 4) {
      float2 o = pair_of<OutElement>(call_.out, r, i);
      if constexpr (kOutError && !kSame<OutElement, float>) {
        float2 error = pair_of<bf16>(call_.out_error, r, i);
        o = make_float2(o.x + error.x, o.y + error.y);
      }
      out[i] = fmaf(-weight, o.x, out[i] * factor);
      out[i + 1] = fmaf(-weight, o.y, out[i + 1] * factor);
    }
  }

  template <class T>
  DEVICE float2 pair_of(const Tensor& array, int r, int i) const {
    const T* row = tile_->batch.template at<const T>(array, tile_->head, this->row(r));
    const T* pair = row + strip_column(slot_of(i));
    if constexpr (kSame<T, float>) {
      return __ldg(reinterpret_cast<const float2*>(pair));
    } else {
      return unpack<T>(__ldg(reinterpret_cast<const u32*>(pair)));
    }
  }

  Normalizer normalizers_[2];
  struct {
    float w, rounded_p, rounded_w;  // the last two have the gain
  } sums_[2];                       // as far as this thread has them
  TangentSum<C::kWgmma, kValueDim, kCount, true> out_;
};

}  // namespace sdpa
