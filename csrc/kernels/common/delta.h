// A row's delta: the dot product of the output and its cotangent. A quad of lanes reads the row.
#pragma once

#include "common/gradients.h"
#include "ptx/mma.h"

namespace sdpa {

// Sixteen bytes of elements, as floats.
template <class T>
DEVICE void unpack_chunk(float (&values)[16 / sizeof(T)], uint4 chunk) {
  const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < int(16 / sizeof(T)); ++i) {
    if constexpr (kSame<T, float>) {
      values[i] = __uint_as_float(words[i]);
    } else {
      float2 pair = unpack<T>(words[i / 2]);
      values[i] = i % 2 ? pair.y : pair.x;
    }
  }
}

// Calls `visit(x, y)` for each of this lane's chunks of two rows. Unless `live`, they are zeros.
template <class A, class B>
DEVICE void for_own_chunks(const A* a, const B* b, bool live, auto visit) {
  static_assert(sizeof(A) == sizeof(B));
  constexpr int kChunk = 16 / sizeof(A), kRounds = ceil_div(kValueDim, 4 * kChunk);
  uint4 left[kRounds] = {}, right[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    int column = (4 * round + lane_index() % 4) * kChunk;
    if (live && column < kValueDim) {
      left[round] = __ldg(reinterpret_cast<const uint4*>(a + column));
      right[round] = __ldg(reinterpret_cast<const uint4*>(b + column));
    }
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float x[kChunk], y[kChunk];
    unpack_chunk<A>(x, left[round]);
    unpack_chunk<B>(y, right[round]);
    visit(x, y);
  }
}

// This lane's part of the dot product of two rows.
template <class A, class B>
DEVICE float partial_dot(const A* a, const B* b, bool live) {
  float dot = 0;
  for_own_chunks(a, b, live, [&](const auto& x, const auto& y) {
#pragma unroll
    for (int i = 0; i < int(16 / sizeof(A)); ++i) dot = fmaf(x[i], y[i], dot);
  });
  return dot;
}

// The same for floats, found as dP is: by the tensor cores, and in TF32 from the rounded cotangent.
// They truncate as they add, and unless delta loses what dP does, a large part that all values have
// in common would not cancel. T is what they multiply, after the rows have been scaled.
template <class T>
DEVICE float partial_dot_like_dp(const float* out, const float* d_out, bool live, float out_scale,
                                 float d_out_scale) {
  // Of the quads' eight rows of dO with their eight rows of the output.
  float products[4] = {}, rest = 0;
  for_own_chunks(out, d_out, live, [&](const float (&x)[4], const float (&y)[4]) {
    float high[4], cotangent[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float scaled = x[i] * out_scale;
      // Dropout's gain can take the output past the largest value.
      high[i] = as_operand<T>(kSame<T, f16> ? fminf(fmaxf(scaled, -65504), 65504) : scaled, 0).x;
      float whole = (kFullPrecision ? y[i] : as_operand<float>(y[i], 0).x) * d_out_scale;
      cotangent[i] = kFullPrecision ? as_operand<T>(whole, 0).x : whole;
      rest = fmaf(scaled - high[i], whole, rest);
      if constexpr (kFullPrecision) rest = fmaf(high[i], whole - cotangent[i], rest);
    }
    constexpr int kInWord = 4 / sizeof(T);
    auto word = [](const float* from) {
      if constexpr (kSame<T, float>)
        return __float_as_uint(*from);
      else
        return ptx::pack<T>(from[0], from[1]);
    };
#pragma unroll
    for (int i = 0; i < 4; i += 2 * kInWord) {
      const u32 left[4] = {word(cotangent + i), 0, word(cotangent + i + kInWord), 0};
      ptx::mma<T>(products, left, word(high + i), word(high + i + kInWord));
    }
  });
  int quad = lane_index() / 4;
  float diagonal = lane_index() % 4 != quad / 2 ? 0 : quad % 2 ? products[1] : products[0];
  return (diagonal + rest) / out_scale / d_out_scale;
}

// This lane's part of a row's delta. The whole warp calls it.
template <class T>
DEVICE float partial_delta(const Call& call, const Batch& batch, u32 head, u32 query,
                           const T* d_out, bool live) {
  const T* out = batch.at<T>(call.out, head, query);
  // The output is truncated too. At full precision, that offsets what dP loses over 96 columns.
  constexpr bool kImitatesDp = !kFullPrecision || (kScaledCopies && kValueDim > 96);
  if constexpr (!kOutError || (kSame<T, float> && !kImitatesDp)) {
    return partial_dot(out, d_out, live);
  } else if constexpr (!kSame<T, float>) {
    return partial_dot(out, d_out, live) +
           partial_dot(batch.at<bf16>(call.out_error, head, query), d_out, live);
  } else if constexpr (kScaledCopies) {
    const float* scales = HeadRange::of(call, batch, head / call.group).scales;
    return partial_dot_like_dp<f16>(out, d_out, live, __ldg(scales + kVectorV),
                                    __ldg(scales + kVectorO));
  } else {
    return partial_dot_like_dp<float>(out, d_out, live, 1, 1);
  }
}

}  // namespace sdpa
