// Interval arithmetic on integers, which wrap.
#pragma once

#include "mods/interval.h"

namespace sdpa::mods {

using Ints = Interval<int>;

// Exact ends, wrapped to 32 bits. They stay in order if both wrap the same number of times.
DEVICE Ints wrapped(i64 low, i64 high) {
  bool is_whole = (low - kIntMin) >> 32 == (high - kIntMin) >> 32;
  return is_whole ? Ints{int(low), int(high)} : anything<int>();
}

// For an exact function that is monotonic in each operand while the other is held.
template <class Function>
DEVICE Ints at_corners(Ints x, Ints y, Function f) {
  i64 a = f(x.low, y.low), b = f(x.low, y.high), c = f(x.high, y.low), d = f(x.high, y.high);
  return wrapped(min(min(a, b), min(c, d)), max(max(a, b), max(c, d)));
}

DEVICE Ints add(Ints x, Ints y) { return wrapped(i64(x.low) + y.low, i64(x.high) + y.high); }
DEVICE Ints subtract(Ints x, Ints y) { return wrapped(i64(x.low) - y.high, i64(x.high) - y.low); }

DEVICE Ints multiply(Ints x, Ints y) {
  return at_corners(x, y, [](i64 a, i64 b) { return a * b; });
}

DEVICE Ints absolute(Ints x) {
  i64 low = x.low, high = x.high;
  return wrapped(max(max(low, -high), i64(0)), max(-low, high));
}

DEVICE Ints square(Ints x) { return multiply(absolute(x), absolute(x)); }

DEVICE Ints wrap_index(Ints x, Ints size) {
  if (x.low >= 0) return x;
  Ints moved = add(Ints{x.low, min(x.high, -1)}, size);
  return x.high < 0 ? moved : hull(moved, Ints{0, x.high});
}

// Division by 0 or -1 has special cases, which break the order of the results.
DEVICE bool is_plain_divisor(Ints y) { return y.low > 0 || y.high < -1; }

DEVICE Ints divide(Ints x, Ints y) {
  if (!is_plain_divisor(y)) return anything<int>();
  return at_corners(x, y, [](int a, int b) { return divide(a, b); });
}

DEVICE Ints floor_divide(Ints x, Ints y) {
  if (!is_plain_divisor(y)) return anything<int>();
  return at_corners(x, y, [](int a, int b) { return floor_divide(a, b); });
}

// Within one period a remainder rises with x.
DEVICE Ints remainder_of(Ints x, Ints y) {
  if (is_single(y) && is_single(divide(x, y))) {
    return {remainder_of(x.low, y.low), remainder_of(x.high, y.low)};
  }
  Ints toward_zero = hull(x, exactly(0));
  if (y.low <= 0) return toward_zero;
  return {max(toward_zero.low, 1 - y.high), min(toward_zero.high, y.high - 1)};
}

DEVICE Ints modulo(Ints x, Ints y) {
  if (is_single(y) && is_single(floor_divide(x, y))) {
    return {modulo(x.low, y.low), modulo(x.high, y.low)};
  }
  return {y.low < 0 ? y.low + 1 : 0, y.high > 0 ? y.high - 1 : 0};
}

DEVICE Ints divide_unsigned(Ints x, Ints y) {
  return x.low >= 0 && y.low > 0 ? divide(x, y) : anything<int>();
}

DEVICE Ints remainder_unsigned(Ints x, Ints y) {
  if (y.low <= 0) return anything<int>();
  return x.low >= 0 ? modulo(x, y) : Ints{0, y.high - 1};
}

DEVICE Ints shift_left(Ints x, Ints bits) {
  if (bits.low < 0 || bits.high > 31) return anything<int>();
  return at_corners(x, bits, [](i64 a, int b) { return a * (i64(1) << b); });
}

DEVICE Ints shift_right(Ints x, Ints bits) {
  if (bits.low < 0) bits = {0, 31};
  return at_corners(x, bits, [](int a, int b) { return shift_right(a, b); });
}

DEVICE Ints shift_right_unsigned(Ints x, Ints bits) {
  if (x.low >= 0) return shift_right(x, bits);
  if (bits.low <= 0) return anything<int>();
  if (x.high >= 0) return {0, shift_right_unsigned(-1, bits.low)};
  return {shift_right_unsigned(x.low, bits.high), shift_right_unsigned(x.high, bits.low)};
}

// Bit operations follow which bits are surely set and which may be: an interval's values share
// every bit above the highest in which its ends differ.
struct KnownBits {
  int surely, maybe;

  static DEVICE KnownBits of(Ints x) {
    int free = shift_right_unsigned(-1, __clz(x.low ^ x.high));
    return {x.low & ~free, x.low | free};
  }

  DEVICE Ints interval() const {
    int free_sign = (surely ^ maybe) & kIntMin;
    return {surely | free_sign, maybe & ~free_sign};
  }
};

DEVICE Ints bit_and(Ints x, Ints y) {
  // A remainder by a power of two.
  if (is_single(y) && y.low >= 0 && y.low < kIntMax && (y.low & (y.low + 1)) == 0) {
    return modulo(x, exactly(y.low + 1));
  }
  KnownBits a = KnownBits::of(x), b = KnownBits::of(y);
  return KnownBits{a.surely & b.surely, a.maybe & b.maybe}.interval();
}

DEVICE Ints bit_or(Ints x, Ints y) {
  KnownBits a = KnownBits::of(x), b = KnownBits::of(y);
  return KnownBits{a.surely | b.surely, a.maybe | b.maybe}.interval();
}

DEVICE Ints bit_xor(Ints x, Ints y) {
  KnownBits a = KnownBits::of(x), b = KnownBits::of(y);
  int free = (a.surely ^ a.maybe) | (b.surely ^ b.maybe), fixed = a.surely ^ b.surely;
  return KnownBits{fixed & ~free, fixed | free}.interval();
}

}  // namespace sdpa::mods
