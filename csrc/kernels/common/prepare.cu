// The first kernel of a backward pass: it writes each query's stats and clears the sums.
#include "common/gradients.h"
#include "common/softmax.h"

namespace sdpa {

struct Params {
  Gradients gradients;
  Call call;
  int query_block;
};

// This lane's part of the dot product of two rows that a quad reads together.
DEVICE float partial_dot(const Element* a, const Element* b, bool live) {
  constexpr int kRounds = ceil_div(kValueDim, 4 * kChunk);
  uint4 left[kRounds] = {}, right[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    int column = (4 * round + lane_index() % 4) * kChunk;
    if (live && column < kValueDim) {
      left[round] = __ldg(reinterpret_cast<const uint4*>(a + column));
      right[round] = __ldg(reinterpret_cast<const uint4*>(b + column));
    }
  }
  float dot = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float x[kChunk], y[kChunk];
    unpack_chunk(x, left[round]);
    unpack_chunk(y, right[round]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) dot = fmaf(x[i], y[i], dot);
  }
  return dot;
}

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
    const Element* row = batch.at<Element>(call.value, item.head, key);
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

  // Lane r of each quad goes on with the quad's row r.
  float delta = 0, square = 0;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int query = origin + 16 * item.strip + strip_row(r);
    const Element* d_out = batch.at<Element>(gradients.d_out, item.head, query);
    bool is_live = query >= 0 && query < live;
    float dot =
        quad_sum(partial_dot(batch.at<Element>(call.out, item.head, query), d_out, is_live));
    float own = kHasGain ? quad_sum(partial_dot(d_out, d_out, is_live)) : 0;
    if (r == lane_index() % 4) delta = dot, square = own;
  }
  bool has_row = lane_index() % 4 < 2;
  int position = 16 * item.strip + strip_row(lane_index() % 2);
  int query = origin + position;
  float lse = -infinity(), error = 0;
  if (has_row && query >= 0 && query < live) {
    lse = *batch.at<float>(call.lse, item.head, query);
    if (gradients.d_lse.data) delta -= *batch.at<float>(gradients.d_lse, item.head, query);
    if (call.lse_error.data) error = *batch.at<float>(call.lse_error, item.head, query);
  }
  bool is_empty = lse == -infinity();
  if (is_empty) lse = infinity(), delta = square = error = 0;
  if constexpr (kHasGain) {
    raise(params, batch, item.head / call.group(), kOutGradientSquared, square);
    raise(params, batch, item.head / call.group(), kLargestDelta, fabsf(delta));
  }
  if (!has_row) return;

  bool is_shifted = kBias || (!is_empty && is_far(lse, kLog2E));
  auto stat = [&](Stat s) { return batch.at<float>(gradients.row_stats, item.head, s, position); };
  *stat(kOffset) = -(is_shifted ? error : lse) * kLog2E;
  *stat(kDelta) = delta;
  *stat(kShift) = is_shifted ? lse : 0;
  if (gradients.d_scale.data) *batch.at<float>(gradients.d_scale, item.head, position) = 0;
  if (gradients.d_sinks.data) {
    float share = ptx::exp2((sink_of(call, batch, item.head) - lse - error) * kLog2E);
    *batch.at<float>(gradients.d_sinks, item.head, position) = -share * delta;
  }
}

DEVICE void clear(const Call& call, const Tensor& sum) {
  if (!sum.data) return;
  i64 count = i64(call.batch_size()) * sum.heads * sum.rows * (sum.columns / 4);
  for (i64 i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    static_cast<uint4*>(sum.data)[i] = make_uint4(0, 0, 0, 0);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  for_each_strip(call, params.gradients.row_stats.columns / 16, call.heads(),
                 [&](const StripItem& item) { write_stats(params, item); });
  if constexpr (kHasGain) {
    for_each_strip(call, ceil_div(call.keys(), 16), call.key_heads(),
                   [&](const StripItem& item) { measure_values(params, item); });
  }
  clear(call, params.gradients.query_sum);
  clear(call, params.gradients.key_sum);
  clear(call, params.gradients.value_sum);
}
