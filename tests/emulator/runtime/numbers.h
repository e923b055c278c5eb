// The 16-bit float types.
#pragma once

#include "machine.h"

namespace emulator {

inline float widen(Element element, u16 bits) {
  if (element == Element::kBf16) return std::bit_cast<float>(u32(bits) << 16);
  return std::bit_cast<_Float16>(bits);
}

// Rounds to nearest, ties to even.
inline u16 narrow(Element element, float x) {
  if (x != x) return 0x7fff;
  if (element == Element::kF16) return std::bit_cast<u16>(_Float16(x));
  const u32 bits = std::bit_cast<u32>(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator
