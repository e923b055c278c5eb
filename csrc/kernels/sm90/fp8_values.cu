// Transposes the values for fp8_forward.cu, since an FP8 wgmma sums only along a tile's columns.
//
// The result is [key head, block of kBlockKV keys and column, key]. Each 16 keys are in the order
// in which a quad's lanes hold their weights, and those past the live length are zeros.
#include "common/visibility.h"

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  // A thread takes eight columns of 16 keys. A warp then reads whole sectors and writes whole
  // lines.
  constexpr int kRuns = Config::kBlockKV / 16, kEights = kValueDim / 8;
  const Call& call = params.call;
  u32 blocks = ceil_div(call.keys, Config::kBlockKV);
  u64 count = u64(call.batch_size) * blocks * call.key_heads * (kRuns * kEights);
  for (u64 i = blockIdx.x * Config::kThreads + threadIdx.x; i < count;
       i += gridDim.x * Config::kThreads) {
    u32 rest = i / (kRuns * kEights);
    int run = i % kRuns * 16, column = i / kRuns % kEights * 8, head = rest % call.key_heads;
    int block = rest / call.key_heads % blocks, first = block * Config::kBlockKV + run;
    Batch batch(call, rest / call.key_heads / blocks);
    int live = Visibility::of(call, batch).keys;
    if (block * Config::kBlockKV >= live) continue;
    const u8* source = batch.at<const u8>(call.value, head, first) + column;
    uint2 rows[16] = {};
#pragma unroll
    for (u32 key = 0; key < 16; ++key) {
      const u8* row = source + key * u32(call.value.row_stride);
      if (first + int(key) < live) rows[key] = __ldg(reinterpret_cast<const uint2*>(row));
    }
    u8* target = batch.at<u8>(params.transposed, head, block * kValueDim + column) + run;
#pragma unroll
    for (int right = 0; right < 8; ++right) {
      auto pair = [&](int key) {
        uint2 a = rows[key], b = rows[key + 1];
        return __byte_perm(right < 4 ? a.x : a.y, right < 4 ? b.x : b.y,
                           right & 2 ? 0x7362 : 0x5140);
      };
      auto four = [&](int key) {
        return __byte_perm(pair(key), pair(key + 8), right & 1 ? 0x7632 : 0x5410);
      };
      *reinterpret_cast<uint4*>(target + right * Config::kBlockKV) =
          make_uint4(four(0), four(2), four(4), four(6));
    }
  }
}
