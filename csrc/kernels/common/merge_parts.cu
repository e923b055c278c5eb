// Finishes the tiles whose keys a forward kernel has split. The order of every sum is fixed.
#include "common/partial.h"
#include "common/query_tile.h"

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  using Merged = MergedRow<Config::kRowLanes>;
  constexpr int kRowsAtOnce = Config::kThreads / Config::kRowLanes;
  constexpr int kPasses = ceil_div(Config::kUsedRows, kRowsAtOnce);
  const Call& call = params.call;
  Span tickets = first_parts(call, params.schedule);
  for (int unit = blockIdx.x; unit < tickets.size() * kPasses; unit += gridDim.x) {
    Ticket ticket = ticket_at<true>(call, params.schedule, tickets.begin + unit / kPasses);
    int row = unit % kPasses * kRowsAtOnce + threadIdx.x / Config::kRowLanes;
    if (ticket.split.before > 0 || row >= Config::kUsedRows) continue;
    auto item = QueryTile<Config, Config::kUsedRows>::at(call, params.schedule, ticket);
    Target target = {RowTarget::of(call, item, row), LseTarget::of(call, item, row)};
    if (!target.out) continue;
    Merged merged;
    merged.absorb_all<Config::kPartsAtOnce>(partial_rows(params.partials, item) + row,
                                            ticket.stride * Config::kBlockQ,
                                            ticket.split.after + 1);
    merged.finish(call, target);
  }
}
