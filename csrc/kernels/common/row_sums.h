// Float32 sums of gradients for gathered tokens, which need each token's columns together.
//
// They are [head, token, column], with each 16 columns in the order of a quad's registers.
#pragma once

#include "common/gradients.h"
#include "common/key_source.h"

namespace sdpa {

DEVICE u32 pitch_of(const Tensor& sum) { return u32(sum.columns) / 16; }

// A thread's first four values of a token's. The next four lie 16 further.
DEVICE float* row_of_sum(const Tensor& sum, const Batch& batch, u32 head, u32 token) {
  return batch.at<float>(sum, head) + u64(token) * pitch_of(sum) + 4 * (lane_index() % 4);
}

// Adds the thread's row r to the row that lies `row` after `start`, unless that is kNoRow. The
// whole warp calls it.
template <int kCount>
DEVICE void add_row_to_sum(float* start, const Tensor& sum, u32 row, const float (&values)[kCount],
                           int r) {
  auto value = [&](int first, int j) { return values[first + 2 * r + j / 2 * 4 + j % 2]; };
  auto add = [&](u32 target, int column, const float (&four)[4]) {
    if (target == kNoRow) return;
    float* place = start + u64(target) * pitch_of(sum) + column;
    if constexpr (kAddsFours) return ptx::add_floats(place, four);
#pragma unroll
    for (int j = 0; j < 4; ++j) atomicAdd(place + j, four[j]);
  };
  // L2 adds whole lines of 128 bytes a third faster than halves, so two quads trade values.
  constexpr int kInLines = kAddsFours ? kCount / 16 * 16 : 0;
  bool is_odd = lane_index() & 4;
  u32 other = kInLines ? __shfl_xor_sync(kAllLanes, row, 4) : 0;
#pragma unroll
  for (int i = 0; i < kInLines; i += 16) {
    float upper[4], lower[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float received = __shfl_xor_sync(kAllLanes, is_odd ? value(i, j) : value(i + 8, j), 4);
      upper[j] = is_odd ? received : value(i, j), lower[j] = is_odd ? value(i + 8, j) : received;
    }
    add(is_odd ? other : row, 2 * i + 16 * is_odd, upper);
    add(is_odd ? row : other, 2 * i + 16 * is_odd, lower);
  }
#pragma unroll
  for (int i = kInLines; i < kCount; i += 8)
    add(row, 2 * i, {value(i, 0), value(i, 1), value(i, 2), value(i, 3)});
}

// Reads the strip of 16 tokens from `first` on.
template <int kCount>
DEVICE void read_rows_of_sum(float (&values)[kCount], const Tensor& sum, const Batch& batch,
                             u32 head, u32 first) {
  for_both_rows([&](int r) {
    const float* source = row_of_sum(sum, batch, head, first + strip_row(r));
#pragma unroll
    for (int i = 2 * r; i < kCount; i += 8) {
      float4 four = __ldg(reinterpret_cast<const float4*>(source + i / 8 * 16));
      values[i] = four.x, values[i + 1] = four.y, values[i + 4] = four.z, values[i + 5] = four.w;
    }
  });
}

}  // namespace sdpa
