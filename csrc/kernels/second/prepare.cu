// The first kernel of a Hessian-vector product. It writes each query's stats, where
//
//   delta = dO O - dlse        delta' = dO O' + dO' O - dlse'
//
// and each query's part of the tangent of the sinks' gradient.
#include "common/gradients.h"
#include "second/stats.h"

namespace sdpa {

static_assert(kLeadingPositions == Config::kLeadingPositions);

// Eight neighbouring elements of a row.
struct Piece {
  float values[8] = {};

  // An absent array adds nothing.
  template <class T>
  DEVICE void add(const Tensor& array, const Batch& batch, int head, int query, int column) {
    constexpr int kChunks = sizeof(T) / 2;
    uint4 chunks[kChunks] = {};
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      if (array.data && query >= 0 && column < kValueDim)
        chunks[j] = __ldg(reinterpret_cast<uint4*>(batch.at<T>(array, head, query) + column) + j);
    }
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      uint4 chunk = chunks[i / 4];
      u32 word = i % 4 == 0 ? chunk.x : i % 4 == 1 ? chunk.y : i % 4 == 2 ? chunk.z : chunk.w;
      if constexpr (kSame<T, float>) {
        values[i] += __uint_as_float(word);
      } else {
        values[2 * i] += unpack<T>(word).x, values[2 * i + 1] += unpack<T>(word).y;
      }
    }
  }

  // A cotangent is rounded as it is for dP, so that delta cancels against that.
  DEVICE float times_cotangent(const Piece& cotangent, float sum) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float x = cotangent.values[i];
      sum = fmaf(values[i], kSame<OutElement, float> ? as_operand<float>(x, 0).x : x, sum);
    }
    return sum;
  }
};

// dO O and its tangent. A quad reads the row together. A negative query is not read.
DEVICE float2 dots_of(const Params& params, const Batch& batch, int head, int query) {
  const Call& call = params.call;
  float dot = 0, tangent = 0;
#pragma unroll
  for (int first = 0; first < kValueDim; first += 32) {
    int column = first + 8 * (lane_index() % 4);
    Piece out, out_tangent, d_out, d_out_tangent;
    out.add<OutElement>(call.out, batch, head, query, column);
    out_tangent.add<OutElement>(params.out_tangent, batch, head, query, column);
    if constexpr (kOutError && !kSame<OutElement, float>) {
      out.add<bf16>(call.out_error, batch, head, query, column);
      out_tangent.add<bf16>(params.out_error_tangent, batch, head, query, column);
    }
    d_out.add<OutElement>(params.d_out, batch, head, query, column);
    d_out_tangent.add<OutElement>(params.d_out_tangent, batch, head, query, column);
    dot = out.times_cotangent(d_out, dot);
    tangent = out.times_cotangent(d_out_tangent, out_tangent.times_cotangent(d_out, tangent));
  }
  return make_float2(quad_sum(dot), quad_sum(tangent));
}

// A quad has one position.
DEVICE void write_stats(const Params& params, const Batch& batch, int head, int position) {
  const Call& call = params.call;
  int live = Visibility::of(call, batch).queries, query = stats_origin(live) + position;
  bool is_live = query >= 0 && query < live;
  auto read = [&](const Tensor& rows) {
    return rows.data && is_live ? __ldg(batch.at<const float>(rows, head, query)) : 0;
  };
  QueryStats stats = {Normalizer::of(call, batch, head, query, is_live),
                      read(params.residual_tangent), -read(params.d_residual),
                      -read(params.d_residual_tangent)};
  float2 dots = dots_of(params, batch, head, is_live ? query : -1);
  stats.delta += dots.x, stats.delta_tangent += dots.y;
  if (stats.normalizer.is_empty()) stats = {stats.normalizer};
  if (lane_index() % 4 != 0) return;
  strip_at(params.row_stats, batch, head, position)->put(position % 16, stats);
  if (params.d_sinks.data) {
    float moved = batch.value_or(params.sinks_tangent, 0.f, head) - stats.lse_tangent;
    *batch.at<float>(params.d_sinks, head, position) =
        -stats.normalizer.of_sink(call, batch, head) *
        fmaf(moved, stats.delta, stats.delta_tangent);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 2)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  // A warp takes half a strip at a time.
  for_each_strip<Config::kThreads>(
      call, 2 * params.row_stats.rows, call.heads, [&](const StripItem& item) {
        write_stats(params, Batch(call, item.batch), item.head, 8 * item.strip + strip_row(0));
      });
}
