// What the warps of backward.cu share. cuda/kernels/sm90/backward.py gives its constants.
#pragma once

#include "sm90/key_walk.h"
#include "sm90/staged_store.h"
#include "sm90/stat_terms.h"
#include "sm90/tile_feed.h"

namespace sdpa {

constexpr int kConsumers = kBlockKV / 64;
static_assert(kConsumers == 2);

// A step's dQ waits for the next step, even across tiles. The warpgroups then need not
// meet, and one's matmuls cover the other's arithmetic.
static_assert(!kFusedDq || (kWithDk && kWithDv && kKeyStages > 1));
constexpr int kDsStages = 2;
using DsTile = SharedTile<KVElement, kBlockQ, kBlockKV>;

// A launch that finds both gradients needs a step's dO as long as its queries, so dO travels with
// them. Otherwise one of the two comes free early.
constexpr bool kDOutApart = kWithDk != kWithDv;

// Records outlive the stages that they come with.
constexpr int kRecords = 8;
static_assert(kRecords >= kStages + 5);

// Terms cannot stand for the stats of far rows, so a call that has any takes the plain ones.
union StepStats {
  BlockStats<kBlockQ> plain;
  StatTerms terms[kFoldsStats ? kBlockQ : 1];
};

struct Shared {
  KeyTile keys[kKeyStages];
  QueryTile queries[kStages];
  [[no_unique_address]] Optional<ValueTile, kWithDk> values;
  [[no_unique_address]] Optional<DsTile[kDsStages], kFusedDq> ds;
  // A step's dQ, laid out like its sum. It follows a tile, so that a StagedStrip is aligned in it.
  [[no_unique_address]] Optional<float4[kBlockQ / 16][kHeadDim / 8][32], kFusedDq> dq;
  [[no_unique_address]] Optional<StagedStore<KVElement, kHeadDim, 4 * kConsumers>, kStagesDk> dk;
  [[no_unique_address]] Optional<StagedStore<KVElement, kValueDim, 4 * kConsumers>, kStagesDv> dv;
  // Biases and stats travel with the queries.
  [[no_unique_address]] Optional<BiasTile[kStages], kStagedBias> biases;
  StepStats stats[kStages];
  [[no_unique_address]] Optional<SharedPickers, kFoldsStats && !kHoldsPickers> pickers;
  StatSource stat_source;  // the producer has no registers for it
  Step steps[kRecords];
  Tile tiles[kRecords];
  TileFeed<Tile> feed;
  Pipeline<kKeyStages> key_pipeline;
  Pipeline<1> value_pipeline;
  Pipeline<kStages> query_pipeline, d_out_pipeline;
  Pipeline<kDsStages> ds_pipeline;  // nobody releases it: see FusedDq::write_ds
  Pipeline<1> dq_pipelines[kConsumers];
  // A tile comes last: compute-sanitizer takes a wgmma to read 32 bytes for each row of the stats
  // or the pickers, which is more than they hold.
  OutTile d_out[kStages];
};

}  // namespace sdpa
