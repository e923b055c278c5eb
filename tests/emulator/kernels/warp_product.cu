// d[16 x 8] = c + a b with one mma.sync. Operands come by cp.async, a's last row as zeros, and
// reach registers through ldmatrix. b is stored with k along its columns.
#include "common/tensor.h"
#include "ptx/memory.h"
#include "ptx/mma.h"

using namespace sdpa;

struct Params {
  Tensor a, b, c, d;
};

// Rows are 32 bytes for every type.
struct Shared {
  uint4 a[16][2], b[8][2];
};

extern "C" __global__ void __launch_bounds__(32)
    KERNEL_NAME(const __grid_constant__ Params params) {
  Shared& shared = ptx::shared_memory<Shared>();
  int lane = threadIdx.x;
  ptx::copy_async(ptx::shared_address(shared.a) + 16 * lane,
                  static_cast<const uint4*>(params.a.data) + lane, lane < 30);
  if (lane < 16) {
    ptx::copy_async(ptx::shared_address(shared.b) + 16 * lane,
                    static_cast<const uint4*>(params.b.data) + lane, true);
  }
  ptx::commit_copies();
  ptx::wait_copies<0>();
  __syncwarp();

  u32 a[4], b[4];
  ptx::load_matrices(a, ptx::shared_address(&shared.a[lane % 16][lane / 16]));
  ptx::load_matrices(b, ptx::shared_address(&shared.b[lane % 8][lane / 8 % 2]));
  const float2* c = static_cast<const float2*>(params.c.data);
  float d[4] = {c[lane].x, c[lane].y, c[32 + lane].x, c[32 + lane].y};
  ptx::mma<T>(d, a, b[0], b[1]);
  static_cast<float2*>(params.d.data)[lane] = make_float2(d[0], d[1]);
  static_cast<float2*>(params.d.data)[32 + lane] = make_float2(d[2], d[3]);
}
