// What a kernel needs to run generated functions on given points. generated.py writes the rest.
#pragma once

#include "common/tensor.h"
#include "mods/interval.h"

namespace sdpa {

struct Params {
  Tensor points, data, out;
};

// Captures lie end to end in `words`. Each case's `starts` has where they begin.
struct TestCaptures {
  const int* words;
  const int* starts;

  template <class T>
  DEVICE const T* data(int n) const {
    return reinterpret_cast<const T*>(words + starts[n]);
  }

  template <class T>
  __device__ Interval<T> bounds(int n, int first, int last) const {
    Interval<T> found = {data<T>(n)[first], data<T>(n)[first]};
    for (int i = first; i <= last; ++i) {
      T x = data<T>(n)[i];
      if constexpr (kSame<T, float>) {
        if (x != x) return mods::anything<float>();
      }
      found = mods::hull(found, Interval<T>{x, x});
    }
    return found;
  }
};

// A column of `points`, and the same column of `out`.
struct Point {
  float score;
  int b, h, q, kv, last_q, last_kv;
  int* out;
  int pitch;

  static DEVICE Point of(const Params& params, int n) {
    int pitch = params.points.columns;
    const int* in = static_cast<const int*>(params.points.data) + n;
    return {__int_as_float(in[0]),
            in[pitch],
            in[2 * pitch],
            in[3 * pitch],
            in[4 * pitch],
            in[5 * pitch],
            in[6 * pitch],
            static_cast<int*>(params.out.data) + n,
            pitch};
  }

  DEVICE void give(int x) { *out = x, out += pitch; }
  DEVICE void give(float x) { give(__float_as_int(x)); }
};

}  // namespace sdpa
