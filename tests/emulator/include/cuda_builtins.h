// The keywords, types and functions that NVRTC knows without a header.
#pragma once

#include "emulator.h"

// A failed check of -fsanitize=undefined is a trap instruction, which g++ compiles faster than a
// call with arguments. The assembler makes each a plain call, which runtime/memory.cc reports.
#if defined(__x86_64__)
asm(".macro ud2\n and $-16, %rsp\n call emulator_undefined@PLT\n .endm");
#else
asm(".macro brk code\n bl emulator_undefined\n .endm");
#endif

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// g++ reports no access for a struct that is passed to or returned from a real call.
#define __forceinline__ inline __attribute__((always_inline))
#define __builtin_assume(condition) ((condition) ? void() : emulator::trap())

#define BUILTIN static __forceinline__

#define VECTORS(name, T)                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };          \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };    \
  BUILTIN name##2 make_##name##2(T x, T y) { return {x, y}; } \
  BUILTIN name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(ushort, unsigned short)
VECTORS(uchar, unsigned char)
#undef VECTORS

using size_t = decltype(sizeof(0));

struct dim3 {
  unsigned x, y, z;
};
#define threadIdx (dim3{emulator::thread_index(), 0, 0})
#define blockIdx (dim3{emulator::block_index(), 0, 0})
#define blockDim (dim3{emulator::block_threads(), 1, 1})
#define gridDim (dim3{emulator::grid_blocks(), 1, 1})
constexpr int warpSize = 32;

extern "C" {
#pragma GCC visibility push(default)
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t);
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), fabsf(float);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sqrtf(float), tanhf(float), floorf(float), ceilf(float), rintf(float), truncf(float);
float copysignf(float, float), fmodf(float, float), powf(float, float), atan2f(float, float);
float roundf(float), cbrtf(float), erff(float), erfcf(float);
float sinf(float), cosf(float), tanf(float), asinf(float), acosf(float), atanf(float);
float sinhf(float), coshf(float), asinhf(float), acoshf(float), atanhf(float);
#pragma GCC visibility pop
}

BUILTIN bool isnan(float x) { return __builtin_isnan(x); }
BUILTIN bool isinf(float x) { return __builtin_isinf(x); }
BUILTIN bool isfinite(float x) { return __builtin_isfinite(x); }
BUILTIN float rsqrtf(float x) { return 1 / sqrtf(x); }
BUILTIN float __expf(float x) { return expf(x); }
BUILTIN float __logf(float x) { return logf(x); }
BUILTIN float __log2f(float x) { return log2f(x); }
BUILTIN float __sinf(float x) { return sinf(x); }
BUILTIN float __cosf(float x) { return cosf(x); }
BUILTIN float __fdividef(float x, float y) { return x / y; }
BUILTIN float __frcp_rn(float x) { return 1 / x; }
BUILTIN float __fadd_rn(float x, float y) { return x + y; }
BUILTIN float __fsub_rn(float x, float y) { return x - y; }
BUILTIN float __fmul_rn(float x, float y) { return x * y; }
BUILTIN float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
BUILTIN int __float2int_rz(float x) {
  return isnan(x) ? 0 : x >= 0x1p31f ? 0x7fffffff : int(fmaxf(x, -0x1p31f));
}
BUILTIN float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
BUILTIN float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
BUILTIN unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
BUILTIN int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

