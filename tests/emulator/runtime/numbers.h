// The 16-bit float types, by hand because g++ has _Float16 only in some versions and targets.
#pragma once

#include "machine.h"

namespace emulator {

inline float widen(Element element, u16 bits) {
  if (element == Element::kBf16) return std::bit_cast<float>(u32(bits) << 16);
  const u32 sign = u32(bits & 0x8000) << 16, rest = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | rest);
  const float size =
      bits & 0x7c00 ? std::bit_cast<float>(rest + (112 << 23)) : (bits & 0x3ff) * 0x1p-24f;
  return sign ? -size : size;
}

// Drops the low `count` bits, rounding to nearest with ties to even.
inline u32 rounded(u32 bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline u16 narrow(Element element, float x) {
  if (x != x) return 0x7fff;
  const u32 bits = std::bit_cast<u32>(x);
  if (element == Element::kBf16) return rounded(bits, 16);
  const u16 sign = bits >> 16 & 0x8000;
  const float size = __builtin_fabsf(x);
  if (size < 0x1p-14f) return sign | u16(__builtin_rintf(size * 0x1p24f));
  return sign | std::min(rounded((bits & 0x7fffffff) - (112 << 23), 13), 0x7c00u);
}

}  // namespace emulator
