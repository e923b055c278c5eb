// Finishes the tiles whose keys a forward kernel has split. The order of every sum is fixed.
#pragma once

#include "common/partial.h"
#include "common/query_tile.h"

namespace sdpa {

// The share of `thread`, one of kThreads, in `cta`, one of `ctas`. kRowLanes lanes merge a row, and
// load kPartsAtOnce parts at a time. C is that of a QueryTile, with kUsedRows.
template <class C, int kThreads, int kRowLanes, int kPartsAtOnce>
DEVICE void merge_parts(const typename C::Params& params, u32 thread, int cta, int ctas) {
  constexpr int kRowsAtOnce = kThreads / kRowLanes, kPasses = ceil_div(C::kUsedRows, kRowsAtOnce);
  const Call& call = params.call;
  Span tickets = first_parts(call, params.schedule);
#pragma unroll 1
  for (int unit = cta; unit < tickets.size() * kPasses; unit += ctas) {
    Ticket ticket = ticket_at<true>(call, params.schedule, tickets.begin + unit / kPasses);
    int row = unit % kPasses * kRowsAtOnce + thread / kRowLanes;
    if (ticket.split.before > 0 || row >= C::kUsedRows) continue;
    auto item = QueryTile<C, C::kUsedRows>::at(call, params.schedule, ticket);
    Target target = {RowTarget::of(call, item, row), LseTarget::of(call, item, row)};
    if (!target.out) continue;
    MergedRow<kRowLanes> merged;
    merged.template absorb_all<kPartsAtOnce>(partial_rows(params.partials, item) + row,
                                             ticket.stride * C::kBlockQ, ticket.split.after + 1);
    merged.finish(call, target);
  }
}

}  // namespace sdpa
