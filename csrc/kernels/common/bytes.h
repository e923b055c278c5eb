// Widens eight-bit numbers. Every one of them is exact in bfloat16 and in float16.
#pragma once

#include "common/basics.h"

namespace sdpa {

// Bytes 2 * half and 2 * half + 1 of a word.
template <class T>
DEVICE float2 widen_pair(u32 word, int half) {
  if constexpr (kSame<T, i8>) {
    // In the last byte of 2^23, a byte counts units.
    auto one = [&](int i) {
      return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7650 + i)) - 0x800080;
    };
    return make_float2(one(2 * half), one(2 * half + 1));
  } else if constexpr (kSame<T, e4m3> && __CUDA_ARCH__ >= 890) {
    return unpack<f16>(ptx::e4m3_to_f16(u16(word >> 16 * half)));
  } else {
    u32 high_bytes = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
    if constexpr (kSame<T, e5m2>) return unpack<f16>(high_bytes);
    // Only NaN, which is all ones, carries into the exponent's fifth bit.
    u32 size = high_bytes >> 1 & 0x3f803f80, nan = (size + 0x00800080) & 0x40004000;
    float2 small = unpack<f16>((high_bytes & 0x80008000) | size | nan);
    return make_float2(256 * small.x, 256 * small.y);
  }
}

// Eight of them as 16-bit values of T, times `scale` with kScales.
template <class Stored, class T, bool kScales>
DEVICE uint4 widen_eight(uint2 stored, float scale) {
  auto pair = [&](u32 word, int half) {
    float2 x = widen_pair<Stored>(word, half);
    return kScales ? ptx::pack<T>(x.x * scale, x.y * scale) : ptx::pack<T>(x.x, x.y);
  };
  return make_uint4(pair(stored.x, 0), pair(stored.x, 1), pair(stored.y, 0), pair(stored.y, 1));
}

}  // namespace sdpa
