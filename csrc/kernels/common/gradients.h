// What the kernels of a backward pass share: prepare.cu, a family's main kernel, and finish.cu.
#pragma once

#include "common/scores.h"

namespace sdpa {

// cuda/kernels/common/gradients.py declares `Gradients`, with those of these tensors that a kernel
// uses:
//
//   d_out, d_residual, d_query, d_key, d_value
//   row_stats    [head, strip of 16 positions, Stat, position]. One outside the live queries has
//                no weight.
//   stat_terms   [head, strip, position]: a StatTerms for each, where the main kernel takes those.
//   query_sum, key_sum, value_sum
//                float32 sums, not yet scaled, as [head, strip, 8 columns, lane, 4 values]: the
//                order of registers. dK and dV have them only when several CTAs add to them.
//                Where only the last tiles are split, these hold just their strips. With
//                deterministic=True, each split of a head has a sum of its own.
//   dq_turns     [head, block of queries]: a DqTurns for each, where tiles add to query_sum in
//                order. Nothing then clears that.
//   d_scale, d_sinks
//                [head, position]: each row's part of these gradients.
//   magnitudes   [key head, Magnitude], in float16 only.
//   far_row      see has_far_rows.
//
// Scratch is indexed by position: a token's index minus an origin. With lengths the origin is
// negative, so that a block ends exactly at the live length and nothing past it is ever loaded.

// A probability is 2 ^ ((logit - shift) * log2(e) + offset).
//
// The shift is 0 where the logsumexp is small enough to be a part of the offset, which saves an
// instruction for each score. In a far row, or with kHugeLogits, the shift is the logsumexp.
enum Stat { kOffset, kDelta, kShift, kStats };

template <class Position>
DEVICE constexpr Position stat_index(Position position, Stat which) {
  return (position / 16 * kStats + which) * 16 + position % 16;
}

// A block's stats in shared memory, as they lie in row_stats.
template <int kQueries>
struct alignas(16) BlockStats {
  float values[kQueries * kStats];

