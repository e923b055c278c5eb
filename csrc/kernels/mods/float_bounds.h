// Interval arithmetic on floats. Rounding keeps order, so the ends need no margin as long as they
// are rounded as the mask's own values are: once for each operation.
#pragma once

#include "mods/floats.h"
#include "mods/interval.h"

namespace sdpa::mods {

using Floats = Interval<float>;

DEVICE bool is_finite(Floats x) { return isfinite(x.low) && isfinite(x.high); }

// Infinite operands can make NaN between the corners, so they give up.
template <class Function>
DEVICE Floats at_corners(Floats x, Floats y, Function f) {
  if (!is_finite(x) || !is_finite(y)) return anything<float>();
  float a = f(x.low, y.low), b = f(x.low, y.high), c = f(x.high, y.low), d = f(x.high, y.high);
  return {fminf(fminf(a, b), fminf(c, d)), fmaxf(fmaxf(a, b), fmaxf(c, d))};
}

DEVICE Floats add(Floats x, Floats y) {
  return at_corners(x, y, [](float a, float b) { return __fadd_rn(a, b); });
}

DEVICE Floats subtract(Floats x, Floats y) {
  return at_corners(x, y, [](float a, float b) { return __fsub_rn(a, b); });
}

DEVICE Floats multiply(Floats x, Floats y) {
  return at_corners(x, y, [](float a, float b) { return __fmul_rn(a, b); });
}

DEVICE Floats divide(Floats x, Floats y) {
  if (y.low <= 0 && y.high >= 0) return anything<float>();
  return at_corners(x, y, [](float a, float b) { return a / b; });
}

DEVICE Floats remainder_of(Floats x, Floats y) {
  if (!is_finite(x) || y.low <= 0) return anything<float>();
  return {x.low < 0 ? -y.high : 0, x.high > 0 ? y.high : 0};
}

DEVICE Floats negate(Floats x) { return {-x.high, -x.low}; }

DEVICE Floats absolute(Floats x) {
  if (may_be_nan(x)) return x;
  return {fmaxf(fmaxf(x.low, -x.high), 0), fmaxf(-x.low, x.high)};
}

DEVICE Floats square(Floats x) { return multiply(absolute(x), absolute(x)); }

// For a function that never falls, and whose domain is an interval.
template <class Function>
DEVICE Floats rising(Floats x, Function f) {
  return may_be_nan(x) ? x : between(f(x.low), f(x.high));
}

// The library's functions may be a few units in the last place out of order.
DEVICE Floats widened(Floats x) {
  auto margin = [](float end) { return fmaf(fabsf(end), 0x1p-19f, 0x1p-126f); };
  return between(x.low - margin(x.low), x.high + margin(x.high));
}

DEVICE Floats to_float(Interval<int> x) { return {float(x.low), float(x.high)}; }

// The conversion saturates, and takes NaN to 0, which the full range holds.
DEVICE Interval<int> to_int(Floats x) { return {__float2int_rz(x.low), __float2int_rz(x.high)}; }

}  // namespace sdpa::mods
