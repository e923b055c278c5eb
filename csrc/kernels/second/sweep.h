// What the tangent and the Hessian-vector product share: a warp holds 16 rows of a tile, and blocks
// stream past. A prime marks a tangent.
//
// Queries and keys play the same part, as do dO and values. So each side has a `front`, its queries
// or keys, and a `back`, its dO or values, and one body serves tiles of either side.
#pragma once

#include "second/moving_scores.h"
#include "second/products.h"
#include "second/walk.h"

namespace sdpa {

// C has the fields of SweepConfig (cuda/kernels/second/config.py). For each tile, a CTA calls
//
//   begin(tile)
//   start_dots(own, block), find_masks(step), finish_dots(), weigh(step, stats), add(block)
//   store()
//
// of a class that derives from this one, the second line once for each block. Only wgmma needs
// `finish_dots`.
template <class C>
class Sweep {
 public:
  using Params = typename C::Params;

  // The warp's rows start at the tile's row `strip`.
  DEVICE Sweep(const Params& params, int strip)
      : params_(params), call_(params.call), strip_(strip) {}

  // This needs no scores, so it can run while their matmuls do.
  DEVICE void find_masks(const SweepStep& step) {
    visible_ = {{~0u, ~0u}};
    if (warp_any(step.cover != Cover::kFull)) {
      visible_ = tile_->visibility.template visible<kCount>(call_, tile_->batch,
                                                            site(step).fragment, step.cover);
    }
    if constexpr (kDropout) kept_ = kept_by_dropout<kCount>(site(step));
  }

 protected:
  static constexpr int kCount = C::kColumns / 2, kPart = MovingScores<C>::kCount;

  DEVICE void begin(const SweepTile& tile) {
    tile_ = &tile;
    rules_ = Scores::of(call_, tile.batch);
    scale_tangent_ = C::kScaleTangent ? tile.batch.value_or(params_.moves.scale, 0.f) : 0;
  }

  DEVICE int row(int r) const { return tile_->first_row + strip_ + strip_row(r); }
  DEVICE bool exists(int r) const { return row(r) < (C::kOwnsKeys ? call_.keys : call_.queries); }
  DEVICE bool is_live(int r) const {
    return row(r) < (C::kOwnsKeys ? tile_->visibility.keys : tile_->visibility.queries);
  }

  // Of the step's columns from `column` on.
  DEVICE ScoreSite<C::kOwnsKeys> site(const SweepStep& step, int column = 0) const {
    int head = C::kOwnsKeys ? step.head : tile_->head;
    return {call_, tile_->batch, {{row(0), row(1)}, {head, head}, step.first_column + column}};
  }

  // S = Q K and S' = Q' K + Q K'.
  DEVICE void start_scores(auto& own, auto& block) {
    start_dots<kHeadDim>(scores_, own.front[0], strip_, block.front[0]);
    // Both sides add the terms in the same order, and so get the same bits.
    constexpr int kFirst = C::kOwnsKeys;
    start_dots<kHeadDim>(score_tangents_, own.front[1 - kFirst], strip_, block.front[kFirst]);
    start_dots<kHeadDim>(score_tangents_, own.front[kFirst], strip_, block.front[1 - kFirst], true);
  }

  // dP = dO V and dP' = dO V' + dO' V.
  DEVICE void start_dp(auto& dp, auto& dp_tangents, auto& own, auto& block) {
    constexpr int kFirst = C::kOwnsKeys;
    auto start = [&](auto& result, int ours, int theirs, bool accumulate) {
      start_dots<kValueDim>(result, own.back[ours], strip_, block.back[theirs], accumulate);
    };
    start(dp, 0, 0, false);
    start(dp_tangents, kFirst, 1 - kFirst, false);
    if constexpr (C::kCotangentTangent) start(dp_tangents, 1 - kFirst, kFirst, true);
  }

  // Of the thread's row r, in a tile of queries. A row that is not live has those of position 0.
  DEVICE QueryStats read_stats(int r) const { return stats_strip(r)->at(position(r) % 16); }
  DEVICE void write_stats(int r, const QueryStats& stats) const {
    stats_strip(r)->put(position(r) % 16, stats);
  }

  // Of the values from `first` on.
  DEVICE MovingScores<C> moving_scores(const SweepStep& step, int first) const {
    return {site(step, 2 * first), tile_->visibility,         params_.moves, rules_, scale_tangent_,
            scores_[0] + first,    score_tangents_[0] + first};
  }

  DEVICE float if_visible(int i, float logit) const { return visible_[i] ? logit : -infinity(); }

  // A bias's tangent or a score_mod's derivatives may be NaN where a key has no weight.
  static DEVICE float if_weighed(float p, float x) { return kHugeLogits && p == 0 ? 0 : x; }

  DEVICE float dropped(int i, float x) const { return kDropout && !kept_[i] ? 0 : x; }

  DEVICE float after_dropout(int i, float x) const {
    return kDropout ? dropped(i, x) * call_.dropout_gain : x;
  }

  // Where the thread's row r lies in a result, or null.
  template <class T>
  DEVICE T* place(const Tensor& result, int r) const {
    int head = tile_->head * params_.splits.value + tile_->split;
    return exists(r) ? tile_->batch.template at<T>(result, head, row(r)) : nullptr;
  }

  const Params& params_;
  const Call& call_;
  int strip_;
  const SweepTile* tile_;
  Scores rules_;
  float scale_tangent_;
  Bits<kCount> visible_, kept_;
  float scores_[1][kCount], score_tangents_[1][kCount];

 private:
  DEVICE u32 position(int r) const {
    return is_live(r) ? row(r) - stats_origin(tile_->visibility.queries) : 0;
  }

  DEVICE StatStrip* stats_strip(int r) const {
    return strip_at(params_.row_stats, tile_->batch, tile_->head, position(r));
  }
};

}  // namespace sdpa
