// What the kernels of a Hessian-vector product know of each query. prepare.cu writes it.
#pragma once

#include "common/normalizer.h"

namespace sdpa {

// A value and its tangent.
struct Dual {
  float value, tangent;
};

struct QueryStats {
  Normalizer normalizer;
  float lse_tangent, delta, delta_tangent;

  // dZ and dZ' of a key with probability `p`, where `centred` is Z' - lse'.
  DEVICE Dual logit_gradient(float p, float centred, Dual dp) const {
    float excess = dp.value - delta;
    return {p * excess, p * fmaf(centred, excess, dp.tangent - delta_tangent)};
  }
};

// Those of 16 positions. A position is a query's index minus `stats_origin`.
struct alignas(16) StatStrip {
  float shift[16], offset[16], lse_tangent[16], delta[16], delta_tangent[16];

  DEVICE void put(int i, const QueryStats& stats) {
    shift[i] = stats.normalizer.shift, offset[i] = stats.normalizer.offset;
    lse_tangent[i] = stats.lse_tangent;
    delta[i] = stats.delta, delta_tangent[i] = stats.delta_tangent;
  }

  DEVICE QueryStats at(int i) const {
    return {{shift[i], offset[i]}, lse_tangent[i], delta[i], delta_tangent[i]};
  }

  // Those of a thread's four columns, by slot.
  DEVICE void read_columns(QueryStats (&stats)[4]) const {
#pragma unroll
    for (int slot = 0; slot < 4; slot += 2) {
      auto read = [&](const float* all, float& even, float& odd) {
        float2 pair = *reinterpret_cast<const float2*>(all + strip_column(slot));
        even = pair.x, odd = pair.y;
      };
      QueryStats &even = stats[slot], &odd = stats[slot + 1];
      read(shift, even.normalizer.shift, odd.normalizer.shift);
      read(offset, even.normalizer.offset, odd.normalizer.offset);
      read(lse_tangent, even.lse_tangent, odd.lse_tangent);
      read(delta, even.delta, odd.delta);
      read(delta_tangent, even.delta_tangent, odd.delta_tangent);
    }
  }
};

// The last strip ends at the last live query, so that no block reaches the padding. Blocks may then
// start before query 0, and so many positions with no weight come first.
constexpr int kLeadingPositions = 64;

DEVICE int stats_origin(int live) { return live - round_up(live, 16) - kLeadingPositions; }

DEVICE StatStrip* strip_at(const Tensor& stats, const Batch& batch, int head, u32 position) {
  return reinterpret_cast<StatStrip*>(batch.at<float>(stats, head, position / 16));
}

}  // namespace sdpa
