// The warp-wide matrix instruction of sm_80 and later.
#pragma once

#include "ptx/types.h"

namespace sdpa::ptx {

#define SDPA_MMA(shape_and_types)                                        \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16 x 8] += a[16 x k] b[k x 8], where k is 16 for 16-bit types and 8 for float (as TF32).
template <class T>
DEVICE void mma(float* d, const u32* a, u32 b0, u32 b1) {
  if constexpr (kSame<T, bf16>) {
    SDPA_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else if constexpr (kSame<T, f16>) {
    SDPA_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    SDPA_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#undef SDPA_MMA

}  // namespace sdpa::ptx
