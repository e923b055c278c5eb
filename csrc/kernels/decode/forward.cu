// The forward pass for calls with few tiles (Flash-Decoding): CTAs split the keys and join their
// results, with those of any shared prefixes.
#include "common/tile_queue.h"
#include "decode/combine.h"
#include "decode/key_loop.h"
#include "decode/prefix_parts.h"
#include "decode/schedule.h"

namespace sdpa {

template <class C>
DEVICE void attend(const typename C::Params& params, const SplitItem& item, const WarpRole<C>& role,
                   int cta) {
  const Call& call = params.call;
  int rows = item.rows();
  // The tiles, and later the warps' partial results in their place.
  auto& shared = shared_memory<typename C::template SharedMemory<Nothing>>();
  KeyLoop<C, SplitItem> loop = {call, item, role};
  loop.run(
      shared.tiles,
      [&](int row) {
        int query = item.query(row);
        return RowSource<QElement>{
            item.batch.at<const QElement>(call.query, item.head(row), item.row_of(query)),
            row < rows && query < item.visibility.queries};
      },
      [&] {
        if (int row = threadIdx.x; row < rows) {
          shared.targets[row] = {RowTarget::of(call, item, row), LseTarget::of(call, item, row)};
        }
        if (threadIdx.x == 0) shared.split = item.split;
        if constexpr (C::kAddsPrefixes) shared.prefixes->template fetch<C::kThreads>(params, item);
      });
  __syncthreads();  // the partial results take the tiles' place
  loop.write(shared.parts + role.split * rows, rows);
  combine<C::kThreads, 0, C::kWarpSplits, C::kRowLanes>(
      call, rows, shared.split, shared.targets, shared.parts,
      Exchange<C::kFlagBytes>(params.partials, cta), params.tree, threadIdx.x,
      [&](auto& merged, int row) {
        if constexpr (C::kAddsPrefixes) shared.prefixes->add_to(merged, params, row);
      });
}

template <class C>
DEVICE void run_cta(const typename C::Params& params) {
  auto role = WarpRole<C>::own();
  int cta = blockIdx.x;
  if constexpr (C::kDrawsTickets) {
    int& drawn = ptx::shared_memory<int>();
    if (warp_index() == 0) cta = start_order(params.tile_queue);
    if (threadIdx.x == 0) drawn = cta;
    __syncthreads();
    cta = drawn;
    __syncthreads();
  }
  SplitScheduler<C>(params, cta).for_each_item([&](const SplitItem& item) {
    attend<C>(params, item, role, cta);
  });
  if constexpr (C::kAddsPrefixes) PrefixParts::wipe_mark(params);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, sdpa::Config::kResidentCtas)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::run_cta<sdpa::Config>(params);
}
