// Tiles in shared memory, and a warp's matmuls on them. Floats multiply as TF32, or with
// kFullPrecision as two TF32 parts each.
//
//   keys.load<kThreads>(threadIdx.x, rows);  ptx::commit_copies();
//   ptx::wait_copies<0>();  keys.round<kThreads>(threadIdx.x);  __syncthreads();
//   multiply(scores, rows_of(queries, 16 * warp), rows_of(keys));      // Q K^T
//   multiply(out, from_values<QElement>(scores), columns_of(values));   // P V
#pragma once

#include "common/fragment.h"
#include "common/key_source.h"
#include "ptx/mma.h"

namespace sdpa {

// A float as tiles and left operands keep it. The matmuls would truncate what is not rounded.
DEVICE u32 operand_bits(float x) {
  return kFullPrecision ? __float_as_uint(x) : ptx::round_to_tf32(x);
}

// kRows, a multiple of 8, of kColumns elements, with zeros after them up to a multiple of kUnit.
template <class T, int kRows, int kColumns, int kUnit = 16>
struct alignas(128) MmaTile {
  using Value = T;
  static constexpr int kHeight = kRows;
  static constexpr int kWidth = round_up(kColumns, kUnit);
  static constexpr int kPerChunk = 16 / sizeof(T);
  static constexpr int kChunks = kWidth / kPerChunk;  // of 16 bytes, in a row
  // Chunks trade places within groups of this many, so that a column is spread over all banks.
  static constexpr int kGroup = kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : 2;

  uint4 chunks[kRows * kChunks];

  // In bytes.
  static DEVICE u32 offset(u32 row, u32 chunk) {
    // With groups of 8, rows 0 to 3 and rows 0, 2, 4, 6 both differ in their pair of chunks, which
    // the loads of single floats need.
    u32 swizzle = kGroup == 8 ? (row % 4 * 2) ^ (row / 4 % 2 * 3) : row % 8 * kGroup / 8;
    return (row * kChunks + (chunk ^ swizzle)) * 16;
  }

  // offset(row + down, chunk + right), in a form that costs at most one instruction for constant
  // `down`, a multiple of 8, and `right`. kDisjoint: `chunk` and `right` share no bit in a group.
  template <bool kDisjoint = true>
  static DEVICE u32 offset(u32 row, u32 chunk, int down, int right) {
    int within = right % kGroup;
    u32 start = kDisjoint ? offset(row, chunk) ^ (within * 16) : offset(row, chunk + within);
    return start + (down * kChunks + right - within) * 16;
  }

  template <class Word>
  DEVICE Word& at(u32 bytes) {
    return *reinterpret_cast<Word*>(reinterpret_cast<u8*>(chunks) + bytes);
  }

  // Starts to copy the rows that `source(row)` gives as RowSources. kLoaders threads, numbered from
  // 0, call it; committing the copies is up to them. Columns from `columns`, a multiple of a chunk,
  // on are not live.
  template <int kLoaders, class Source>
  DEVICE void load(int thread, Source&& source, int columns = kColumns) {
    u32 base = ptx::shared_address(chunks);
    for_own_chunks<kLoaders>(thread, source, [&](RowSource<T> row, int chunk, u32 bytes) {
      bool live = row.live && (columns >= kWidth || chunk * kPerChunk < columns);
      ptx::copy_async(base + bytes, row.data + chunk * kPerChunk, live);
    });
  }

  // Makes `operand_bits` of floats. Each loader calls it between the wait for its copies and the
  // barrier that publishes them.
  template <int kLoaders>
  DEVICE void round(int thread) {
    if constexpr (kSame<T, float> && !kFullPrecision) {
      auto round_chunk = [&](int, int, u32 bytes) {
        float4 x = at<float4>(bytes);
        at<uint4>(bytes) =
            make_uint4(operand_bits(x.x), operand_bits(x.y), operand_bits(x.z), operand_bits(x.w));
      };
      for_own_chunks<kLoaders>(thread, [](int row) { return row; }, round_chunk);
    }
  }

  // Whether a warp's part that is `columns` wide, and starts at a multiple of that, is kDisjoint.
  static DEVICE constexpr bool is_aligned(int columns) {
    int count = columns / kPerChunk;
    return count % kGroup == 0 || kGroup % count == 0;
  }

  // Writes a warp's strip of results, rounded for a matmul. `column` is a multiple of its width.
  template <int kCount>
  DEVICE void store(int row, int column, const float (&values)[kCount]) {
    u32 first = (column + strip_column(0)) * sizeof(T);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      u32 bytes = offset<is_aligned(2 * kCount)>(row + strip_row(0), first / 16, 8 * row_of(i),
                                                 i / 4 * 8 / kPerChunk) +
                  first % 16;
      if constexpr (kSame<T, float>) {
        at<uint2>(bytes) = make_uint2(operand_bits(values[i]), operand_bits(values[i + 1]));
      } else {
        at<u32>(bytes) = ptx::pack<T>(values[i], values[i + 1]);
      }
    }
  }

