// Division of numbers below 2^31 by one that is known at launch (`divisor` in
// cuda/kernels/params.py). A real division is slow and takes many registers.
#pragma once

#include "common/basics.h"

namespace sdpa {

DEVICE u32 operator/(u32 x, const Divisor& d) {
  return u32(u64(2 * x) * d.multiplier >> 32) >> d.shift;
}
DEVICE u32 operator%(u32 x, const Divisor& d) { return x - x / d * d.value; }

}  // namespace sdpa
