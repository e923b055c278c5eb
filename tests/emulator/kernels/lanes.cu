// Each row of `out` is what the 32 lanes get from one warp-wide or scalar instruction.
#include "common/tensor.h"
#include "ptx/barrier.h"
#include "ptx/math.h"

using namespace sdpa;

struct Params {
  Tensor ints, floats, out;
};

struct Shared {
  uint4 rows[32];
};

extern "C" __global__ void __launch_bounds__(32)
    KERNEL_NAME(const __grid_constant__ Params params) {
  constexpr u32 kAll = 0xffffffff;
  int lane = threadIdx.x;
  int n = static_cast<const int*>(params.ints.data)[lane];
  float x = static_cast<const float*>(params.floats.data)[lane];
  u32* next = static_cast<u32*>(params.out.data) + lane;
  auto give = [&](u32 value) { *next = value, next += 32; };

  give(__shfl_sync(kAll, n, 3 * lane));
  give(__shfl_sync(kAll, n, 1, 8));
  give(__shfl_up_sync(kAll, n, 3));
  give(__shfl_down_sync(kAll, n, 3, 16));
  give(__shfl_xor_sync(kAll, n, 5));
  give(__ballot_sync(kAll, n > 0));
  give(__all_sync(kAll, n > 0));
  give(__reduce_min_sync(kAll, n));
  give(__reduce_max_sync(kAll, u32(n)));
  give(__reduce_add_sync(lane < 16 ? 0xffff : 0xffff0000, n));

  give(ptx::pack<bf16>(x, 1));
  give(ptx::pack<f16>(x, 1));
  give(__float_as_uint(ptx::to_float(f16{u16(ptx::pack<f16>(x, 0))})));
  give(ptx::round_to_tf32(x));

  // Matrix i's element (row, column) is 64i + 8row + column, and is stored transposed.
  u32 four[4];
  for (int i = 0; i < 4; ++i) four[i] = (64 * i + 2 * lane) * 0x10001 + 0x10000;
  uint4& row = ptx::shared_memory<Shared>().rows[lane];
  ptx::store_matrices<true>(ptx::shared_address(&row), four);
  __syncwarp();
  give(row.y);
}
