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

DEVICE void write_stats(const Params& params, const StripItem& item) {
  const Call& call = params.call;
  const Gradients& gradients = params.gradients;
  Batch batch(call, item.batch);
  int live = Visibility::of(call, batch).queries;
  int origin = origin_of(call.query_lengths, live, params.query_block);

  // Lane r of each quad goes on with the quad's row r.
  float delta = 0;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int query = origin + 16 * item.strip + strip_row(r);
    float dot = quad_sum(partial_dot(batch.at<Element>(call.out, item.head, query),
                                     batch.at<Element>(gradients.d_out, item.head, query),
                                     query >= 0 && query < live));
    if (r == lane_index() % 4) delta = dot;
  }
  if (gradients.adders.data && lane_index() == 0) {
    *batch.at<u32>(gradients.adders, item.head, item.strip) = 0;
  }
  if (lane_index() % 4 >= 2) return;
  int position = 16 * item.strip + strip_row(lane_index() % 4);
  int query = origin + position;
  float lse =
      query >= 0 && query < live ? *batch.at<float>(call.lse, item.head, query) : -infinity();
  float error = 0;
  if (lse == -infinity()) {
    lse = infinity();
    delta = 0;
  } else {
    if (gradients.d_lse.data) delta -= *batch.at<float>(gradients.d_lse, item.head, query);
    if (call.lse_error.data) error = *batch.at<float>(call.lse_error, item.head, query);
  }
  auto stat = [&](Stat s) { return batch.at<float>(gradients.row_stats, item.head, s, position); };
  *stat(kLse) = kBias ? lse : -lse * kLog2E;
  *stat(kDelta) = delta;
  if constexpr (kBias) *stat(kLseError) = -error * kLog2E;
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
  int strips = params.gradients.row_stats.columns / 16;
  i64 items = i64(call.batch_size()) * strips * call.heads();
  for (i64 item = blockIdx.x * (kThreads / 32) + warp_index(); item < items;
       item += gridDim.x * (kThreads / 32)) {
    write_stats(params, StripItem(item, strips, call.heads()));
  }
  clear(call, params.gradients.query_sum);
  clear(call, params.gradients.key_sum);
  clear(call, params.gradients.value_sum);
}