 private:
  template <int kLoaders, class PerRow, class PerChunk>
  static DEVICE void for_own_chunks(u32 thread, PerRow&& per_row, PerChunk&& per_chunk) {
    constexpr int kAcross = kGroup == 2 && kChunks > 2 ? 4 : kGroup;
    constexpr int kDown = kLoaders / kAcross;
    u32 row = thread / kAcross, chunk = thread % kAcross;
#pragma unroll
    for (int down = 0; down < kRows; down += kDown) {
      if (down + kDown > kRows && row + down >= kRows) break;
      auto about_row = per_row(RowIndex{int(row), down});
#pragma unroll
      for (int right = 0; right < kChunks; right += kAcross) {
        if (right + kAcross > kChunks && chunk + right >= kChunks) break;
        per_chunk(about_row, int(chunk + right),
                  offset(row + down % 8, chunk, down / 8 * 8, right));
      }
    }
  }
};

// The operands of `multiply` are lines (the left one's rows, the right one's columns) in bundles of
// 16. `fetch` gives one bundle's words for one step along the lines.
enum class Side { kLeft, kRight };

template <class T>
constexpr int kStepDepth = 32 / sizeof(T);

// Word w of a fetch is from this half of the bundle, and this half of the step.
template <Side kSide>
DEVICE constexpr u32 bundle_half(u32 w) {
  return kSide == Side::kLeft ? w % 2 : w / 2;
}
template <Side kSide>
DEVICE constexpr u32 step_half(u32 w) {
  return kSide == Side::kLeft ? w / 2 : w % 2;
}

// With kParts, only every kParts-th step, from step `part` on.
template <class Source, int kParts = 1>
struct TileRows {
  using Value = typename Source::Value;
  static constexpr int kSteps = Source::kWidth / kStepDepth<Value> / kParts;
  static constexpr bool kPaired = false;

  Source& tile;
  int first, part = 0;

  template <Side kSide, int kBundles, bool kPairedOrder>
  DEVICE void fetch(u32 (&words)[4], int bundle, int step) const {
    static_assert(kParts == 1 || (!kPairedOrder && Source::kGroup >= 2 * kParts));
    u32 lane = lane_index();
    if constexpr (kPairedOrder && kSame<Value, float>) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        u32 bytes = Source::offset(first + lane / 4, lane % 4 / 2,
                                   16 * bundle + 8 * bundle_half<kSide>(w), 2 * step);
        uint2 pair = tile.template at<uint2>(bytes + lane % 2 * 8);
        words[w] = step_half<kSide>(w) ? pair.y : pair.x;
      }
    } else {
      u32 bytes =
          Source::offset(first + lane % 8 + 8 * bundle_half<kSide>(lane / 8),
                         2 * part + step_half<kSide>(lane / 8), 16 * bundle, 2 * kParts * step);
      ptx::load_matrices(words, ptx::shared_address(&tile) + bytes);
    }
  }
};

template <class Source>
struct TileColumns {
  using Value = typename Source::Value;
  static constexpr bool kPaired = false;
  static constexpr int kSteps = Source::kHeight / kStepDepth<Value>;

  Source& tile;
  int first, first_row;

  template <Side kSide, int kBundles, bool kPairedOrder>
  DEVICE void fetch(u32 (&words)[4], int bundle, int step) const {
    constexpr bool kAligned = Source::is_aligned(16 * kBundles);
    u32 lane = lane_index();
    if constexpr (kSame<Value, float>) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        u32 half = step_half<kSide>(w);
        u32 row = first_row + (kPairedOrder ? lane % 4 * 2 + half : lane % 4 + 4 * half);
        u32 bytes = Source::template offset<kAligned>(row, first / 4 + lane / 16, 8 * step,
                                                      4 * bundle + 2 * bundle_half<kSide>(w));
        words[w] = tile.template at<u32>(bytes + lane / 4 % 4 * 4);
      }
    } else {
      u32 bytes = Source::template offset<kAligned>(
          first_row + lane % 8 + 8 * step_half<kSide>(lane / 8),
          first / 8 + bundle_half<kSide>(lane / 8), 16 * step, 2 * bundle);
      ptx::load_matrices<true>(words, ptx::shared_address(&tile) + bytes);
    }
  }
};

// A tile's rows from `first`, a multiple of 8, on.
template <class Source>
DEVICE TileRows<Source> rows_of(Source& tile, int first = 0) {
  return {tile, first};
}

// A tile's columns from `first`, a multiple of how many are used, on. They start at `first_row`.
template <class Source>
DEVICE TileColumns<Source> columns_of(Source& tile, int first = 0, int first_row = 0) {
  return {tile, first, first_row};
}

// A left operand in registers. A thread's float results are neighbouring columns where the
// instruction expects columns four apart; with kIsPaired the right operand follows that order.
template <class T, int kStrips, int kStepCount, bool kIsPaired>
struct Held {
  using Value = T;
  static constexpr int kSteps = kStepCount;
  static constexpr bool kPaired = kIsPaired;

  u32 held[kStrips][kSteps][4];

  template <Side, int, bool>
  DEVICE void fetch(u32 (&words)[4], int strip, int step) const {
#pragma unroll
    for (int w = 0; w < 4; ++w) words[w] = held[strip][step][w];
  }
};

