// The two ends of a tile in the kernels that find dQ by themselves.
#pragma once

#include "common/score_gradient.h"
#include "sm90/query_inputs.h"

namespace sdpa {

// dO travels with the queries.
struct QueryGradientInputs : ForwardInputs {
  static DEVICE void with_queries(const auto& params, auto& shared, auto visit) {
    ForwardInputs::with_queries(params, shared, visit);
    visit(shared.d_out, params.d_out_map, params.gradients.d_out);
  }

  static DEVICE void store_empty(const auto& params, const auto& tile) {
    store_zeros<QElement, kHeadDim>(params.call, params.gradients.d_query, tile);
  }
};

// The stats of a thread's two rows. One that is not live takes those of one that is, and is
// cleared at the end. prepare.cu wrote them for blocks of kStatsBlock queries.
template <int kStatsBlock>
struct RowStats {
  float values[2][kStats];

  DEVICE void read(const auto& params, const auto& tile, int strip) {
    int live = tile.visibility.queries;
    int origin = origin_of(params.call.query_lengths, live, kStatsBlock);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = strip + strip_row(r);
      const float* stats =
          tile.batch.template at<float>(params.gradients.row_stats, tile.head(row));
      stats += stat_index(u32(min(tile.query(row), live - 1) - origin), Stat(0));
#pragma unroll
      for (int stat = 0; stat < kStats; ++stat) {
        values[r][stat] = __ldg(stats + stat_index(0, Stat(stat)));
      }
    }
  }

  DEVICE float operator()(Stat which, int i) const { return values[row_of(i)][which]; }
};

// Writes a strip's dQ from column kFirst on, and adds its part of the scale's gradient. No row has
// more than two such parts, so their order does not matter.
template <int kFirst = 0, int kCount>
DEVICE void store_query_gradient(const auto& params, const auto& tile, int strip,
                                 float (&dq)[kCount], float gain) {
  const Call& call = params.call;
  const auto& gradients = params.gradients;
  Batch batch = tile.batch;
  float scale = without_gain(Scores::of(call, batch).scale, gain);
  scale = unscaled(scale, kVectorQ, call, batch, tile.key_head);
  for_both_rows([&](int r) {
    int row = strip + strip_row(r);
    int query = tile.is_used(row) ? tile.query(row) : call.queries, head = tile.head(row);
    bool live = query < tile.visibility.queries;
    if (call.query_lengths.data && !live) clear_row(dq, r);
    QElement* target = batch.at<QElement>(gradients.d_query, head, query) + kFirst;
    store_row(query < call.queries ? target : nullptr, dq, r, scale, kHeadDim - kFirst);
    if (kScaleFirst && gradients.d_scale.data) {
      const QElement* own = batch.at<QElement>(call.query, head, query) + kFirst;
      float dot = dot_with_query<kHeadDim - kFirst>(live ? own : nullptr, dq, r);
      if (live && lane_index() % 4 == 0) {
        atomicAdd(batch.at<float>(gradients.d_scale, head, query), without_gain(dot, gain));
      }
    }
  });
}

}  // namespace sdpa
