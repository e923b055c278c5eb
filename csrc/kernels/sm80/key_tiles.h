// A forward kernel's keys and values in shared memory, and its two products with them.
//
// Eight-bit ones stay so until they are in registers. A lane then has four neighbouring columns
// where a matmul expects two and two, so the queries are read in that order, and the output is put
// in order at the end. So do 16-bit ones beside float32 queries, in the order of paired floats.
#pragma once

#include "common/bytes.h"
#include "common/missing_pages.h"
#include "common/scales.h"
#include "sm80/tiles.h"

namespace sdpa {

constexpr bool kWidens = sizeof(KVElement) == 1;
constexpr bool kWidensHalves = sizeof(KVElement) == 2 && kSame<QElement, float>;

// The one scale of all an item's keys or values, or 1 where each has its own.
template <bool kOfValues, class Item>
DEVICE float head_scale(const Call& call, const Item& item) {
  if (kOfValues ? !kValueScale || kTokenValueScale : !kKeyScale || kTokenKeyScale) return 1;
  const Tensor& scales = kOfValues ? call.value_scale : call.key_scale;
  return __ldg(item.batch.template at<const float>(scales, item.key_head));
}

// The scales of a tile's keys or values, where each has its own.
template <int kKeys, bool kOfValues>
struct alignas(16) Scales {
  using Format = ScaleFormat<kOfValues>;
  using Element = typename Format::Element;
  static constexpr int kPerWord = 4 / sizeof(Element);

  Element values[kKeys][round_up(Format::kBlocks, kPerWord)];

  // Starts to copy those of one key. A key that is not live gets finite ones.
  template <class Item>
  DEVICE void load(const Call& call, const Item& item, int row, PageSlot slot, bool is_live) {
    const Element* source = Format::of_key(call, item.batch, item.key_head, slot);
    if (Format::array(call).columns % kPerWord == 0) {
#pragma unroll
      for (int i = 0; i < Format::kBlocks; i += kPerWord) {
        ptx::copy_word_async(ptx::shared_address(values[row] + i), source + i, is_live);
      }
    } else {  // cp.async takes whole words
      Element found[Format::kBlocks] = {};
#pragma unroll
      for (int i = 0; i < Format::kBlocks; ++i) {
        if (is_live) found[i] = source[i];
      }
#pragma unroll
      for (int i = 0; i < Format::kBlocks; ++i) values[row][i] = found[i];
    }
  }

  // The same of the key `first` + `row`.
  template <class Item>
  DEVICE void load(const Call& call, const Item& item, int first, int row, PageSlot slot) {
    load(call, item, row, slot,
         item.visibility.live_keys().holds(first + row) && !slot.is_missing(call));
  }

  DEVICE float at(int row, int column) const {
    return scale_value(values[row][Format::block_of(column)]);
  }

  // Multiplies each of the thread's scores or weights by its key's.
  template <int kStrips, int kCount>
  DEVICE void apply(float (&scores)[kStrips][kCount]) const {
#pragma unroll
    for (int i = 0; i < kStrips * kCount; i += 2) {
      float2 scale = pair(slot_of(i % kCount));
      scores[i / kCount][i % kCount] *= scale.x, scores[i / kCount][i % kCount + 1] *= scale.y;
    }
  }

