// Finishes a row of the forward pass, in every family: its sink, padding, logsumexp and scale.
#pragma once

#include "common/softmax.h"

namespace sdpa {

// The place in another result that matches `out`. Its rows are `narrower` times narrower.
template <class T>
DEVICE T* matching_place(const Call& call, const Tensor& result, OutElement* out,
                         int narrower = 1) {
  if (!out) return nullptr;
  return static_cast<T*>(result.data) + (out - static_cast<OutElement*>(call.out.data)) / narrower;
}

// Replaces the thread's row r by what is lost when it is stored, times `factor`.
template <int kCount>
DEVICE void keep_out_error(float (&values)[kCount], int r, float factor) {
#pragma unroll
  for (int i = 2 * r; i < kCount; i += 4) {
    float2 exact = make_float2(__fmul_rn(values[i], factor), __fmul_rn(values[i + 1], factor));
    float2 stored = kSame<OutElement, float> ? exact : as_operand<OutElement>(exact.x, exact.y);
    values[i] = exact.x - stored.x, values[i + 1] = exact.y - stored.y;
  }
}

// Writes the thread's row r of the output, and of its error, from column `first` on. The whole
// warp calls it.
template <int kCount>
DEVICE void store_out(const Call& call, OutElement* out, float (&values)[kCount], int r,
                      float factor, int first = 0) {
  if constexpr (kOutError && kCount > 32 && kCount % 16 == 0) {
    // A piece at a time, so that each frees its registers before the next needs more.
#pragma unroll
    for (int i = 0; i < kCount; i += 16) {
      store_out(call, out, reinterpret_cast<float (&)[16]>(values[i]), r, factor, first + 2 * i);
    }
    return;
  }
  if (out) out += first;
  store_row(out, values, r, factor, kValueDim - first);
  if constexpr (kOutError) {
    keep_out_error(values, r, factor);
    store_row(matching_place<bf16>(call, call.out_error, out), values, r, 1, kValueDim - first);
  }
}

// A finished row.
struct RowTotal {
  float factor;  // of its output; 0 if it saw nothing
  float lse, lse_error, max_logit;
};

// Where a row's logsumexp goes.
struct LseTarget {
  float *lse, *error;

  template <class Item>
  static DEVICE LseTarget of(const Call& call, const Item& item, int row) {
    u32 query = item.row_of(item.query(row)), head = item.head(row);
    float* lse = item.batch.template at<float>(call.residual, head, query);
    if constexpr (kErrorLikeResidual) {
      u64 distance = u64(call.residual_error.data) - u64(call.residual.data);
      return {lse, reinterpret_cast<float*>(u64(lse) + distance)};
    }
    return {lse, item.batch.template at<float>(call.residual_error, head, query)};
  }

  // `out` is the row's output.
  DEVICE void store(const Call& call, const RowTotal& total, OutElement* out) const {
    *lse = total.lse;
    if (call.residual_error.data) *error = total.lse_error;
    if constexpr (kMaxLogit)
      *matching_place<float>(call, call.max_logit, out, kValueDim) = total.max_logit;
  }
};

// What finishes a row, and where its output goes. It can be worked out before its keys arrive.
struct RowTarget {
  OutElement* out;  // null for a row that the call does not have
  float sink;
  bool exists, is_live;

  // `is_used` is false for the rows that a tile's packing leaves over.
  template <bool kMayHaveSink = true, class Item>
  static DEVICE RowTarget of(const Call& call, const Item& item, int row, bool is_used = true) {
    const Batch& batch = item.batch;
    u32 query = is_used ? item.query(row) : call.queries, head = item.head(row);
    bool is_live = int(query) < item.visibility.queries;
    float sink = kMayHaveSink ? sink_of(call, batch, head) : -infinity();
    // As a sink, a key that cannot be read reaches the row however its keys were split.
    if (item.sees_past_table(call, query)) sink = not_a_number();
    OutElement* out = batch.at<OutElement>(call.out, head, u32(item.row_of(query)));
    bool exists = int(query) < item.own_rows(call);
    return {exists ? out : nullptr, is_live ? sink : -infinity(), exists, is_live};
  }

  DEVICE RowTotal total(const Call& call, RowSums row, float max_logit) const {
    float top = row.max, sum = is_live ? row.sum : 0;
    float share = sum == 0 ? 0 : 1;
    if (sink != -infinity()) {
      float highest = sum == 0 ? sink : fmaxf(top, sink);
      if (sum != 0) share = ptx::exp2((top - highest) * kLog2E);
      sum = fmaf(sum, share, ptx::exp2((sink - highest) * kLog2E));
      top = highest;
    }
    if (sum == 0) return {0, -infinity(), 0, -infinity()};
    float logarithm = ptx::log2(sum) * kLn2, lse = top + logarithm;
    float factor = share * ptx::reciprocal(sum) * (kDropout ? call.dropout_gain : 1);
    return {factor, lse, (top - lse) + logarithm, max_logit};
  }
};

// Where a thread's two finished rows go, and what normalises them.
struct Epilogue {
  OutElement* out[2];
  float factor[2];

  // Stores the logsumexps of the warp's strip, which starts at row `strip` of the item.
  // Even lanes finish the upper row and odd lanes the lower, which halves the instructions.
  // Unless kWithOut, `out` is left null.
  template <bool kWithOut = true, class Item, class Rows>
  static DEVICE Epilogue of(const Call& call, const Item& item, int strip, const Rows& softmax,
                            float unit) {
    int row = strip + strip_row(lane_index() % 2);
    bool is_used = item.is_used(row);
    auto find = [&] { return RowTarget::of<false>(call, item, row, is_used); };
    RowTarget target = find();
    RowSums sums = softmax.own_sums(unit);
    float max_logit = softmax.own_max_logit(unit);
    // Short tiles notice even the steps that a call with no sinks would skip one by one.
    RowTotal total = call.sinks.data
                         ? RowTarget::of(call, item, row, is_used).total(call, sums, max_logit)
                         : target.total(call, sums, max_logit);
    if (target.exists && lane_index() % 4 < 2) {
      LseTarget::of(call, item, row).store(call, total, target.out);
    }
    // Found anew, the output's address holds no registers while the logsumexp is stored.
    __syncwarp();
    if constexpr (kWithOut) target = find();
    float factor = total.factor * softmax.own_correction();
    Epilogue epilogue = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      epilogue.factor[r] = __shfl_sync(kAllLanes, factor, r, 4);
      if constexpr (!kWithOut) continue;
      epilogue.out[r] =
          reinterpret_cast<OutElement*>(__shfl_sync(kAllLanes, u64(target.out), r, 4));
    }
    return epilogue;
  }
};

}  // namespace sdpa
