// A warp's forward pass over gathered rows and keys, for by_query.cu and by_key.cu.
#pragma once

#include "common/softmax.h"
#include "sm80/key_tiles.h"
#include "sparse/stream.h"

namespace sdpa {

// Loads a `stage`: its `keys`, its `values` unless kLatent, and their scales where each has one.
template <class C>
DEVICE void load_stage(auto& stage, const Call& call, const auto& item,
                       const KeyList<C::kBlockKV>& keys) {
  gather<C::kThreads>(stage.keys, rows_in(keys, call.key, item));
  if constexpr (!C::kLatent) {
    gather<C::kThreads>(*stage.values, rows_in(keys, call.value, item));
  }
  if (int i = threadIdx.x; i < C::kBlockKV && (kTokenKeyScale || kTokenValueScale)) {
    PageSlot slot = PageSlot::of_row(call, keys.rows[i]);
    bool is_live = keys.rows[i] != kNoRow;
    if constexpr (kTokenKeyScale) stage.key_scales->load(call, item, i, slot, is_live);
    if constexpr (kTokenValueScale) stage.value_scales->load(call, item, i, slot, is_live);
  }
}

template <class C>
DEVICE auto& values_of(auto& stage) {
  if constexpr (C::kLatent) {
    return stage.keys;
  } else {
    return *stage.values;
  }
}

template <class C>
DEVICE void make_stage_ready(auto& stage) {
  make_ready<C::kThreads>(stage.keys);
  if constexpr (!C::kLatent && !C::kWgmma) make_ready<C::kThreads>(*stage.values);
}

// Of a warp's strip. A row that is not live needs no masking, since it counts for nothing.
DEVICE Cover cover_of(const ScoreSite<false, kListed>& site, const auto& item, const auto& keys) {
  int upper = site.fragment.row[0], lower = site.fragment.row[1];
  int first = min(min(upper, lower), item.visibility.queries - 1);
  int last = max(upper, lower) < site.call.queries ? max(upper, lower) : first;
  return keys.cover(item.visibility, first, last);
}

// C has the fields of ForwardConfig (cuda/kernels/sparse/forward.py).
template <class C>
struct WarpAttention {
  static constexpr int kRows = C::kBlockQ / (C::kThreads / 32 / C::kColumnParts);
  static constexpr int kStrips = kRows / 16, kCount = C::kBlockKV / 2;

  int row = warp_index() / C::kColumnParts * kRows;
  int column = warp_index() % C::kColumnParts * C::kOwnColumns;
  Softmax<LazyRowMax<false>> softmax[kStrips];
  float out[kStrips][C::kOwnColumns / 2] = {};

  DEVICE WarpAttention() {
#pragma unroll
    for (auto& strip : softmax) strip.reset();
  }

  template <bool kIsOnlyStep>
  DEVICE void add(const Call& call, const auto& item, const RowList<C::kBlockQ>& rows,
                  auto& queries, const KeyList<C::kBlockKV>& keys, auto& stage) {
    float values[kStrips][kCount] = {};
    if constexpr (C::kWgmma) {
      dot_rows<kHeadDim>(values, queries, row, stage.keys);
    } else {
      find_scores(values, rows_of(queries, row), stage.keys, stage.key_scales,
                  head_scale<false>(call, item));
    }
    Scores scores = Scores::of(call, item.batch);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      ScoreSite<false, kListed> site = {call, item.batch,
                                        rows.fragment(row + 16 * strip, keys.positions)};
      scores.apply(values[strip], site, BiasReader(site, item.visibility));
      if (Cover cover = cover_of(site, item, keys); cover != Cover::kFull) {
        mask_scores(values[strip], item.visibility, site, cover);
      }
      float factor[2];
      if (softmax[strip].update(call, values[strip], factor) && !kIsOnlyStep) {
        scale_rows(out[strip], factor);
      }
      if constexpr (kDropout) kept_by_dropout<kCount>(site).fill_unset(values[strip], 0);
    }
    if constexpr (C::kWgmma) {
      u32 weights[kCount / 2];
      pack_values<QElement>(weights, values[0]);
      start_matmul(out[0], weights, values_of<C>(stage).columns_from(0), !kIsOnlyStep);
      finish_matmuls<0>(out[0], weights);
    } else {
      add_values<QElement>(out, values, values_of<C>(stage), stage.value_scales, column);
    }
  }
};

}  // namespace sdpa
