// Corrects the stats of prepare.cu, which come from an output whose weights were rounded.
//
// An error in a row's stats is shared by all of its dZ. That matters where a result adds them up
// along the row, as the gradients of a scale or of a score_mod's captures do. With the sink counted
// as a key whose dP is 0, exact stats give
//
//   sum(P') = 0        sum(dZ) = dlse        sum(dZ') = dlse'
//
// So this sweep finds the three sums in float32, and moves the stats by what they miss.
#pragma once

#include "second/sweep.h"

namespace sdpa {

template <class C>
class RefiningSweep : Sweep<C> {
  using Base = Sweep<C>;
  using Base::call_, Base::params_, Base::tile_, Base::scores_, Base::score_tangents_;
  using Base::kCount, Base::kPart;

 public:
  using Base::Base, Base::find_masks;

  DEVICE void begin(const SweepTile& tile) {
    Base::begin(tile);
    for_both_rows([&](int r) { stats_[r] = this->read_stats(r), sums_[r] = {}; });
  }

  DEVICE void start_dots(auto& own, auto& block) {
    this->start_scores(own, block);
    this->start_dp(dp_, dp_tangents_, own, block);
  }

  DEVICE void finish_dots() {
    finish_matmuls<0>(scores_[0], score_tangents_[0], dp_[0], dp_tangents_[0]);
  }

  DEVICE void weigh(const SweepStep& step, const StatStrip*) {
#pragma unroll
    for (int first = 0; first < kCount; first += kPart) {
      MovingScores<C> part = this->moving_scores(step, first);
#pragma unroll
      for (int j = 0; j < kPart; ++j) {
        int i = first + j;
        const QueryStats& stats = stats_[row_of(i)];
        float p = stats.normalizer.probability(this->if_visible(i, part.logit(j)));
        sums_[row_of(i)].add(
            stats, p, this->if_weighed(p, part.logit_tangent(j) - stats.lse_tangent),
            {this->after_dropout(i, dp_[0][i]), this->after_dropout(i, dp_tangents_[0][i])});
      }
    }
  }

  DEVICE void add(auto&) {}

  DEVICE void store() {
    for_both_rows([&](int r) {
      Sums own = sums_[r],
           all = {quad_sum(own.p_tangent), quad_sum(own.dz), quad_sum(own.dz_tangent)};
      if (lane_index() % 4 == 0 && !stats_[r].normalizer.is_empty()) correct(r, all);
    });
  }

 private:
  struct Sums {
    float p_tangent, dz, dz_tangent;

    DEVICE void add(const QueryStats& stats, float p, float centred, Dual dp) {
      Dual of_logit = stats.logit_gradient(p, centred, dp);
      p_tangent += p * centred, dz += of_logit.value, dz_tangent += of_logit.tangent;
    }
  };

  DEVICE void correct(int r, Sums sums) const {
    const Batch& batch = tile_->batch;
    auto read = [&](const Tensor& rows) {
      return batch.value_or(rows, 0.f, tile_->head, this->row(r));
    };
    QueryStats stats = stats_[r];
    sums.add(stats, stats.normalizer.of_sink(call_, batch, tile_->head),
             batch.value_or(params_.moves.sinks, 0.f, tile_->head) - stats.lse_tangent, {});
    stats.lse_tangent += sums.p_tangent;
    stats.delta += sums.dz - read(params_.d_residual);
    stats.delta_tangent +=
        sums.dz_tangent - sums.p_tangent * sums.dz - read(params_.d_residual_tangent);
    this->write_stats(r, stats);
  }

  QueryStats stats_[2];
  Sums sums_[2];
  float dp_[1][kCount], dp_tangents_[1][kCount];
};

}  // namespace sdpa
