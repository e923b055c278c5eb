// Hopper's asynchronous warpgroup matrix instruction, for every N that 16 divides, and 8 and 72:
// m64nNk16 on 16-bit types, and m64nNk32 on e4m3.
#pragma once

#include "ptx/types.h"

namespace sdpa::ptx {

// Orders earlier register accesses before the wgmmas that follow.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving accesses to these registers across a fence or a wait.
template <int kCount>
DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
DEVICE void pin(u32 (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// An asm statement cannot take a variable number of operands, so macros spell out each width.
// clang-format off
#define SDPA_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SDPA_EIGHT(i) SDPA_FOUR(i), SDPA_FOUR(i + 4)
#define SDPA_NAMES_8 "%0, %1, %2, %3"
#define SDPA_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SDPA_NAMES_32 SDPA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SDPA_NAMES_48 SDPA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SDPA_NAMES_64 SDPA_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SDPA_NAMES_72 SDPA_NAMES_64 ", %32, %33, %34, %35"
#define SDPA_NAMES_80 SDPA_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SDPA_NAMES_96 SDPA_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SDPA_NAMES_112 SDPA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SDPA_NAMES_128 SDPA_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SDPA_NAMES_144 SDPA_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SDPA_NAMES_160 SDPA_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SDPA_NAMES_176 SDPA_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SDPA_NAMES_192 SDPA_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SDPA_NAMES_208 SDPA_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SDPA_NAMES_224 SDPA_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SDPA_NAMES_240 SDPA_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SDPA_NAMES_256 SDPA_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SDPA_VALUES_8 SDPA_FOUR(0)
#define SDPA_VALUES_16 SDPA_EIGHT(0)
#define SDPA_VALUES_32 SDPA_VALUES_16, SDPA_EIGHT(8)
#define SDPA_VALUES_48 SDPA_VALUES_32, SDPA_EIGHT(16)
#define SDPA_VALUES_64 SDPA_VALUES_48, SDPA_EIGHT(24)
#define SDPA_VALUES_72 SDPA_VALUES_64, SDPA_FOUR(32)
#define SDPA_VALUES_80 SDPA_VALUES_64, SDPA_EIGHT(32)
#define SDPA_VALUES_96 SDPA_VALUES_80, SDPA_EIGHT(40)
#define SDPA_VALUES_112 SDPA_VALUES_96, SDPA_EIGHT(48)
#define SDPA_VALUES_128 SDPA_VALUES_112, SDPA_EIGHT(56)
#define SDPA_VALUES_144 SDPA_VALUES_128, SDPA_EIGHT(64)
#define SDPA_VALUES_160 SDPA_VALUES_144, SDPA_EIGHT(72)
#define SDPA_VALUES_176 SDPA_VALUES_160, SDPA_EIGHT(80)
#define SDPA_VALUES_192 SDPA_VALUES_176, SDPA_EIGHT(88)
#define SDPA_VALUES_208 SDPA_VALUES_192, SDPA_EIGHT(96)
#define SDPA_VALUES_224 SDPA_VALUES_208, SDPA_EIGHT(104)
#define SDPA_VALUES_240 SDPA_VALUES_224, SDPA_EIGHT(112)
#define SDPA_VALUES_256 SDPA_VALUES_240, SDPA_EIGHT(120)

#define SDPA_WGMMA(n, types, flag, operands, ...)                                          \
  asm volatile("{\n.reg .pred add;\nsetp.ne.u32 add, %" #flag ", 0;\n"                     \
               "wgmma.mma_async.sync.aligned.m64n" #n types                                \
               " {" SDPA_NAMES_##n "}, " operands ";\n}"                                   \
               : SDPA_VALUES_##n : "r"(u32(accumulate)), __VA_ARGS__)

#define SDPA_WGMMA_TYPED(n, flag, operands, transposes, ...)                               \
  if constexpr (kSame<T, bf16>) {                                                          \
    SDPA_WGMMA(n, "k16.f32.bf16.bf16", flag, operands transposes, __VA_ARGS__);            \
  } else if constexpr (kSame<T, f16>) {                                                    \
    SDPA_WGMMA(n, "k16.f32.f16.f16", flag, operands transposes, __VA_ARGS__);              \
  } else {                                                                                 \
    static_assert(kSame<T, e4m3> && !kTransposeB);                                         \
    SDPA_WGMMA(n, "k32.f32.e4m3.e4m3", flag, operands, __VA_ARGS__);                       \
  }

// d[64 x n] = a[64 x k] b[k x n] + (accumulate ? d : 0). `b` is a shared-memory descriptor, and
// `a` is one too or four registers. A transposed operand has k along its rows in memory.
#define SDPA_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                   \
  template <class T, bool kTransposeA, bool kTransposeB>                                   \
  DEVICE void wgmma(float (&d)[n / 2], u64 a, u64 b, bool accumulate) {                    \
    SDPA_WGMMA_TYPED(n, i0, "%" #i1 ", %" #i2 ", add, 1, 1", ", %" #i3 ", %" #i4,          \
                     "l"(a), "l"(b), "n"(int(kTransposeA)), "n"(int(kTransposeB)))         \
  }                                                                                        \
  template <class T, bool kTransposeB>                                                     \
  DEVICE void wgmma(float (&d)[n / 2], const u32* a, u64 b, bool accumulate) {             \
    SDPA_WGMMA_TYPED(n, i0,                                                                \
                     "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, 1", ", %" #i6, \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kTransposeB))) \
  }

SDPA_DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
SDPA_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
SDPA_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
SDPA_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
SDPA_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
SDPA_DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
SDPA_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
SDPA_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
SDPA_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
SDPA_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
SDPA_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
SDPA_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
SDPA_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
SDPA_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
SDPA_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
SDPA_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
SDPA_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
SDPA_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace sdpa::ptx
