// A warp's attention weights, for 16 rows and a block of keys: the scores once more, less each
// row's logsumexp. C has the fields of WeightsConfig (cuda/kernels/weights/config.py).
#pragma once

#include "sparse/attention.h"

namespace sdpa {

// Those of a thread's two rows. A row that is not live has -inf, as has one that sees no key.
struct Residuals {
  float logsumexp[2], error[2];

  // `first_row` is that of the sequence.
  static DEVICE Residuals of(const Call& call, const auto& item, const auto& fragment,
                             int first_row = 0) {
    Residuals found = {{-infinity(), -infinity()}, {}};
    for_both_rows([&](int r) {
      if (fragment.row[r] >= item.visibility.queries) return;
      auto read = [&](const Tensor& array) {
        return __ldg(item.batch.template at<const float>(array, fragment.head[r],
                                                         first_row + fragment.row[r]));
      };
      found.logsumexp[r] = read(call.residual), found.error[r] = read(call.residual_error);
    });
    return found;
  }
};

// The warp's rows start at `row` of `queries`.
template <class C, int kAlignment>
DEVICE void find_weights(float (&values)[C::kBlockKV / 2], const auto& item,
                         const ScoreSite<false, kAlignment>& site, Cover cover, auto& queries,
                         int row, auto& stage, const Residuals& residuals) {
  constexpr int kCount = C::kBlockKV / 2;
  const Call& call = site.call;
  auto& strips = reinterpret_cast<float (&)[1][kCount]>(values);
  if constexpr (C::kWgmma) {
    dot_rows<kHeadDim>(strips, queries, row, stage.keys);
  } else {
    find_scores(strips, rows_of(queries, row), stage.keys, stage.key_scales,
                head_scale<false>(call, item));
  }
  Scores scores = Scores::of(call, item.batch);
  scores.apply(values, site, BiasReader(site, item.visibility));
  if (cover != Cover::kFull) {
    item.visibility.template visible<kCount>(call, item.batch, site.fragment, cover)
        .fill_unset(values, -infinity());
  }
  const float *logsumexp = residuals.logsumexp, *error = residuals.error;
  float factor = Scores::scale_log2_of(call),
        offsets[2] = {-logsumexp[0] * kLog2E, -logsumexp[1] * kLog2E};
  float both = fabsf(logsumexp[0]) + fabsf(logsumexp[1]);
  if (kHugeLogits || warp_any(is_far(both, kLog2E) || isnan(both))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int r = row_of(i);
      float below = relative_to(__fmul_rn(values[i], scores.unit), logsumexp[r]);
      bool counts = values[i] != -infinity() && logsumexp[r] != -infinity();
      values[i] = counts ? (below > 0 ? 0 : below) - error[r] : -infinity();
    }
    factor = kLog2E, offsets[0] = offsets[1] = 0;
  }
  // With no branch after them, the sums can run between the exponentials.
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = ptx::exp2(fmaf(values[i], factor, offsets[row_of(i)]));
}

// Calls `put(column, sum)`, in some lane, for each column of a warp's strip. `value(slot)` is the
// sum of the thread's own rows.
template <int kColumns>
DEVICE void sum_columns(auto value, auto put) {
#pragma unroll
  for (int slot = 0; slot < kColumns / 4; slot += 2) {
    float even = value(slot), odd = value(slot + 1);
    bool has_odd = lane_index() & 4;
    float sum = (has_odd ? odd : even) + __shfl_xor_sync(kAllLanes, has_odd ? even : odd, 4);
    sum += __shfl_xor_sync(kAllLanes, sum, 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 16);
    if (lane_index() < 8) put(strip_column(slot) + has_odd, sum);
  }
}

// Where a QueryTile's sums for its listed keys go, for places.cu.
template <class C>
DEVICE float* listed_weights(const Tensor& array, const auto& tile) {
  int tiles_before = tile.row_of(tile.queries.begin) / (C::kUsedRows / C::kPack);
  return tile.batch.template at<float>(array, tile.first_head / C::kPack, tiles_before);
}

// Writes "all", or adds to "keys". Both start as zeros, and a score that does not exist is hidden.
template <class C, int kAlignment>
DEVICE void scatter_weights(const Tensor& target, const ScoreSite<false, kAlignment>& site,
                            const float (&weights)[C::kBlockKV / 2], int first_row = 0) {
  const auto& [call, batch, fragment] = site;
#pragma unroll
  for (int i = 0; i < C::kBlockKV / 2; ++i) {
    if (weights[i] == 0) continue;
    int head = fragment.head[row_of(i)], key = fragment.column(slot_of(i));
    if constexpr (C::kWantsAll) {
      *batch.template at<float>(target, head, first_row + fragment.row[row_of(i)], key) =
          weights[i];
    } else {
      atomicAdd(batch.template at<float>(target, head, key), weights[i]);
    }
  }
}

}  // namespace sdpa
