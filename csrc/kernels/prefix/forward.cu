// Finds and reads shared prefixes with mma.sync. On Hopper the forward kernels do, with the same
// tiles.
#include "decode/key_loop.h"
#include "prefix/search.h"
#include "prefix/tile.h"

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  using Tile = PrefixTile<Config>;
  struct Records {
    Tile tile;
  };
  if (!may_have_shared_prefixes<Config>(params)) return;
  find_shared_prefixes<Config>(params);
  const Call& call = params.call;
  auto& shared = shared_memory<Config::SharedMemory<Records>>();
  auto role = WarpRole<Config>::own();
  for (int ticket = blockIdx.x; ticket < Tile::count(params); ticket += gridDim.x) {
    if (threadIdx.x == 0) shared.tile = Tile::at(params, ticket);
    __syncthreads();
    const Tile& tile = shared.tile;
    KeyLoop<Config, Tile> loop = {call, tile, role};
    loop.run(shared.tiles, [&](int row) { return tile.query_source(call, row); }, [] {});
    loop.write(partial_rows(params.partials, tile), tile.rows(call));
    __syncthreads();
  }
}
