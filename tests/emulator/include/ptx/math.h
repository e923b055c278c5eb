// The host twin of csrc/kernels/ptx/math.h.
#pragma once

#include "ptx/types.h"

namespace emulator {

template <class T>
constexpr Element kElement = sdpa::kSame<T, bf16>   ? Element::kBf16
                             : sdpa::kSame<T, f16>  ? Element::kF16
                             : sdpa::kSame<T, e4m3> ? Element::kE4m3
                                                    : Element::kTf32;

}  // namespace emulator

namespace sdpa::ptx {

DEVICE int opaque(int x) { return x; }
DEVICE float relu(float x) { return x <= 0 ? 0 : x; }
DEVICE float exp2(float x) { return emulator::exp2_flushed(x); }
DEVICE float log2(float x) { return emulator::log2_flushed(x); }
DEVICE float reciprocal(float x) { return emulator::reciprocal_flushed(x); }
DEVICE float tanh(float x) { return tanhf(x); }

template <class T>
DEVICE u32 pack(float low, float high) {
  return emulator::pack(emulator::kElement<T>, low, high);
}

DEVICE u32 pack_e4m3(float4 four) {
  using emulator::to_e4m3;
  return to_e4m3(four.x) | to_e4m3(four.y) << 8 | to_e4m3(four.z) << 16 |
         u32(to_e4m3(four.w)) << 24;
}

DEVICE u32 e4m3_to_f16(u16 pair) {
  return pack<f16>(emulator::e4m3_to_float(pair), emulator::e4m3_to_float(pair >> 8));
}

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(f16 x) { return emulator::f16_to_float(x.bits); }

DEVICE u32 round_to_tf32(float x) {
  return isnan(x) ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & 0xffffe000;
}

}  // namespace sdpa::ptx