  // Those of two of the thread's columns of scores. `slot` is even.
  DEVICE float2 pair(int slot, int column = 0) const {
    int row = strip_column(slot);
    if constexpr (Format::kColumns > 0) return make_float2(at(row, column), at(row + 1, column));
    return *reinterpret_cast<const float2*>(values + row);
  }
};

// Adds the products of 16 terms, of which this lane has four on each side, in any one order.
template <class T>
DEVICE void multiply_fours(float* result, const u32 (&left)[2][sizeof(T)], float2 low,
                           float2 high) {
  if constexpr (kSame<T, float>) {
    const u32 a[2][4] = {{left[0][0], left[1][0], left[0][1], left[1][1]},
                         {left[0][2], left[1][2], left[0][3], left[1][3]}};
    ptx::mma<T>(result, a[0], ptx::round_to_tf32(low.x), ptx::round_to_tf32(low.y));
    ptx::mma<T>(result, a[1], ptx::round_to_tf32(high.x), ptx::round_to_tf32(high.y));
  } else {
    const u32 a[4] = {left[0][0], left[1][0], left[0][1], left[1][1]};
    ptx::mma<T>(result, a, ptx::pack<T>(low.x, low.y), ptx::pack<T>(high.x, high.y));
  }
}

// The thread's columns 16 * step + 4 * (lane % 4) and the next three, of one row.
template <class Source>
DEVICE void read_four(u32 (&words)[sizeof(typename Source::Value)], Source& tile, int row, int down,
                      int step) {
  u32 quad_lane = lane_index() % 4;
  if constexpr (kSame<typename Source::Value, float>) {
    uint4 x = tile.template at<uint4>(Source::offset(row, quad_lane, down, 4 * step));
    words[0] = x.x, words[1] = x.y, words[2] = x.z, words[3] = x.w;
  } else {
    uint2 x = tile.template at<uint2>(Source::offset(row, quad_lane / 2, down, 2 * step) +
                                      quad_lane % 2 * 8);
    words[0] = x.x, words[1] = x.y;
  }
}

// `multiply` (sm80/tiles.h) of floats with 16-bit values, all of which are exact in TF32.
template <int kStrips, int kCount, class Left, class Right>
DEVICE void multiply_widened(float (&result)[kStrips][kCount], const Left& left,
                             const Right& right) {
#pragma unroll
  for (int step = 0; step < Left::kSteps / 2; ++step) {
    u32 a[kStrips][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      left.template fetch<Side::kLeft, kStrips, true>(a[i / 2][i % 2], i / 2, 2 * step + i % 2);
    }
#pragma unroll
    for (int bundle = 0; bundle < kCount / 8; ++bundle) {
      u32 words[4];
      right.template fetch<Side::kRight, kCount / 8, false>(words, bundle, step);
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        int w = i / kStrips, strip = i % kStrips;
        float2 b = unpack<typename Right::Value>(words[w]);
        ptx::mma<float>(result[strip] + 8 * bundle + 4 * (w / 2), a[strip][w % 2],
                        __float_as_uint(b.x), __float_as_uint(b.y));
      }
    }
  }
}

// scores = queries keys^T. `queries` is a left operand: if keys are widened, the `rows_of` a tile.
template <int kStrips, int kCount, class Queries, class Keys, class KeyScales>
DEVICE void find_scores(float (&scores)[kStrips][kCount], const Queries& queries, Keys& keys,
                        KeyScales* scales, float head_scale) {
  if constexpr (kWidensHalves) {
    multiply_widened(scores, queries, rows_of(keys));
  } else if constexpr (!kWidens) {
    multiply(scores, queries, rows_of(keys));
  } else {
    using T = typename Queries::Value;
    constexpr int kSteps = ceil_div(kHeadDim, 16);
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      u32 left[2][kStrips][2][sizeof(T)];
#pragma unroll
      for (int i = 0; i < 2 * kStrips * min(kSteps - step, 2); ++i) {
        int next = i / (2 * kStrips), half = i % (2 * kStrips);
        read_four(left[next][half / 2][half % 2], queries.tile, queries.first + strip_row(0),
                  8 * half, step + next);
      }
#pragma unroll
      for (int bundle = 0; bundle < kCount / 8; ++bundle) {
        u32 words[4];
        rows_of(keys).template fetch<Side::kLeft, 1, false>(words, bundle, step / 2);
#pragma unroll
        for (int w = 0; w < 2 * min(kSteps - step, 2); ++w) {
          float2 low = widen_pair<KVElement>(words[w], 0),
                 high = widen_pair<KVElement>(words[w], 1);
          if constexpr (kKeyScaleColumns > 0) {
            float scale = scales->at(16 * bundle + strip_row(w % 2), 16 * (step + w / 2));
            low.x *= scale, low.y *= scale, high.x *= scale, high.y *= scale;
          }
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            multiply_fours<T>(scores[strip] + 8 * bundle + 4 * (w % 2), left[w / 2][strip], low,
                              high);
          }
        }
      }
    }
    if constexpr (kTokenKeyScale && kKeyScaleColumns == 0) scales->apply(scores);
