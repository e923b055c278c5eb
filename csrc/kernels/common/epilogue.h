// Finishes a row of the forward pass, in every family: its sink, padding, logsumexp and scale.
#pragma once

#include "common/softmax.h"

namespace sdpa {

// Where a row's results go. It can be worked out before the row's keys have arrived.
struct alignas(16) RowTarget {
  OutElement* out;  // null for a row that the call does not have
  float* lse;
  float* lse_error;
  float sink;
  bool is_live;

  // `is_used` is false for the rows that a tile's packing leaves over.
  template <class Item>
  static DEVICE RowTarget of(const Call& call, const Item& item, int row, bool is_used = true) {
    const Batch& batch = item.batch;
    u32 query = is_used ? item.query(row) : call.queries, head = item.head(row);
    bool is_live = int(query) < item.visibility.queries;
    float sink = sink_of(call, batch, head);
    OutElement* out = batch.at<OutElement>(call.out, head, query);
    return {int(query) < call.queries ? out : nullptr, batch.at<float>(call.residual, head, query),
            batch.at<float>(call.residual_error, head, query), is_live ? sink : -infinity(),
            is_live};
  }

  // Gives the factor of the row's output, which is 0 if it saw nothing. The lanes that share the
  // row all call it, and the one that `writes` stores the logsumexp.
  DEVICE float finish(const Call& call, RowSums row, bool writes) const {
    float top = row.max, sum = is_live ? row.sum : 0;
    float share = sum == 0 ? 0 : 1;
    if (sink != -infinity()) {
      float highest = sum == 0 ? sink : fmaxf(top, sink);
      if (sum != 0) share = ptx::exp2((top - highest) * kLog2E);
      sum = fmaf(sum, share, ptx::exp2((sink - highest) * kLog2E));
      top = highest;
    }
    bool is_empty = sum == 0;
    float logarithm = ptx::log2(sum) * kLn2;
    float total = is_empty ? -infinity() : top + logarithm;
    if (writes && out) {
      *lse = total;
      if (call.residual_error.data) *lse_error = is_empty ? 0 : (top - total) + logarithm;
    }
    return is_empty ? 0 : share * ptx::reciprocal(sum) * (kDropout ? call.dropout_gain : 1);
  }
};

}  // namespace sdpa
