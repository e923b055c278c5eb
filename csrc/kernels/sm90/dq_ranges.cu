// Finds the tiles that take turns at each block of queries (sm90/dq_turns.h), in a call with
// segments: those from the first that the block may see to the last. A warp takes one block.
#include "common/gradients.h"
#include "sm90/dq_turns.h"

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  constexpr int kRows = Config::kBlockQ, kKeys = Config::kBlockKV;
  const Call& call = params.call;
  for_each_strip<Config::kThreads>(call, params.ranges.rows, 1, [&](const StripItem& item) {
    Batch batch(call, item.batch);
    Visibility visibility = Visibility::of(call, batch);
    int first_row = origin_of(call.query_lengths, visibility.queries, kRows) + item.strip * kRows;
    int origin = origin_of(call.key_lengths, visibility.keys, kKeys);
    Span rows = {first_row, first_row + kRows};
    Span band = tiles_in_band<kKeys>(visibility, rows, origin);
    // A block that sees nothing gets one tile, which writes its zeros.
    int first = band.end - 1, last = -1;
    for (int tile = band.begin + lane_index(); tile < band.end; tile += 32) {
      Span keys = {origin + tile * kKeys, origin + (tile + 1) * kKeys};
      if (visibility.cover(call, batch, {0, 1}, rows, keys) != Cover::kEmpty)
        first = min(first, tile), last = tile;
    }
    first = __reduce_min_sync(kAllLanes, first);
    last = max(__reduce_max_sync(kAllLanes, last), first);
    if (lane_index() == 0) range_at(params.ranges, item.batch, item.strip) = {first, last + 1};
  });
}