template <class A, class B>
BUILTIN auto min(A a, B b) -> decltype(a + b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
BUILTIN auto max(A a, B b) -> decltype(a + b) {
  return b > a || a != a ? b : a;
}
template <class T>
BUILTIN T abs(T x) {
  return x < 0 ? -x : x;
}

BUILTIN int __popc(unsigned x) { return __builtin_popcount(x); }
BUILTIN int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
BUILTIN int __ffs(int x) { return __builtin_ffs(x); }
BUILTIN int __ffsll(long long x) { return __builtin_ffsll(x); }
BUILTIN int __clz(int x) { return x ? __builtin_clz(x) : 32; }
BUILTIN int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
BUILTIN unsigned __umulhi(unsigned x, unsigned y) { return emulator::u64(x) * y >> 32; }
BUILTIN unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (emulator::u64(high) << 32 | low) >> (shift & 31);
}
BUILTIN unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const emulator::u64 bytes = emulator::u64(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

BUILTIN void __trap() { emulator::trap(); }
BUILTIN void __nanosleep(unsigned) { emulator::pause(); }
// One thread runs at a time, so ordinary accesses are already in order.
BUILTIN void __threadfence() {}
BUILTIN void __threadfence_block() {}
BUILTIN void __syncthreads() { emulator::sync_block(false); }
BUILTIN int __syncthreads_count(int vote) { return emulator::sync_block(vote); }
BUILTIN int __syncthreads_or(int vote) { return emulator::sync_block(vote) != 0; }
BUILTIN int __syncthreads_and(int vote) { return emulator::sync_block(!vote) == 0; }
BUILTIN void __syncwarp(unsigned mask = emulator::kAllLanes) { emulator::sync_warp(mask); }
BUILTIN unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote); }
BUILTIN int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote) != 0; }
BUILTIN int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, !vote) == 0; }
BUILTIN unsigned __match_any_sync(unsigned mask, long long value) {
  return emulator::match_any(mask, value);
}

#define SHUFFLE(name, mode)                                                                  \
  template <class T>                                                                         \
  BUILTIN auto name(unsigned mask, T value, int operand, int width = 32) {                   \
    union {                                                                                  \
      emulator::u64 bits;                                                                    \
      decltype(+value) promoted;                                                             \
    } word = {0};                                                                            \
    word.promoted = value;                                                                   \
    word.bits = emulator::shuffle(emulator::Shuffle::mode, mask, word.bits, operand, width); \
    return word.promoted;                                                                    \
  }
SHUFFLE(__shfl_sync, kIndex)
SHUFFLE(__shfl_up_sync, kUp)
SHUFFLE(__shfl_down_sync, kDown)
SHUFFLE(__shfl_xor_sync, kXor)
#undef SHUFFLE

#define REDUCE(name, T, operation)                                        \
  BUILTIN T name(unsigned mask, T value) {                                \
    return T(emulator::reduce(emulator::Reduce::operation, mask, value)); \
  }
REDUCE(__reduce_add_sync, int, kAdd)
REDUCE(__reduce_min_sync, int, kMin)
REDUCE(__reduce_max_sync, int, kMax)
REDUCE(__reduce_add_sync, unsigned, kAdd)
REDUCE(__reduce_min_sync, unsigned, kMin)
REDUCE(__reduce_max_sync, unsigned, kMax)
REDUCE(__reduce_and_sync, unsigned, kAnd)
REDUCE(__reduce_or_sync, unsigned, kOr)
REDUCE(__reduce_xor_sync, unsigned, kXor)
#undef REDUCE

#define LOAD(name)                   \
  template <class T>                 \
  BUILTIN T name(const T* pointer) { \
    return *pointer;                 \
  }
LOAD(__ldg)
LOAD(__ldcg)
LOAD(__ldcs)
#undef LOAD

#define STORE(name)                        \
  template <class T>                       \
  BUILTIN void name(T* pointer, T value) { \
    *pointer = value;                      \
  }
STORE(__stcg)
STORE(__stcs)
#undef STORE

// Hidden from the access checks, which would take two atomics for a race.
#define ATOMIC(name, updated, ...)                                                         \
  template <class T>                                                                       \
  static __attribute__((no_sanitize("thread", "undefined"), noinline)) T name##_unchecked( \
      T* word, T value, T expected) {                                                      \
    const T old = *word;                                                                   \
    *word = updated;                                                                       \
    return old;                                                                            \
  }                                                                                        \
  template <class T>                                                                       \
  BUILTIN T name(T* word, __VA_ARGS__ __VA_OPT__(, ) decltype(T()) value) {                \
    emulator::atomic_access(word, sizeof(T));                                              \
    return name##_unchecked<T>(word, value, (value __VA_OPT__(, expected)));               \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicExch, value)
ATOMIC(atomicMin, value < old ? value : old)
ATOMIC(atomicMax, value > old ? value : old)
ATOMIC(atomicAnd, old& value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
ATOMIC(atomicCAS, old == expected ? value : old, decltype(T()) expected)
#undef ATOMIC

#undef BUILTIN
