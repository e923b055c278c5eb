// The gradient of a bias or, with kAddsToCaptures, those of a score_mod's captures, after any
// backward pass of a selection. A CTA holds rows that share a list.
#include "common/capture_sums.h"
#include "sparse/derivatives.h"

namespace sdpa {

using Shared = Config::SharedMemory<ByQueryRecords<Config>>;
using Grid = WarpGrid<Config::kThreads, Config::kBlockQ, Config::kBlockKV>;

// Hidden scores have no gradient, and unused rows and keys are hidden.
template <int kCount>
DEVICE void add_to_bias(const Tensor& sum, const ScoreSite<false, kListed>& site,
                        const float (&ds)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (ds[i] == 0) continue;
    const auto& [call, batch, fragment] = site;
    int r = row_of(i);
    atomicAdd(batch.at<float>(sum, fragment.head[r], fragment.row[r], fragment.column(slot_of(i))),
              ds[i]);
  }
}

template <class C>
DEVICE void run_cta(const typename C::Params& params, Shared& shared) {
  constexpr Wanted kWanted = C::kAddsToCaptures ? Wanted::kModResults : Wanted::kBias;
  const Call& call = params.call;
  CaptureSums<C> captures;
  auto take = [&](const auto& site, int, const auto&, const auto& ds, const auto& gradient) {
    if constexpr (C::kAddsToCaptures) {
      captures.add(
          call, params.sums, site.batch, site.fragment, ds,
          [&](int i) { return gradient.mod_input(i); }, 1);
    } else {
      add_to_bias(params.sums, site, ds);
    }
  };
  for_each_key_step<C>(params, shared, [&](const auto& keys, KeyStage& stage) {
    differentiate<C, kWanted>(call, shared.item, Grid{u32(warp_index())}, 1, *shared.rows,
                              *shared.row_stages, keys, stage, take);
  });
  if constexpr (C::kAddsToCaptures) captures.flush(params.sums, shared.item.batch, 1);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_cta<Config>(params, shared_memory<Shared>());
}
