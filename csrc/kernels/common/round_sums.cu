// Rounds exact sums to floats.
#include "common/exact_sum.h"

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const ExactSum* sums = static_cast<const ExactSum*>(params.sums.data);
  for (i64 i = i64(blockIdx.x) * Config::kThreads + threadIdx.x; i < params.count;
       i += i64(gridDim.x) * Config::kThreads) {
    static_cast<float*>(params.totals.data)[i] = sums[i].total();
  }
}
