// Attention over a part of a row's keys, and how such parts are merged.
#pragma once

#include "common/epilogue.h"

namespace sdpa {

// One row's attention over some keys, not yet normalised. A partial result is a tile's rows.
struct alignas(16) PartialRow {
  float values[kValueDim];
  RowSums sums;
  float max_logit;
  float unused[5];  // spreads the rows of a fragment over the banks
};

// All that finishing a row needs, worked out while its keys load.
struct alignas(16) Target : RowTarget, LseTarget {};

// The result of a part of a QueryTile, among those that merge_parts.h reads.
template <class Item>
DEVICE PartialRow* partial_rows(const Tensor& scratch, const Item& item) {
  return static_cast<PartialRow*>(scratch.data) + item.slot * Item::kRows;
}

// These put a warp's strip of 16 rows in a partial result, as far as the tile has rows. The first
// gives the `factor` that the second takes.
template <class Rows>
DEVICE void write_sums(PartialRow* strip, int rows, const Rows& softmax, float unit,
                       float (&factor)[2]) {
  RowSums sums = softmax.own_sums(unit);
  float max_logit = softmax.own_max_logit(unit), correction = softmax.own_correction();
  if (int row = strip_row(lane_index() % 2); row < rows && lane_index() % 4 < 2) {
    strip[row].sums = sums;
    if constexpr (kMaxLogit) strip[row].max_logit = max_logit;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    factor[r] = kSumsRoundedWeights ? __shfl_sync(kAllLanes, correction, r, 4) : 1;
  }
}

template <int kCount>
DEVICE void write_values(PartialRow* strip, int rows, const float (&values)[kCount],
                         const float (&factor)[2], int first_column) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (strip_row(r) >= rows) continue;
    store_row(strip[strip_row(r)].values + first_column, values, r, factor[r],
              kValueDim - first_column);
  }
}

// Both. Of warps that share the rows, that with the first columns writes the sums.
template <int kCount, class Rows>
DEVICE void write_strip(PartialRow* strip, int rows, const float (&values)[kCount],
                        const Rows& softmax, float unit, int first_column = 0) {
  float factor[2];
  write_sums(strip, first_column ? 0 : rows, softmax, unit, factor);
  write_values(strip, rows, values, factor, first_column);
}

// A lane's columns of a row that kLanes lanes merge.
template <int kLanes>
class MergedRow {
 public:
  static constexpr int kFours = ceil_div(kValueDim, 4 * kLanes);

  // Adds the first `count` of kMost rows, `stride` apart.
  template <int kMost>
  DEVICE void absorb(const PartialRow* rows, int stride, int count) {
    absorb<kMost>([&](int i) { return rows + i * stride; }, count);
  }

  // The same of the rows that `row_at(i)` points to.
  template <int kMost, class RowAt>
  DEVICE void absorb(RowAt row_at, int count) {
    RowSums stats[kMost];
    float highest = max_;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      stats[i] = i < count ? row_at(i)->sums : RowSums{-infinity(), 0};
      highest = fmaxf(highest, stats[i].max);
      if (kMaxLogit && i < count) max_logit_ = fmaxf(max_logit_, row_at(i)->max_logit);
    }
    float origin = highest == -infinity() ? 0 : highest;
    float kept = ptx::exp2((max_ - origin) * kLog2E);
    max_ = highest;
    sum_ *= kept;
    for_each_four([&](float4& own, int) { own = times(own, kept); });
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      float weight = ptx::exp2((stats[i].max - origin) * kLog2E);
      sum_ = fmaf(weight, stats[i].sum, sum_);
      for_each_four([&](float4& own, int column) {
        float4 x = {};
        if (i < count) x = *reinterpret_cast<const float4*>(row_at(i)->values + column);
        own = make_float4(fmaf(weight, x.x, own.x), fmaf(weight, x.y, own.y),
                          fmaf(weight, x.z, own.z), fmaf(weight, x.w, own.w));
      });
    }
  }

  template <int kMostAtOnce = 8>
  DEVICE void absorb_all(const PartialRow* rows, int stride, int count) {
    constexpr int kAtOnce = kFours * kMostAtOnce <= 16 ? kMostAtOnce : 2;
#pragma unroll 1
    for (int i = 0; i < count; i += kAtOnce) absorb<kAtOnce>(rows + i * stride, stride, count - i);
  }

  template <int kAtOnce, class RowAt>
  DEVICE void absorb_each(RowAt row_at, int count) {
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      absorb<kAtOnce>([&](int i) { return row_at(first + i); }, count - first);
    }
  }

  DEVICE void write(PartialRow& row) {
    for_each_four(
        [&](float4& x, int column) { *reinterpret_cast<float4*>(row.values + column) = x; });
    if (lane() == 0) row.sums = {max_, sum_};
    if (kMaxLogit && lane() == 0) row.max_logit = max_logit_;
  }

  DEVICE void finish(const Call& call, const Target& target) {
    RowTotal total = target.total(call, {max_, sum_}, max_logit_);
    if (lane() == 0) target.store(call, total, target.out);
    float factor = total.factor;
    for_each_four([&](float4& x, int column) {
      // A row that saw nothing is zero, whatever the values that it passed over held.
      float4 y = factor == 0 ? float4{} : times(x, factor);
      store(target.out + column, y);
      if constexpr (kOutError) {
        float lost[8] = {y.x, y.y, 0, 0, y.z, y.w};  // as one row of a strip
        keep_out_error(lost, 0, 1);
        store(matching_place<bf16>(call, call.out_error, target.out) + column,
              {lost[0], lost[1], lost[4], lost[5]});
      }
    });
  }

 private:
  static DEVICE int lane() { return threadIdx.x % kLanes; }

  static DEVICE float4 times(float4 x, float y) {
    return make_float4(x.x * y, x.y * y, x.z * y, x.w * y);
  }

  template <class T>
  static DEVICE void store(T* target, float4 x) {
    if constexpr (kSame<T, float>) {
      *reinterpret_cast<float4*>(target) = x;
    } else {
      *reinterpret_cast<uint2*>(target) =
          make_uint2(ptx::pack<T>(x.x, x.y), ptx::pack<T>(x.z, x.w));
    }
  }

  template <class Visit>
  DEVICE void for_each_four(Visit&& visit) {
#pragma unroll
    for (int j = 0; j < kFours; ++j) {
      int column = 4 * (j * kLanes + lane());
      if (4 * (j + 1) * kLanes <= kValueDim || column < kValueDim) visit(values_[j], column);
    }
  }

  float max_ = -infinity(), sum_ = 0, max_logit_ = -infinity();
  float4 values_[kFours] = {};
};

}  // namespace sdpa
