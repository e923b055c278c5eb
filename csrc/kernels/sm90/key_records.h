// What the warps of a key_cta.h share, beside their tiles.
#pragma once

#include "sm90/stat_source.h"
#include "sm90/stat_terms.h"
#include "sm90/tile_feed.h"

namespace sdpa {

constexpr int kKeyConsumers = 2, kDsStages = 2;

// Whether both consumers have the same keys (paired_backward.cu). A step's dO then comes free
// before its queries do, and has a pipeline of its own. Otherwise it travels with them.
template <class C>
constexpr bool kIsPaired = C::kBlockKV == 64;

template <class C>
struct KeyRecords : TileRecords<KeyTile<C::kBlockKV>> {
  static_assert(KeyRecords::kRecords >= C::kStages + 5);

  QueryStep steps[KeyRecords::kRecords];
  StatSource<C::kBlockQ> stat_source;  // the producer has no registers for it
  Pipeline<C::kKeyStages> key_pipeline;
  Pipeline<1> value_pipeline;
  OnlyIf<kIsPaired<C>, Pipeline<1>> weight_pipeline;
  Pipeline<C::kStages> query_pipeline, d_out_pipeline;
  Pipeline<kDsStages> ds_pipeline;  // nobody releases it: see FusedDq::write_ds
  Pipeline<1> dq_pipelines[kKeyConsumers];
  OnlyIf<C::kFoldsStats && !C::kHoldsPickers, SharedPickers> pickers;

  DEVICE QueryStep& step(u32 nth) { return steps[nth % KeyRecords::kRecords]; }

  // The whole CTA calls it.
  DEVICE void init() {
    if (threadIdx.x == 0) {
      constexpr int kWarps = 4 * kKeyConsumers, kStrips = C::kBlockKV / 16;
      this->feed.pipeline.init(1);
      key_pipeline.init(kStrips);
      value_pipeline.init(kStrips);
      if constexpr (kIsPaired<C>) weight_pipeline.init(kStrips, kStrips);
      query_pipeline.init(kWarps);
      d_out_pipeline.init(kWarps);
      ds_pipeline.init(kWarps, kWarps);
      for (Pipeline<1>& pipeline : dq_pipelines) pipeline.init(1, 4);
      ptx::fence_async_shared();
    }
    if constexpr (C::kFoldsStats && !C::kHoldsPickers) {
      if (threadIdx.x < 32) pickers.init();
    }
    __syncthreads();
  }
};

template <class C>
using KeyShared = typename C::template SharedMemory<KeyRecords<C>>;

}  // namespace sdpa