  // That of one of the thread's columns, in a strip of scores that starts at column `first`.
  DEVICE float of_slot(Stat which, int slot, int first = 0) const {
    const float* own = values + first * kStats + strip_column(0);
    float2 pair = *reinterpret_cast<const float2*>(own + stat_index(slot / 2 * 8, which));
    return slot % 2 ? pair.y : pair.x;
  }
};

// A query's stats as a matmul can add them (sm90/stat_terms.h): its offset in units of the dot
// product, and minus its delta. Each is the exact sum of four bfloat16s.
struct alignas(16) StatTerms {
  uint2 offset, delta;
};

// Three bfloat16s whose sum is x, and a zero.
DEVICE uint2 terms_of(float x) {
  auto cut = [](float y) { return __float_as_uint(y) & 0xffff0000; };
  float rest = x - __uint_as_float(cut(x)), last = rest - __uint_as_float(cut(rest));
  return make_uint2(cut(rest) | cut(x) >> 16, cut(last) >> 16);
}

DEVICE StatTerms& stat_terms_at(const auto& gradients, const Batch& batch, u32 head, u32 position) {
  float* strip = batch.at<float>(gradients.stat_terms, head, position / 16);
  return reinterpret_cast<StatTerms*>(strip)[position % 16];
}

// Whether any row of the call is far. Even a test for that in each block slows a main loop by 5%,
// so kernels hold a second loop for such calls.
//
// Each far row writes its number in `far_row`. Nothing clears that, so it counts only if the row
// that it names is far.
DEVICE bool has_far_rows(const Call& call, const auto& gradients) {
  if constexpr (kHugeLogits) return false;
  u64 row = __ldg(static_cast<const u64*>(gradients.far_row.data));
  const float* stats = static_cast<const float*>(gradients.row_stats.data);
  u64 rows = u64(call.batch_size) * call.heads * gradients.row_stats.rows * 16;
  return row < rows && __ldg(stats + stat_index(row, kShift)) != 0;
}

template <bool kValue>
struct Flag {
  static constexpr bool kIsSet = kValue;
};

// Calls `run(Flag<is_far>())`. The warp agrees on `is_far`.
template <class Run>
DEVICE void with_far_rows(bool is_far, Run run) {
  if constexpr (kHugeLogits) {
    run(Flag<false>());
  } else if (warp_any(is_far)) {
    run(Flag<true>());
  } else {
    run(Flag<false>());
  }
}

// The largest squared norm of a row of dO and of V, and the largest |delta|.
enum Magnitude { kOutGradientSquared, kValueSquared, kLargestDelta };

// The origin for blocks of `block` tokens.
DEVICE int origin_of(const Tensor& lengths, int live, int block) {
  return lengths.data ? live - round_up(live, block) : 0;
}

// The token whose gradient a position holds. Those before the start hold zeros, as tokens past the
// live length need, so they stand for the last ones.
DEVICE int token_at(int position, int origin, int positions) {
  return position + origin + (position + origin < 0 ? positions : 0);
}

// For each half of a block of dQ's sum, how many tiles' parts are in it (sm90/dq_turns.h).
// prepare.cu clears it.
struct alignas(16) DqTurns {
  u32 added[2];
};

DEVICE DqTurns* turns_of(const auto& gradients) {
  return static_cast<DqTurns*>(gradients.dq_turns.data);
}

// Cards before sm_90 add one float at a time. Their sums swap the last two axes, so that a warp's
// floats are neighbours there too.
constexpr bool kAddsFours = __CUDA_ARCH__ >= 900;

// A thread's first four values of a sum; the next four lie kSumStep further.
constexpr int kSumStep = 128;
DEVICE float* sum_of(const Tensor& sum, const Batch& batch, int head, int strip) {
  return batch.at<float>(sum, head, strip) + (kAddsFours ? 4 : 1) * lane_index();
}

// The same for a strip that is numbered through the sum's heads and batch entries.
DEVICE float* flat_sum_of(const Tensor& sum, u32 strip) {
  return static_cast<float*>(sum.data) + u64(strip) * sum.columns +
         (kAddsFours ? 4 : 1) * lane_index();
}

DEVICE u32 strips_in(const Tensor& sum) {
  u32 strips = u32(sum.heads) * sum.rows;
#pragma unroll
  for (int size : sum.batch) strips *= size;
  return strips;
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

// dS can leave float16's range at either end while every result is inside it. So it
// is multiplied by a power of two that puts its bound, by Cauchy-Schwarz, just under 2^15.
constexpr bool kHasGain = kSame<MatmulElement, f16>;

DEVICE float score_gradient_gain(const Call& call, const auto& gradients, const Batch& batch,
                                 int key_head) {
  if constexpr (!kHasGain) return 1;
  if constexpr (kScaledCopies) return __ldg(&HeadRange::of(call, batch, key_head).gain);
  const float* largest = batch.at<const float>(gradients.magnitudes, key_head);
  float logarithm = ptx::log2(largest[kOutGradientSquared] * largest[kValueSquared]);
  float bound = fmaf(ptx::exp2(logarithm / 2), call.dropout_gain, largest[kLargestDelta]);
  int exponent = __float_as_int(bound) >> 23;
  return __int_as_float(clamp(127 + 14 + 127 - exponent, 127 - 100, 127 + 60) << 23);
}

DEVICE float with_gain(float x, float gain) { return kHasGain ? x * gain : x; }
DEVICE float without_gain(float x, float gain) { return kHasGain ? x * ptx::reciprocal(gain) : x; }

// The scale's gradient is the sum over rows of a query times its unscaled gradient.
template <int kColumns = kHeadDim, int kCount>
DEVICE float dot_with_query(const QElement* query, const float (&values)[kCount], int r) {
  float dot = 0;
#pragma unroll
  for (int i = 0; i < min(kColumns / 2, kCount); ++i) {
    if (query && row_of(i) == r) {
      dot = fmaf(values[i], ptx::to_float(query[strip_column(slot_of(i))]), dot);
    }
  }
  return quad_sum(dot);
}

// One warp's item in a pass over strips. Heads come last, as in memory.
struct StripItem {
  int batch, strip, head;

  DEVICE StripItem(u32 item, u32 strips, u32 heads)
      : batch(item / heads / strips), strip(item / heads % strips), head(item % heads) {}
};

// Shares out the strips of all batch entries and heads among the grid's warps. It goes backwards
// because the main kernels go forwards: each then starts on what the one before left in L2.
template <int kThreads, class Visit>
DEVICE void for_each_strip(const Call& call, int strips, int heads, Visit visit) {
  u32 items = u32(call.batch_size) * strips * heads;
  for (u32 item = blockIdx.x * (kThreads / 32) + warp_index(); item < items;
       item += gridDim.x * (kThreads / 32)) {
    visit(StripItem(items - 1 - item, strips, heads));
  }
}

}  // namespace sdpa
