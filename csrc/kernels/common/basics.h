// Small arithmetic and warp helpers.
#pragma once

#include "ptx/math.h"

namespace sdpa {

constexpr u32 kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
__device__ constexpr int ceil_power_of_two(int x) {
  return x > 1 ? 2 * ceil_power_of_two(ceil_div(x, 2)) : 1;
}
DEVICE int clamp(int x, int low, int high) { return max(min(x, high), low); }

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};

// A member that only some configurations have.
struct Nothing {};
template <bool kIsPresent, class T>
using OnlyIf = typename Choice<kIsPresent, T, Nothing>::Type;

// Calls `visit(i)` for i from 0 to kEnd in steps of kStep, in a loop that is not unrolled. Every
// loop of a constant length is either this or wholly unrolled.
//
// NVRTC 12.9 to 13.5 miscompile such a loop if they can see its counter: with a counter `i` that
// steps by 8, `(i + 1) % 32 / 8` becomes `i + 1`. So they learn only which bits it may have.
template <int kEnd, int kStep = 1, class Visit>
DEVICE void for_rolled(Visit visit) {
  if constexpr (kEnd > kStep) {
    constexpr int kBits = (ceil_power_of_two(kEnd) - 1) & -(kStep & -kStep);
#pragma unroll 1
    for (int i = 0; i < kEnd; i = ptx::opaque(i + kStep)) visit(i & kBits);
  } else if constexpr (kEnd > 0) {
    visit(0);
  }
}

// A half-open range.
struct Span {
  int begin, end;

  DEVICE int size() const { return max(end - begin, 0); }
  DEVICE bool empty() const { return end <= begin; }
  DEVICE bool holds(int x) const { return begin <= x && x < end; }
  DEVICE Span within(int length) const { return {max(begin, 0), min(end, length)}; }
};

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes agree, which wgmma and uniform registers need.
DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
DEVICE bool warp_any(bool x) { return __any_sync(kAllLanes, x); }
DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// Every wait for another CTA goes through here, so that JAX_SDPA_DEBUG=1 traps an endless one.
template <class Done>
DEVICE void spin_until(Done is_done) {
#ifdef SDPA_TRAP_ON_HANG
  for (int polls = 0; !is_done(); ++polls) {
    if (polls == 1 << 24) __trap();
  }
#else
  while (!is_done()) {
  }
#endif
}

// The sum of `own` over the lanes before this one.
DEVICE int sum_before(int own) {
  int through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int before = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) through += before;
  }
  return through - own;
}

// A quad is the four lanes that share a row of an accumulator.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// The two 16-bit values of a word, the low half first.
template <class T>
DEVICE float2 unpack(u32 pair) {
  if constexpr (kSame<T, bf16>) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  } else {
    return make_float2(ptx::to_float(T{u16(pair)}), ptx::to_float(T{u16(pair >> 16)}));
  }
}

// Two floats as a matmul of T gets them: rounded to 16 bits, or to TF32.
template <class T>
DEVICE float2 as_operand(float x, float y) {
  if constexpr (kSame<T, float>) {
    return make_float2(__uint_as_float(ptx::round_to_tf32(x)),
                       __uint_as_float(ptx::round_to_tf32(y)));
  } else {
    return unpack<T>(ptx::pack<T>(x, y));
  }
}

}  // namespace sdpa
