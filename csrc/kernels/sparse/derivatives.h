// What the backward kernels that gather share: their tiles' loads, and P and dS of a step.
#pragma once

#include "common/query_tile.h"
#include "sm80/derivatives.h"
#include "sparse/stream.h"

namespace sdpa {

// Loads a `stage`'s `keys` and `values`.
template <class C>
DEVICE void load_key_stage(auto& stage, const Call& call, const auto& item,
                           const KeyList<C::kBlockKV>& keys) {
  stage.keys.template load<C::kThreads>(threadIdx.x, rows_in(keys, call.key, item));
  stage.values.template load<C::kThreads>(threadIdx.x, rows_in(keys, call.value, item));
}

// Loads a `stage`'s `queries`, `d_out` and `stats`.
template <class C>
DEVICE void load_row_stage(auto& stage, const auto& params, const auto& item,
                           const RowList<C::kBlockQ>& rows) {
  const Call& call = params.call;
  const Batch& batch = item.batch;
  stage.queries.template load<C::kThreads>(threadIdx.x,
                                           rows.template in<QElement>(call, call.query, batch));
  stage.d_out.template load<C::kThreads>(
      threadIdx.x, rows.template in<OutElement>(call, params.gradients.d_out, batch));
  if (int row = threadIdx.x; row < C::kBlockQ) {
    int query = rows.queries[row];
    u32 position =
        query - origin_of(call.query_lengths, item.visibility.queries, params.stats_block);
    const float* stats = batch.at<const float>(params.gradients.row_stats, rows.heads[row]);
#pragma unroll
    for (int which = 0; which < kStats; ++which) {
      ptx::copy_word_async(ptx::shared_address(stage.stats.values + stat_index(row, Stat(which))),
                           stats + stat_index(position, Stat(which)), query < call.queries);
    }
  }
}

// Calls `take(site, row, p, ds, gradient)` for each strip of the warp's part of a step's scores. It
// starts at `row` and at `grid.column()`. P is after dropout, without its gain.
template <class C, Wanted kWanted, class Grid>
DEVICE void differentiate(const Call& call, const auto& item, Grid grid, float gain,
                          const RowList<C::kBlockQ>& rows, auto& of_rows,
                          const KeyList<C::kBlockKV>& keys, auto& of_keys, auto take) {
  if (!grid.has_part()) return;
  constexpr int kCount = Grid::kWidth / 2;
  typename Grid::Part p = {}, ds = {};
  multiply(p, rows_of(of_rows.queries, grid.row()), rows_of(of_keys.keys, grid.column()));
  multiply(ds, rows_of(of_rows.d_out, grid.row()), rows_of(of_keys.values, grid.column()));
#pragma unroll
  for (int strip = 0; strip < Grid::kStrips; ++strip) {
    int row = grid.row() + 16 * strip;
    ScoreSite<false, kListed> site = {call, item.batch,
                                      rows.fragment(row, keys.positions + grid.column())};
    auto stat = [&](Stat which, int i) {
      return of_rows.stats.values[row * kStats + stat_index(strip_row(row_of(i)), which)];
    };
    ScoreGradient<kCount, kWanted, true> gradient;
    gradient.to_probabilities(p[strip], Scores::of(call, item.batch), site,
                              BiasReader(site, item.visibility), stat);
    gradient.draw_dropout(site);
    gradient.to_gradients(ds[strip], p[strip], call, stat, gain);
    gradient.drop(p[strip]);
    int upper = site.fragment.row[0], lower = site.fragment.row[1];
    if (Cover cover = keys.cover(item.visibility, min(upper, lower), max(upper, lower));
        cover != Cover::kFull) {
      auto visible =
          item.visibility.template visible<kCount>(call, item.batch, site.fragment, cover);
      visible.fill_unset(p[strip], 0), visible.fill_unset(ds[strip], 0);
    }
    take(site, row, p[strip], ds[strip], gradient);
  }
}

template <class C>
using ListTile = QueryTile<C, C::kUsedRows, kListed>;

// The records of a CTA that holds rows.
template <class C>
struct ByQueryRecords {
  ListTile<C> item;
  RowList<C::kBlockQ> rows[1];
  KeyList<C::kBlockKV> keys[kStepLists];
};

// Runs `work(keys, stage)` for each step of such a CTA, and tells whether there was any.
template <class C>
DEVICE bool for_each_key_step(const auto& params, auto& shared, auto work) {
  const Call& call = params.call;
  if (threadIdx.x == 0) shared.item = ListTile<C>::at(call, params.schedule, blockIdx.x);
  __syncthreads();
  if (shared.item.keys.empty()) return false;
  list_rows(*shared.rows, call, shared.item);
  __syncthreads();
  auto& held = *shared.row_stages;
  load_row_stage<C>(held, params, shared.item, *shared.rows);
  stream_keys(
      shared.keys, call, shared.item,
      [&](const auto& keys, int stage) {
        load_key_stage<C>(shared.key_stages[stage], call, shared.item, keys);
      },
      [&](int stage, bool is_first) {
        if (is_first) round_tiles<C::kThreads>(held.queries, held.d_out);
        round_tiles<C::kThreads>(shared.key_stages[stage].keys, shared.key_stages[stage].values);
      },
      [&](const auto& keys, int stage) { work(keys, shared.key_stages[stage]); });
  return true;
}

}  // namespace sdpa
