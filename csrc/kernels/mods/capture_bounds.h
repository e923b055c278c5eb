// What a load from a capture can give, for an interval of indices.
#pragma once

#include "mods/interval.h"

namespace sdpa::mods {

// Each index is in range, but an interval's ends may overshoot.
DEVICE Interval<int> inside(Interval<int> index, int size) {
  return {max(min(index.low, size - 1), 0), max(min(index.high, size - 1), 0)};
}

template <class T, class Stored, class Captures>
DEVICE Interval<T> gather(const Captures& captures, int capture, Interval<int> index, int size) {
  auto [first, last] = inside(index, size);
  if (first == last) return exactly(T(__ldg(captures.template data<Stored>(capture) + first)));
  Interval<Stored> found = captures.template bounds<Stored>(capture, first, last);
  return between(T(found.low), T(found.high));
}

// The same in a loop, where only a single index is looked up. A range of rows would hold all their
// columns at every step, which tells little for many loads and registers.
template <class T, class Stored, class Captures>
DEVICE Interval<T> gather_one(const Captures& captures, int capture, Interval<int> index,
                              int size) {
  auto [first, last] = inside(index, size);
  if (first != last) return anything<T>();
  return exactly(T(__ldg(captures.template data<Stored>(capture) + first)));
}

// Narrows `all`, a load's bounds, to the values that pass a test. If none does, the result meets
// no bounded interval. It reads every element, so it leaves a long range as it is.
template <class Captures, class Test>
DEVICE Interval<int> passing(const Captures& captures, int capture, Interval<int> index, int size,
                             Interval<int> all, Test passes) {
  constexpr int kLongest = 256;
  constexpr Interval<int> kNone = {kIntMax, kIntMin};
  if (is_single(all)) return passes(all.low) ? all : kNone;
  auto [first, last] = inside(index, size);
  if (last - first >= kLongest || (passes(all.low) && passes(all.high))) return all;
  const int* data = captures.template data<int>(capture);
  Interval<int> found = kNone;
  // Eight loads are in flight at a time. Reading the last element again changes nothing.
#pragma unroll 1
  for (int start = first; start <= last; start += 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int x = __ldg(data + min(start + i, last));
      if (passes(x)) found = hull(found, exactly(x));
    }
  }
  return found;
}

}  // namespace sdpa::mods
