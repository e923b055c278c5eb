// Interval arithmetic, by which a mask_mod judges a whole block. A result holds every value that
// the operation can give for operands in their intervals. Here is what all types share.
#pragma once

#include "mods/integers.h"

namespace sdpa {

// Both ends are included. For a bool, `low` means surely true and `!high` surely false. A float
// may be NaN only if its interval runs from -infinity to infinity.
template <class T>
struct Interval {
  T low, high;
};

namespace mods {

template <class T>
DEVICE Interval<T> anything() {
  if constexpr (kSame<T, float>) {
    return {__uint_as_float(0xff800000), __uint_as_float(0x7f800000)};
  } else if constexpr (kSame<T, int>) {
    return {kIntMin, kIntMax};
  } else {
    return {false, true};
  }
}

template <class T>
DEVICE Interval<T> between(T low, T high) {
  return low <= high ? Interval<T>{low, high} : anything<T>();  // NaN fails the test
}

template <class T>
DEVICE Interval<T> exactly(T x) {
  return between(x, x);
}

template <class T>
DEVICE bool is_single(Interval<T> x) {
  return x.low == x.high;
}

template <class T>
DEVICE bool may_be_nan(Interval<T> x) {
  return kSame<T, float> && x.low == anything<T>().low && x.high == anything<T>().high;
}

template <class T>
DEVICE Interval<T> hull(Interval<T> x, Interval<T> y) {
  return {x.low < y.low ? x.low : y.low, x.high > y.high ? x.high : y.high};
}

template <class T>
DEVICE bool meet(Interval<T> x, Interval<T> y) {
  return x.low <= y.high && y.low <= x.high;
}

template <class T>
DEVICE Interval<T> select(Interval<bool> condition, Interval<T> x, Interval<T> y) {
  return condition.low ? x : !condition.high ? y : hull(x, y);
}

template <class T>
DEVICE Interval<T> minimum(Interval<T> x, Interval<T> y) {
  if (may_be_nan(x) || may_be_nan(y)) return anything<T>();
  return {x.low < y.low ? x.low : y.low, x.high < y.high ? x.high : y.high};
}

template <class T>
DEVICE Interval<T> maximum(Interval<T> x, Interval<T> y) {
  if (may_be_nan(x) || may_be_nan(y)) return anything<T>();
  return {x.low > y.low ? x.low : y.low, x.high > y.high ? x.high : y.high};
}

DEVICE Interval<bool> bit_not(Interval<bool> x) { return {!x.high, !x.low}; }

DEVICE Interval<bool> bit_and(Interval<bool> x, Interval<bool> y) {
  return {x.low && y.low, x.high && y.high};
}

DEVICE Interval<bool> bit_or(Interval<bool> x, Interval<bool> y) {
  return {x.low || y.low, x.high || y.high};
}

template <class T>
DEVICE Interval<bool> less(Interval<T> x, Interval<T> y) {
  return {x.high < y.low, x.low < y.high};
}

template <class T>
DEVICE Interval<bool> less_equal(Interval<T> x, Interval<T> y) {
  return {x.high <= y.low && !may_be_nan(x) && !may_be_nan(y), x.low <= y.high};
}

template <class T>
DEVICE Interval<bool> equal(Interval<T> x, Interval<T> y) {
  return {is_single(x) && is_single(y) && x.low == y.low, meet(x, y)};
}

template <class T>
DEVICE Interval<bool> not_equal(Interval<T> x, Interval<T> y) {
  return bit_not(equal(x, y));
}

DEVICE Interval<bool> bit_xor(Interval<bool> x, Interval<bool> y) { return not_equal(x, y); }

}  // namespace mods
}  // namespace sdpa
