// Integer operations of a score_mod or mask_mod. They give XLA's results for every operand, where
// C++ leaves some undefined. With a constant operand, the checks compile to nothing.
#pragma once

#include "ptx/types.h"

namespace sdpa::mods {

// A position as two parts that have no bit in common. Shifts and masks work on each, so that the
// compiler finds which results are the same in all of an aligned block's columns.
struct Position {
  int base, rest;

  DEVICE Position(int base, int rest = 0) : base(base), rest(rest) {}
};

constexpr int kIntMax = 0x7fffffff;
constexpr int kIntMin = -kIntMax - 1;

DEVICE int minimum(int x, int y) { return min(x, y); }
DEVICE int maximum(int x, int y) { return max(x, y); }
DEVICE int absolute(int x) { return x < 0 ? int(0 - u32(x)) : x; }
DEVICE int wrap_index(int x, int size) { return x < 0 ? int(u32(x) + u32(size)) : x; }

// As integers, an address is one instruction. As pointers, the compiler would take the row's offset
// apart and add it again for each element.
template <class T>
DEVICE T load(const T* row, int index) {
  return __ldg(reinterpret_cast<const T*>(u64(row) + i64(index) * i64(sizeof(T))));
}

DEVICE int divide(int x, int y) {
  int quotient = x / (y == 0 || (x == kIntMin && y == -1) ? 1 : y);
  return y == 0 ? -1 : quotient;
}

DEVICE int remainder_of(int x, int y) { return int(u32(x) - u32(divide(x, y)) * u32(y)); }

DEVICE int floor_divide(int x, int y) {
  return divide(x, y) - (remainder_of(x, y) != 0 && (y == 0 || (x ^ y) < 0));
}

DEVICE int modulo(int x, int y) {
  int rest = y == 0 ? 0 : remainder_of(x, y);
  return rest != 0 && (rest ^ y) < 0 ? rest + y : rest;
}

// For negative x, floor(x / y) is ~(~x / y).
DEVICE int floor_divide_by_positive(int x, int y) {
  int sign = x >> 31;
  return int(u32(x ^ sign) / u32(y)) ^ sign;
}

DEVICE int modulo_by_positive(int x, int y) {
  return int(u32(x) - u32(floor_divide_by_positive(x, y)) * u32(y));
}

DEVICE int divide_unsigned(int x, int y) { return y == 0 ? -1 : int(u32(x) / u32(y)); }
DEVICE int remainder_unsigned(int x, int y) { return y == 0 ? x : int(u32(x) % u32(y)); }

DEVICE int shift_left(int x, int bits) { return u32(bits) < 32 ? int(u32(x) << bits) : 0; }
DEVICE int shift_right(int x, int bits) { return x >> min(u32(bits), 31u); }
DEVICE int shift_right_unsigned(int x, int bits) {
  return u32(bits) < 32 ? int(u32(x) >> bits) : 0;
}

}  // namespace sdpa::mods
