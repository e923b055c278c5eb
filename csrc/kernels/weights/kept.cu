// Normalises the weights that the forward pass has kept, and sums each listed key's over a tile's
// rows, for places.cu. A CTA takes one tile, and each warp some of its blocks.
#include "common/query_tile.h"
#include "weights/kept.h"
#include "weights/strip.h"

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  constexpr int kStrips = ceil_div(Config::kUsedRows, 16);
  const Call& call = params.call;
  auto tile = QueryTile<Config, Config::kUsedRows, kListed>::at(
      call, params.schedule, int(params.kept.first_tile + blockIdx.x));
  if (tile.keys.empty()) return;
  Residuals residuals[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip)
    residuals[strip] =
        Residuals::of(call, tile, tile.fragment(16 * strip, nullptr), tile.first_row);
  const KeptStrip* strips = kept_strips<Config>(params, tile);
  float* target = listed_weights<Config>(params.weights, tile);
  for (int block = warp_index(); 64 * block < tile.keys.end; block += Config::kThreads / 32) {
    float sums[16] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const KeptStrip& kept = strips[block * kStrips + strip];
      float factors[2];
      bool counts[2];
      for_both_rows([&](int r) {
        float logsumexp = residuals[strip].logsumexp[r];
        float below = __ldcs(kept.logits + strip_row(r)) - logsumexp;
        factors[r] = ptx::exp2((below - residuals[strip].error[r]) * kLog2E);
        counts[r] = logsumexp != -infinity();
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint4 four = __ldcs(kept.words[i] + lane_index());
        const u32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float2 pair = unpack<OutElement>(words[j]);
          float* own = sums + 4 * i + j / 2 * 2;
          if (counts[j % 2]) own[0] += pair.x * factors[j % 2], own[1] += pair.y * factors[j % 2];
        }
      }
    }
    sum_columns<64>([&](int slot) { return sums[slot]; },
                    [&](int column, float sum) {
                      if (64 * block + column < tile.keys.end) target[64 * block + column] = sum;
                    });
  }
}
