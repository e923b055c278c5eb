// A row's attention over one tile of keys, on its way from by_key.cu to merge.cu.
#pragma once

#include "common/softmax.h"

namespace sdpa {

// The values are normalised. They keep all their bits only for precise gradients, since writing
// and reading them is most of the pass's time.
using PartElement = typename Choice<kOutError, float, OutElement>::Type;

// The parts of the rows from `first_row` on, in the order of the entries' numbers. One whose sum is
// 0 has no values. Those lie in the order of a quad's registers, 16 bytes for each lane in turn.
// The rows of an entry, which a warp takes together, are interleaved.
template <int kEntryRows>
class Parts {
 public:
  static constexpr int kPerChunk = 16 / sizeof(PartElement);
  static constexpr int kChunks = ceil_div(kValueDim, 4 * kPerChunk);  // of a lane

  DEVICE explicit Parts(const auto& params)
      : values_(static_cast<uint4*>(params.part_values.data) -
                i64(params.inverted.first_row) * (4 * kChunks) + lane_index() % 4),
        stats_(static_cast<float*>(params.part_stats.data) -
               i64(params.inverted.first_row) * kStats) {}

  DEVICE RowSums& sums(u32 part) const {
    return *reinterpret_cast<RowSums*>(stats_ + u64(part) * kStats);
  }
  DEVICE float& max_logit(u32 part) const { return stats_[u64(part) * kStats + 2]; }

  DEVICE void put_stats(u32 part, RowSums own, float largest) const {
    sums(part) = own;
    if constexpr (kMaxLogit) max_logit(part) = largest;
  }

  // Writes the thread's row r, times `factor`.
  template <int kCount, class T = PartElement>
  DEVICE void put_values(u32 part, const float (&values)[kCount], int r, float factor) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      auto value = [&](int j) {
        int i = place(chunk, j, r);
        return i < kCount ? values[i] * factor : 0;
      };
      u32 words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (kSame<T, float>) {
          words[w] = __float_as_uint(value(w));
        } else {
          words[w] = ptx::pack<T>(value(2 * w), value(2 * w + 1));
        }
      }
      __stcs(chunk_of(part, chunk), make_uint4(words[0], words[1], words[2], words[3]));
    }
  }

  DEVICE uint4 read_chunk(u32 part, int chunk) const { return __ldcs(chunk_of(part, chunk)); }

  // Adds a chunk, times `weight`, to the thread's row r.
  template <int kCount, class T = PartElement>
  static DEVICE void add_chunk(float (&values)[kCount], int r, int chunk, uint4 stored,
                               float weight) {
    const u32 words[4] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
    for (int j = 0; j < kPerChunk; ++j) {
      float value;
      if constexpr (kSame<T, float>) {
        value = __uint_as_float(words[j]);
      } else {
        value = j % 2 ? unpack<T>(words[j / 2]).y : unpack<T>(words[j / 2]).x;
      }
      values[place(chunk, j, r)] = fmaf(weight, value, values[place(chunk, j, r)]);
    }
  }

 private:
  static constexpr int kStats = kMaxLogit ? 4 : 2;

  // Which of a thread's values a chunk's jth is.
  static DEVICE constexpr int place(int chunk, int j, int r) {
    return (chunk * kPerChunk + j) / 2 * 4 + 2 * r + j % 2;
  }

  DEVICE uint4* chunk_of(u32 part, int chunk) const {
    constexpr u32 kRows = kEntryRows % 8 ? kEntryRows & -kEntryRows : 8;
    return values_ + u64(part / kRows) * (4 * kRows * kChunks) + 4 * (kRows * chunk + part % kRows);
  }

  uint4* values_;
  float* stats_;
};

}  // namespace sdpa
