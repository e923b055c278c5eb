// Float operations of a score_mod or mask_mod.
#pragma once

#include "ptx/math.h"

namespace sdpa::mods {

// A product that is not rounded yet. With it and `sum`, the source says what is fused, and every
// kernel finds the same logit to the bit.
struct Product {
  float left, right;

  DEVICE explicit operator float() const { return __fmul_rn(left, right); }
  DEVICE Product operator-() const { return {-left, right}; }
};

DEVICE float sum(float x, float y) { return __fadd_rn(x, y); }
DEVICE float sum(Product x, float y) { return fmaf(x.left, x.right, y); }
DEVICE float sum(float x, Product y) { return sum(y, x); }
DEVICE float sum(Product x, Product y) { return sum(x, float(y)); }

// As in JAX, and unlike fminf and fmaxf, a NaN wins.
DEVICE float minimum(float x, float y) { return y < x || y != y ? y : x; }
DEVICE float maximum(float x, float y) { return y > x || y != y ? y : x; }
DEVICE float absolute(float x) { return fabsf(x); }
DEVICE float divide(float x, float y) { return x / y; }
DEVICE float remainder_of(float x, float y) { return fmodf(x, y); }
DEVICE float logistic(float x) { return 1 / __fadd_rn(1, expf(-x)); }
DEVICE float round_to_bfloat16(float x) { return ptx::to_float(bf16{u16(ptx::pack<bf16>(x, 0))}); }
DEVICE float round_to_float16(float x) { return ptx::to_float(f16{u16(ptx::pack<f16>(x, 0))}); }

// The fast forms have no branches, and are good to about six digits. They serve wherever no
// comparison or rounding follows. None leaves the compiler a product to fuse into what comes next.

constexpr float kLog2OfE = 1.4426950408889634f;
constexpr float kLogOf2 = 0.6931471805599453f;

DEVICE float fast_divide(float x, float y) { return __fmul_rn(x, ptx::reciprocal(y)); }
DEVICE float fast_exp2(float x) { return ptx::exp2(x); }
DEVICE float fast_exp(float x) { return ptx::exp2(x * kLog2OfE); }
DEVICE float fast_log2(float x) { return ptx::log2(x); }
DEVICE float fast_log(float x) { return __fmul_rn(ptx::log2(x), kLogOf2); }
DEVICE float fast_logistic(float x) { return ptx::reciprocal(1 + fast_exp(-x)); }

DEVICE float fast_sqrt(float x) {
  float root = x * rsqrtf(x);
  return x == 0 || x == __uint_as_float(0x7f800000) ? x : root;
}

// Near zero the next three would cancel, so a series takes over.
DEVICE float fast_expm1(float x) {
  float series = fmaf(fmaf(fmaf(fmaf(1.f / 120, x, 1.f / 24), x, 1.f / 6), x, 0.5f), x, 1);
  float direct = fast_exp(x) - 1;
  return fabsf(x) < 0.2f ? x * series : direct;
}

DEVICE float fast_log1p(float x) {
  float series = fmaf(fmaf(fmaf(fmaf(0.2f, x, -0.25f), x, 1.f / 3), x, -0.5f), x, 1);
  float direct = fast_log(__fadd_rn(1, x));
  return fabsf(x) < 0.1f ? x * series : direct;
}

DEVICE float fast_tanh(float x) {
  float square = x * x;
  float series = fmaf(fmaf(fmaf(-17.f / 315, square, 2.f / 15), square, -1.f / 3), square, 1);
  float direct = fmaf(-2, ptx::reciprocal(ptx::exp2(2 * kLog2OfE * x) + 1), 1);
  return square < 0.04f ? x * series : direct;
}

// The hardware's sine is accurate within one turn only, and positions make large angles. This is
// Cody and Waite's reduction, with 2 pi as the sum of two floats.
DEVICE float within_a_turn(float x) {
  float turns = rintf(x * 0.15915494309189535f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));
}

DEVICE float fast_sin(float x) { return __sinf(within_a_turn(x)); }
DEVICE float fast_cos(float x) { return __cosf(within_a_turn(x)); }

}  // namespace sdpa::mods
