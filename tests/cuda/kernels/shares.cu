// Walks the split kernel's schedule, and records each CTA's keys and items in place of attending.
#include "decode/schedule.h"

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  int keys = 0, items = 0;
  sdpa::SplitScheduler<sdpa::Config>(params, blockIdx.x)
      .for_each_item([&](const sdpa::SplitItem& item) {
        keys += item.keys.size();
        ++items;
      });
  int* record = static_cast<int*>(params.partials.data) + 2 * blockIdx.x;
  if (threadIdx.x == 0) record[0] = keys, record[1] = items;
}
