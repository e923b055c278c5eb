// A sum of floats in fixed point. Integer additions commute, so atomic ones give the same bits in
// any order.
#pragma once

#include "common/basics.h"

namespace sdpa {

// It starts as zeros, and takes up to 2^31 terms.
struct ExactSum {
  u64 limbs[9];     // signed; limb i counts units of 2^(32 i - 150)
  float unbounded;  // the infinities and NaNs, whose sum has no order either
  u32 unused;

  DEVICE void add(float x) {
    u32 bits = __float_as_uint(x), exponent = bits >> 23 & 255;
    if (exponent == 255) {
      atomicAdd(&unbounded, x);
      return;
    }
    u64 digits = exponent ? (bits & 0x7fffff) | 0x800000 : (bits & 0x7fffff) << 1;
    digits <<= exponent % 32;
    auto with_sign = [&](u64 part) { return x < 0 ? 0 - part : part; };
    atomicAdd(limbs + exponent / 32, with_sign(digits & 0xffffffff));
    if (digits >> 32) atomicAdd(limbs + exponent / 32 + 1, with_sign(digits >> 32));
  }

  DEVICE float total() const {
    double sum = 0;
#pragma unroll
    for (int i = 8; i >= 0; --i) sum = sum * 0x1p32 + double(i64(limbs[i]));
    return float(sum * 0x1p-150) + unbounded;
  }
};
static_assert(sizeof(ExactSum) == 80);

}  // namespace sdpa
