// common/merge_parts.h as a launch of its own.
#include "common/merge_parts.h"

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  merge_parts<Config, Config::kThreads, Config::kRowLanes, Config::kPartsAtOnce>(
      params, threadIdx.x, blockIdx.x, gridDim.x);
}
