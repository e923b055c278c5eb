// The first kernel of a backward pass: it writes each query's stats and clears the sums. Without
// kWithDelta it serves a pass that only finds the probabilities again.
#include "common/delta.h"
#include "common/row_offset.h"
#include "common/softmax.h"
#include "common/tile_queue.h"

namespace sdpa {

static_assert(kStats == Config::kStats);

// Raises one of a key head's magnitudes to the warp's largest finite `x`, which is not negative.
DEVICE void raise(const Params& params, const Batch& batch, int key_head, Magnitude which,
                  float x) {
  u32 bits = __reduce_max_sync(kAllLanes, x < infinity() ? __float_as_uint(x) : 0);
  u32* largest = batch.at<u32>(params.gradients.magnitudes, key_head, 0, which);
  if (lane_index() == 0 && bits > __ldcg(largest)) atomicMax(largest, bits);
}

DEVICE void measure_values(const Params& params, const StripItem& item) {
  const Call& call = params.call;
  Batch batch(call, item.batch);
  int live = Visibility::of(call, batch).keys;
  float squares[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int key = 16 * item.strip + strip_row(r);
    const KVElement* row = batch.at<KVElement>(call.value, item.head, key);
    squares[r] = quad_sum(partial_dot(row, row, key < live));
  }
  raise(params, batch, item.head, kValueSquared, squares[lane_index() % 2]);
}

DEVICE void write_stats(const Params& params, const StripItem& item) {
  const Call& call = params.call;
  const Gradients& gradients = params.gradients;
  Batch batch(call, item.batch);
  int live = Visibility::of(call, batch).queries;
  int origin = origin_of(call.query_lengths, live, params.query_block);

  // Lane r of each quad goes on with the quad's row r. With no delta, a warp has two strips.
  bool has_row = !Config::kWithDelta || lane_index() % 4 < 2;
  u32 position = Config::kWithDelta ? 16 * item.strip + strip_row(lane_index() % 2)
                                    : 32 * item.strip + lane_index();
  float lse = -infinity(), error = 0, d_lse = 0;
  if (u32 query = origin + position; has_row && query < u32(live)) {
    auto read = [&](const Tensor& rows) { return batch.value_or(rows, 0.f, item.head, query); };
    lse = read(call.residual), error = read(call.residual_error);
    d_lse = read(gradients.d_residual);
  }
  float delta = 0, square = 0;
#pragma unroll
  for (int r = 0; r < 2 * Config::kWithDelta; ++r) {
    u32 query = origin + 16 * item.strip + strip_row(r);
    const OutElement* d_out = batch.at<OutElement>(gradients.d_out, item.head, query);
    bool is_live = query < u32(live);
    float dot = quad_sum(partial_delta(call, batch, item.head, query, d_out, is_live));
    float own = kHasGain ? quad_sum(partial_dot(d_out, d_out, is_live)) : 0;
    if (r == lane_index() % 4) delta = dot - d_lse, square = own;
  }
  RowOffset row = RowOffset::of(lse, error);
  if (row.is_empty) delta = square = 0;
  if constexpr (kScaledCopies) {
    delta = scaled_delta(call, batch, item.head / call.group, delta, square == 0 && d_lse != 0);
  } else if constexpr (kHasGain && Config::kWithDelta) {
    raise(params, batch, item.head / call.group, kOutGradientSquared, square);
    raise(params, batch, item.head / call.group, kLargestDelta, fabsf(delta));
  }
  if (!has_row) return;

  float* stats = batch.at<float>(gradients.row_stats, item.head);
  auto stat = [&](Stat which) { return stats + stat_index(position, which); };
  *stat(kOffset) = row.offset;
  *stat(kDelta) = delta;
  *stat(kShift) = row.shift;
  if (gradients.stat_terms.data) {
    // An infinity would make NaN of the zeros that multiply it for the other stat.
    float offset = row.is_empty ? -1e38f : row.offset / call.scale_log2;
    stat_terms_at(gradients, batch, item.head, position) = {terms_of(offset), terms_of(-delta)};
  }
  if (!kHugeLogits && row.is_shifted) {
    u64 before = u64(stats - static_cast<float*>(gradients.row_stats.data)) / kStats;
    *static_cast<u64*>(gradients.far_row.data) = before + position;
  }
  if (gradients.d_scale.data) *batch.at<float>(gradients.d_scale, item.head, position) = 0;
  if (gradients.d_sinks.data) {
    float share = ptx::exp2((sink_of(call, batch, item.head) - lse - error) * kLog2E);
    *batch.at<float>(gradients.d_sinks, item.head, position) = row.is_empty ? 0 : -share * delta;
  }
}

DEVICE void clear(const Tensor& sum, u32 strips) {
  if (!sum.data) return;
  i64 count = i64(strips) * (sum.columns / 4);
  for (i64 i = blockIdx.x * Config::kThreads + threadIdx.x; i < count;
       i += gridDim.x * Config::kThreads) {
    static_cast<uint4*>(sum.data)[count - 1 - i] = make_uint4(0, 0, 0, 0);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  if (passes_over_all(call)) return;
  for_each_strip<Config::kThreads>(
      call, params.gradients.row_stats.rows / (Config::kWithDelta ? 1 : 2), call.heads,
      [&](const StripItem& item) { write_stats(params, item); });
  if constexpr (kHasGain && Config::kWithDelta && !kScaledCopies) {
    for_each_strip<Config::kThreads>(call, ceil_div(call.keys, 16), call.key_heads,
                                     [&](const StripItem& item) { measure_values(params, item); });
  }
  const Gradients& gradients = params.gradients;
  clear(gradients.query_sum, u32(params.cleared_heads) * gradients.query_sum.rows);
  clear(gradients.key_sum, strips_in(gradients.key_sum));
  clear(gradients.value_sum, strips_in(gradients.value_sum));
  clear(params.cleared_parts, 1), clear(gradients.dq_turns, strips_in(gradients.dq_turns));
  if (params.tile_queue.data && blockIdx.x == 0 && threadIdx.x == 0) {
    TileQueue<true>::open_ahead(params.tile_queue);
  }
}