#pragma unroll
    for (auto& strip : scores) scale_rows(strip, {head_scale, head_scale});
  }
}

// out += weights values, for the columns from `first` on.
template <class T, int kStrips, int kOutputs, int kCount, class Values, class ValueScales>
DEVICE void add_values(float (&out)[kStrips][kOutputs], float (&weights)[kStrips][kCount],
                       Values& values, ValueScales* scales, int first) {
  // A scale could take a weight out of float16's range, so there it goes into the values, as a
  // block's must.
  constexpr bool kScalesValues = kTokenValueScale && (kSame<T, f16> || kValueScaleColumns > 0);
  if constexpr (kTokenValueScale && !kScalesValues) scales->apply(weights);
  auto rounded = from_values<T>(weights);
  if constexpr (kWidensHalves) {
    multiply_widened(out, rounded, columns_of(values, first));
  } else if constexpr (!kWidens && kSame<T, float> && kSumsRoundedWeights) {
    multiply_apart(out, rounded, columns_of(values, first));
  } else if constexpr (!kWidens) {
    multiply(out, rounded, columns_of(values, first));
  } else {
    constexpr int kHalves = sizeof(T) / 2;  // matmul steps in 16 keys
    u32 lane = lane_index();
#pragma unroll
    for (int step = 0; step < kCount / 8; ++step) {
      u32 left[kStrips][2][sizeof(T)];
#pragma unroll
      for (int i = 0; i < kStrips * kHalves * 4; ++i) {
        int strip = i / (4 * kHalves), w = i % (4 * kHalves);
        left[strip][w % 2][w / 2] = rounded.held[strip][kHalves * step + w / 4][w % 4];
      }
#pragma unroll
      for (int chunk = 0; chunk < kOutputs / 8; chunk += 2) {
        // A word has two neighbouring columns of two neighbouring keys.
        u32 words[4];
        u32 bytes = Values::template offset<Values::is_aligned(round_up(2 * kOutputs, 32))>(
            lane % 16, first / 16 + lane / 16, 16 * step, chunk);
        ptx::load_matrices<true>(words, ptx::shared_address(&values) + bytes);
#pragma unroll
        for (int next = 0; next < min(kOutputs / 8 - chunk, 2); ++next) {
          float2 even[2], odd[2];
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            float2 scale = {1, 1};
            if constexpr (kScalesValues) {
              scale = scales->pair(4 * step + 2 * half, first + 16 * (chunk + next));
            }
            float2 a = widen_pair<KVElement>(words[2 * next + half], 0);
            float2 b = widen_pair<KVElement>(words[2 * next + half], 1);
            even[half] = make_float2(a.x * scale.x, b.x * scale.y);
            odd[half] = make_float2(a.y * scale.x, b.y * scale.y);
          }
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            float* own = out[strip] + 8 * (chunk + next);
            multiply_fours<T>(own, left[strip], even[0], even[1]);
            multiply_fours<T>(own + 4, left[strip], odd[0], odd[1]);
          }
        }
      }
    }
  }
}

// Ends what `add_values` has summed. With kWidens, that has the even ones of each 16 columns before
// the odd ones.
template <int kOutputs>
DEVICE void finish_values(float (&out)[kOutputs], float head_scale) {
  int lane = lane_index() % 4;
#pragma unroll
  for (int i = 0; i < kOutputs * kWidens; ++i) {
    // The lanes of a quad have columns 4 * lane + i / 4 % 2, and the second after that.
    if (i % 2 || i / 4 % 2) continue;
    float found[2][2];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float first = __shfl_sync(kAllLanes, out[i + j % 2 * 4], j / 2 * 2 + lane / 2, 4);
      float second = __shfl_sync(kAllLanes, out[i + j % 2 * 4 + 1], j / 2 * 2 + lane / 2, 4);
      found[j / 2][j % 2] = lane % 2 ? second : first;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) out[i + j / 2 * 4 + j % 2] = found[j / 2][j % 2] * head_scale;
  }
}

}  // namespace sdpa