// Reads kStrips strips of a left operand once, for many matmuls.
template <int kStrips, class Left>
DEVICE auto hold(const Left& left) {
  Held<typename Left::Value, kStrips, Left::kSteps, false> result;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
    for (int step = 0; step < Left::kSteps; ++step) {
      left.template fetch<Side::kLeft, kStrips, false>(result.held[strip][step], strip, step);
    }
  }
  return result;
}

// A matmul's result, rounded to T, as the left operand of the next.
template <class T, int kStrips, int kCount>
DEVICE auto from_values(const float (&values)[kStrips][kCount]) {
  Held<T, kStrips, 2 * kCount / kStepDepth<T>, kSame<T, float>> result;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float* from = values[strip];
      if constexpr (kSame<T, float>) {
        result.held[strip][i / 4][i % 2 * 2 + row_of(i)] = operand_bits(from[i]);
      } else if (i % 2 == 0) {
        result.held[strip][i / 8][i / 2 % 4] = ptx::pack<T>(from[i], from[i + 1]);
      }
    }
  }
  return result;
}

// The four words of a fetch. At full precision each float is the sum of a high and a low part.
template <class T>
struct Fetched {
  static constexpr bool kIsSplit = kSame<T, float> && kFullPrecision;
  u32 high[4], low[4];

  DEVICE void split() {
#pragma unroll
    for (int w = 0; w < 4 * kIsSplit; ++w) {
      // This rounds in two instructions. A NaN may become zero, but the low part keeps it.
      u32 rounded = (high[w] + 0x1000) & 0xffffe000;
      low[w] = __float_as_uint(__uint_as_float(high[w]) - __uint_as_float(rounded));
      high[w] = rounded;
    }
  }
};

// One step for 8 right lines, whose words start at `first`.
template <bool kSwapped, class T>
DEVICE void multiply_step(float* result, const Fetched<T>& a, const Fetched<T>& b, int first) {
  auto add = [first](float* sum, const u32* left, const u32* right) {
    ptx::mma<T>(sum, left, right[first], right[first + 1]);
  };
  if constexpr (Fetched<T>::kIsSplit) {
    // Tensor cores truncate what they add up, which would bias a long sum.
    float step[4] = {};
    add(step, kSwapped ? a.high : a.low, kSwapped ? b.low : b.high);
    add(step, kSwapped ? a.low : a.high, kSwapped ? b.high : b.low);
    add(step, a.high, b.high);
#pragma unroll
    for (int i = 0; i < 4; ++i) result[i] += step[i];
  } else {
    add(result, a.high, b.high);
  }
}

// Adds the dot products of 16 * kStrips left lines and 2 * kCount right lines to `result`. The left
// operand decides how long the lines are. With kSwapped, they have the bits that they would have
// if the operands changed sides.
template <bool kSwapped = false, int kStrips, int kCount, class Left, class Right>
DEVICE void multiply(float (&result)[kStrips][kCount], const Left& left, const Right& right) {
  static_assert(kCount % 8 == 0 && Left::kSteps <= Right::kSteps);
  auto add_step = [&](int step) {
    Fetched<typename Left::Value> a[kStrips], b;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      left.template fetch<Side::kLeft, kStrips, false>(a[strip].high, strip, step);
      a[strip].split();
    }
#pragma unroll
    for (int bundle = 0; bundle < kCount / 8; ++bundle) {
      right.template fetch<Side::kRight, kCount / 8, Left::kPaired>(b.high, bundle, step);
      b.split();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        multiply_step<kSwapped>(result[strip] + 8 * bundle, a[strip], b, 0);
        multiply_step<kSwapped>(result[strip] + 8 * bundle + 4, a[strip], b, 2);
      }
    }
  };
  if constexpr (Fetched<typename Left::Value>::kIsSplit && Left::kSteps % 2 == 0 &&
                !requires { left.held; }) {
    // These steps do not depend on each other. Unrolled, they would all start at once and spill.
    for_rolled<Left::kSteps, 2>([&](int step) { add_step(step), add_step(step + 1); });
  } else {
#pragma unroll
    for (int step = 0; step < Left::kSteps; ++step) add_step(step);
  }
}

// The same in TF32 for a result that many calls add to. Tensor cores truncate as they add, which
// would bias that, so each call's product is found apart.
template <int kStrips, int kCount, int kSteps, class Right>
DEVICE void multiply_apart(float (&result)[kStrips][kCount],
                           const Held<float, kStrips, kSteps, true>& left, const Right& right) {
#pragma unroll
  for (int bundle = 0; bundle < kCount / 8; ++bundle) {
    float own[kStrips][8] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      u32 words[4];
      right.template fetch<Side::kRight, kCount / 8, true>(words, bundle, step);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        ptx::mma<float>(own[strip], left.held[strip][step], words[0], words[1]);
        ptx::mma<float>(own[strip] + 4, left.held[strip][step], words[2], words[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kStrips; ++i) result[i / 8][8 * bundle + i % 8] += own[i / 8][i % 8];
  }
}

}  // namespace sdpa
