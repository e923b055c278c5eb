// What the kernels of a backward pass share: prepare.cu, a family's main kernel, and finish.cu.
#pragma once

#include "common/visibility.h"
#include "ptx/memory.h"

namespace sdpa {

// The rows of Gradients::row_stats. A probability is 2 ^ ((logit - shift) * log2(e) + offset).
//
// The shift is 0 where the logsumexp is small enough to be a part of the offset, which saves an
// instruction for each score. In a far row, or with a bias, the shift is the logsumexp.
enum Stat { kOffset, kDelta, kShift, kStats };

// The columns of Gradients::magnitudes.
enum Magnitude { kOutGradientSquared, kValueSquared, kLargestDelta };

// Scratch is indexed by position: a token's index minus an origin. With lengths the origin is
// negative, so that a block ends exactly at the live length and nothing past it is ever loaded.
struct Gradients {
  Tensor d_out, d_lse;
  Tensor d_query, d_key, d_value;
  // [head, Stat, position]. A position outside the live queries has no weight.
  Tensor row_stats;
  // float32 sums, not yet scaled, as [head, strip of 16 positions, 8 columns, lane, 4 values]: the
  // order of registers. Keys and values have them only when several blocks add to them.
  Tensor query_sum, key_sum, value_sum;
  // [head, position]: each row's part of these gradients.
  Tensor d_sinks, d_scale;
  // [key head, Magnitude], in float16 only: the largest squared norms of a row, and |delta|.
  Tensor magnitudes;
};

// The origin for blocks of `block` tokens.
DEVICE int origin_of(const Tensor& lengths, int live, int block) {
  return lengths.data ? live - round_up(live, block) : 0;
}

// The token whose gradient a position holds. Those before the start hold zeros, as tokens past the
// live length need, so they stand for the last ones.
DEVICE int token_at(int position, int origin, int positions) {
  return position + origin + (position + origin < 0 ? positions : 0);
}

// Cards before sm_90 add one float at a time. Their sums swap the last two axes, so that a warp's
// floats are neighbours there too.
constexpr bool kAddsFours = __CUDA_ARCH__ >= 900;

// A thread's first four values of a sum; the next four lie kSumStep further.
constexpr int kSumStep = 128;
DEVICE float* sum_of(const Tensor& sum, const Batch& batch, int head, int strip) {
  return batch.at<float>(sum, head, strip) + (kAddsFours ? 4 : 1) * lane_index();
}

DEVICE void add_to_sum(float* target, const float* four) {
  if constexpr (kAddsFours) {
    ptx::add_floats(target, four);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) atomicAdd(target + 32 * i, four[i]);
  }
}

DEVICE float4 read_sum(const float* source) {
  if constexpr (kAddsFours) return __ldg(reinterpret_cast<const float4*>(source));
  return make_float4(__ldg(source), __ldg(source + 32), __ldg(source + 64), __ldg(source + 96));
}

// The probability of a value from Scores::transform, given its query's stats. Without a bias, far
// rows must have gone through shift_far_rows.
DEVICE float probability(float value, float unit, float offset, float shift) {
  return ptx::exp2(fmaf(kBias ? value - shift : value, unit * kLog2E, offset));
}

// Whether a block needs shift_far_rows, given its queries' shifts in shared memory.
template <int kQueries>
DEVICE bool has_far_rows(const float (&shifts)[kQueries]) {
  if constexpr (kBias) return false;
  uint4 bits = reinterpret_cast<const uint4*>(shifts)[min(lane_index(), kQueries / 4 - 1)];
  return agreed(bits.x | bits.y | bits.z | bits.w);
}

// Subtracts `shift(i)` from the logit of value i, rounded as the forward pass rounded it.
template <int kCount, class Shift>
DEVICE void shift_far_rows(float (&values)[kCount], float unit, Shift shift) {
  float over_unit = ptx::reciprocal(unit);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (shift(i) != 0) values[i] = fminf(__fmul_rn(values[i], unit) - shift(i), 0) * over_unit;
  }
}

// Score gradients can leave float16's range at either end while every result is inside it. So they
// are multiplied by a power of two that puts their bound, by Cauchy-Schwarz, just under 2^15.
constexpr bool kHasGain = kSame<Element, f16>;

DEVICE float score_gradient_gain(const Call& call, const Gradients& gradients, const Batch& batch,
                                 int key_head) {
  if constexpr (!kHasGain) return 1;
  const float* largest = batch.at<const float>(gradients.magnitudes, key_head);
  float logarithm = ptx::log2(largest[kOutGradientSquared] * largest[kValueSquared]);
  float bound = fmaf(ptx::exp2(logarithm / 2), call.dropout_gain, largest[kLargestDelta]);
  int exponent = __float_as_int(bound) >> 23;
  return __int_as_float(clamp(127 + 14 + 127 - exponent, 127 - 100, 127 + 60) << 23);
}

DEVICE float with_gain(float x, float gain) { return kHasGain ? x * gain : x; }
DEVICE float without_gain(float x, float gain) { return kHasGain ? x * ptx::reciprocal(gain) : x; }

// The scale's gradient is the sum over rows of a query times its unscaled gradient.
template <int kCount>
DEVICE float dot_with_query(const Element* query, const float (&values)[kCount], int r) {
  float dot = 0;
#pragma unroll
  for (int i = 0; i < kHeadDim / 2; ++i) {
    if (query && row_of(i) == r) {
      dot = fmaf(values[i], ptx::to_float(query[strip_column(slot_of(i))]), dot);
    }
  }
  return quad_sum(dot);
}

// Sixteen bytes of elements, as floats.
constexpr int kChunk = 16 / sizeof(Element);
DEVICE void unpack_chunk(float (&values)[kChunk], uint4 chunk) {
  const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if constexpr (kSame<Element, float>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      float2 pair = unpack<typename Choice<kSame<Element, f16>, f16, bf16>::Type>(words[i / 2]);
      values[i] = i % 2 ? pair.y : pair.x;
    }
  }
}

// One warp's item in a pass over strips. Heads come last, as in memory.
struct StripItem {
  int batch, strip, head;

  DEVICE StripItem(i64 item, int strips, int heads)
      : batch(item / heads / strips), strip(item / heads % strips), head(item % heads) {}
};

// Shares out the strips of all batch entries and heads among the grid's warps.
template <class Visit>
DEVICE void for_each_strip(const Call& call, int strips, int heads, Visit visit) {
  i64 items = i64(call.batch_size()) * strips * heads;
  for (i64 item = blockIdx.x * (kThreads / 32) + warp_index(); item < items;
       item += gridDim.x * (kThreads / 32)) {
    visit(StripItem(item, strips, heads));
  }
}

}  // namespace sdpa
