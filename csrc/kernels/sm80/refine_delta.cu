// Sums delta again from P and dP, in the long float32 rows where the output's last bits would show.
// It runs between prepare.cu and any family's main kernel.
//
// prepare.cu takes delta from the output, which leaves it a few units in float32's last place from
// the mean of dP. All of a row's dS share that error, so unlike TF32's own it does not shrink as
// the keys grow in number. It shows where dP is nearly the same for thousands of keys. A sample
// finds such tiles of queries, and most calls have none.
#include "common/delta.h"
#include "common/softmax.h"
#include "sm80/terms.h"

namespace sdpa {

constexpr int kWarps = Config::kThreads / 32;

struct Records : TermRecords {
  bool needs_sum[kWarps];
};

using Shared = Config::SharedMemory<Records>;
using Loop = TermLoop<Config, Stage>;
using Grid = Loop::Grid;

// Where delta over dP's spread, times the root of the keys, is this, the shared error is a fifth of
// TF32's. It then adds 2% to that of dQ.
constexpr float kMostAlike = 1500;

DEVICE TiledAxes tiled_axes() {
  TiledAxes tiled = {false, true, true, {}};
#pragma unroll
  for (int i = 0; i < kBatchAxes; ++i) tiled.batch[i] = true;
  return tiled;
}

DEVICE u32 position_of(const Params& params, const Visibility& visibility, int query) {
  return query - origin_of(params.call.query_lengths, visibility.queries, params.stats_block);
}

DEVICE float& delta_at(const Params& params, const Site& site, u32 position) {
  float* stats = site.batch.at<float>(params.gradients.row_stats, site.block.head);
  return stats[stat_index(position, kDelta)];
}

// Each quad tries one of the tile's rows on one of its keys. The whole warp calls it.
DEVICE bool needs_sum(const Params& params, u32 tile) {
  const Call& call = params.call;
  Site site = {Batch(call, 0), {}};
  if (Numbering<Config>{call, tiled_axes()}.locate<true>(tile, site) > 0) return false;
  auto& [batch, block] = site;
  int key_head = block.head / call.group;
  if (kRedoesHeads && is_passed_over(call, batch, key_head)) return false;
  Visibility visibility = Visibility::of(call, batch);
  int rows = min(visibility.queries - block.first_query, Config::kBlockQ);
  int query = block.first_query + lane_index() / 4 * rows / 8;
  Span seen = visibility.keys_seen_by({query, query + 1});
  bool is_live = rows > 0 && !seen.empty();
  // Far apart, since neighbours are often alike where the rest are not.
  int key = seen.begin + int(u64((8 * tile + lane_index() / 4) * 0x9e3779b9u) * seen.size() >> 32);
  float dp = quad_sum(partial_dot(batch.at<KVElement>(call.value, key_head, key),
                                  batch.at<OutElement>(params.gradients.d_out, block.head, query),
                                  is_live));
  float delta = is_live ? delta_at(params, site, position_of(params, visibility, query)) : 0;
  bool is_alike = fabsf(delta) * sqrtf(float(seen.size())) > kMostAlike * fabsf(dp - delta);
  return __popc(__ballot_sync(kAllLanes, is_alike)) >= 16;
}

// `sum` is that of the row's dS. With an exact delta it would be the residual's cotangent, once
// the sink is counted as a key whose dP is 0.
DEVICE void correct(const Params& params, const Site& site, int query, float sum) {
  const Call& call = params.call;
  const auto& gradients = params.gradients;
  auto& [batch, block] = site;
  Visibility visibility = Visibility::of(call, batch);
  if (query >= visibility.queries) return;
  auto read = [&](const Tensor& rows) { return batch.value_or(rows, 0.f, site.block.head, query); };
  float lse = read(call.residual), d_lse = read(gradients.d_residual);
  if (lse == -infinity()) return;
  if constexpr (kScaledCopies) {
    const float* scales = HeadRange::of(call, batch, block.head / call.group).scales;
    d_lse = d_lse * scales[kVectorV] * scales[kVectorO];
  }
  float sink = sink_of(call, batch, block.head) - lse - read(call.residual_error);
  u32 position = position_of(params, visibility, query);
  float& delta = delta_at(params, site, position);
  delta += sum / (1 << kProbabilityLift) - ptx::exp2(sink * kLog2E) * delta - d_lse;
  if (gradients.stat_terms.data) {
    stat_terms_at(gradients, batch, block.head, position).delta = terms_of(-delta);
  }
}

DEVICE void refine(const Params& params, Shared& shared, u32 tile) {
  constexpr int kCount = Grid::kWidth / 2;
  float sums[kCount / 2] = {};
  Loop(params, tiled_axes(), shared, shared.stages, tile)
      .run([] {},
           [&](const Term& term, Stage& stage, Grid grid) {
             Derivatives<Wanted::kModResults, true, Grid::kStrips, kCount> part(
                 params.call, term.site.batch, term.visibility, term.scores, term.site.block, stage,
                 BiasBlock<false, void>{}, grid.row(), grid.column(), 1);
#pragma unroll
             for (int i = 0; i < Grid::kStrips * kCount; ++i) {
               sums[slot_of(i % kCount)] += part.ds[i / kCount][i % kCount];
             }
           });
  // Each warp has its own keys, and so has each of its quads.
  if (Grid grid{u32(warp_index())}; grid.has_part()) {
#pragma unroll
    for (int slot = 0; slot < kCount / 2; ++slot) {
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) {
        sums[slot] += __shfl_xor_sync(kAllLanes, sums[slot], lanes);
      }
      int place = grid.warp % Grid::kDown * Config::kBlockQ + grid.column() + strip_column(slot);
      if (lane_index() < 4) shared.sums[place] = sums[slot];
    }
  }
  __syncthreads();
  if (threadIdx.x < Config::kBlockQ) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Grid::kDown; ++i) sum += shared.sums[i * Config::kBlockQ + threadIdx.x];
    correct(params, shared.share.site, shared.share.site.block.first_query + threadIdx.x, sum);
  }
  __syncthreads();
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  if (passes_over_all(params.call)) return;
  Shared& shared = shared_memory<Shared>();
  for (u32 first = blockIdx.x; first < u32(params.tiles); first += kWarps * gridDim.x) {
    int warp = warp_index();
    bool is_needed = needs_sum(params, first + warp * gridDim.x);
    if (lane_index() == 0) shared.needs_sum[warp] = is_needed;
    __syncthreads();
    for_rolled<kWarps>([&](int nth) {
      if (shared.needs_sum[nth]) refine(params, shared, first + nth * gridDim.x);
    });
    __syncthreads();
  }
}
