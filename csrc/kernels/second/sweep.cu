// A tangent, or one launch of a Hessian-vector product, on any card.
#include "second/hessian.h"
#include "second/hopper_cta.h"
#include "second/refine.h"
#include "second/tangent.h"
#include "second/warp_cta.h"

namespace sdpa {

template <class C>
DEVICE void run_sweep(const Params& params) {
  using OfHessian = typename Choice<C::kRefines, RefiningSweep<C>, HessianSweep<C>>::Type;
  using Body = typename Choice<C::kIsTangent, TangentSweep<C>, OfHessian>::Type;
  if constexpr (C::kWgmma) {
    run_hopper_cta<C, Body>(params);
  } else {
    run_warp_cta<C, Body>(params);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::run_sweep<sdpa::Config>(params);
}
