// Division by a number that is known at launch. A real division is slow and takes many registers.
#pragma once

#include "common/basics.h"

namespace sdpa {

// Divides numbers below 2^31. `divisors` (cuda/params.py) gives its fields.
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE friend u32 operator/(u32 x, const Divisor& d) {
    return u32(u64(2 * x) * d.multiplier >> 32) >> d.shift;
  }
  DEVICE friend u32 operator%(u32 x, const Divisor& d) { return x - x / d * d.value; }
};

}  // namespace sdpa
