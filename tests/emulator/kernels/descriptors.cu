// One wgmma whose operands both start at the given image of shared memory. Each row of `d` is a
// thread's registers.
#include "ptx/tma.h"
#include "ptx/wgmma.h"

using namespace sdpa;

struct Params {
  Tensor image, d;
  u64 descriptor;  // but for its address
};

struct Shared {
  alignas(1024) uint4 chunks[1024];
};

extern "C" __global__ void __launch_bounds__(128)
    KERNEL_NAME(const __grid_constant__ Params params) {
  Shared& shared = ptx::shared_memory<Shared>();
  for (int i = threadIdx.x; i < params.image.rows; i += 128) {
    shared.chunks[i] = static_cast<const uint4*>(params.image.data)[i];
  }
  ptx::fence_async_shared();
  __syncthreads();

  u64 descriptor = params.descriptor | ptx::shared_address(&shared) >> 4;
  float d[64];
  ptx::wgmma_fence();
  ptx::wgmma<bf16, kTransposed, kTransposed>(d, descriptor, descriptor, false);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);
#pragma unroll
  for (int i = 0; i < 64; ++i) static_cast<float*>(params.d.data)[64 * threadIdx.x + i] = d[i];
}
