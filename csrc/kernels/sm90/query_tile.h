// What the warps share in a kernel whose CTAs own tiles of queries: forward.cu, fp8_forward.cu,
// backward_dq.cu and tangent.cu.
#pragma once

#include "sm90/block_relay.h"
#include "sm90/key_loader.h"
#include "sm90/query_walk.h"
#include "sm90/staged_store.h"
#include "sm90/tile_feed.h"

namespace sdpa {

using QueryPipeline = Pipeline<kQueryStages>;
using BlockPipeline = Pipeline<kStages>;

// A consumer stores a tile after the next one's first step, when the producer can be this many
// tiles further.
constexpr int kTileRecords = 8;
static_assert(kTileRecords >= kStages + 4);

// Each travels with the array that it is the tangent of.
struct TangentTiles {
  QueryTile queries[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
};

// Of the output, or of dQ.
using StagedResult = StagedStore<OutElement, kBackward ? kHeadDim : kValueDim, 4 * kConsumers>;

struct Shared {
  QueryTile queries[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  [[no_unique_address]] Optional<OutTile[kQueryStages], kBackward>
      d_out;  // travels with the queries
  [[no_unique_address]] Optional<TangentTiles, kTangent> tangents;
  [[no_unique_address]] Optional<BiasTile[kStages], kStagedBias> biases;  // travel with the keys
  [[no_unique_address]] Optional<StagedResult, kStagesResult> result;
  Step steps[kStages];  // travel with the keys
  Tile tiles[kTileRecords];
  TileFeed<Tile> feed;
  [[no_unique_address]] Optional<BlockRelay, kRelaysBlocks> relay;
  [[no_unique_address]] Optional<KeyLoads, !kLoadsBoxes> key_loads;
  QueryPipeline query_pipeline;
  BlockPipeline key_pipeline, value_pipeline;
};

// A consumer warpgroup's place in the stream of tiles and steps.
class QueryConsumer {
 public:
  DEVICE QueryConsumer(const Call& call, Shared& shared, int group)
      : call_(call), shared_(shared), group_(group) {}

 protected:
  static constexpr int kScores = kBlockKV / 2;

  DEVICE void await_step() {
    shared_.key_pipeline.wait(block_);
    step_ = shared_.steps[BlockPipeline::stage(block_)];
  }

  DEVICE bool has_step() const { return warp_any(step_.cover != Cover::kEmpty); }
  DEVICE const Tile& tile() const { return shared_.tiles[tile_ % kTileRecords]; }

  DEVICE auto own_queries() const {
    return shared_.queries[QueryPipeline::stage(tile_)].rows_from(64 * group_);
  }

  DEVICE ScoreSite<false> site() const {
    return {call_, tile().batch, tile().fragment(consumer_strip(), step_.first_key)};
  }

  DEVICE Bits<kScores> visible_scores() const {
    return tile().visibility.visible<kScores>(call_, tile().batch, site().fragment, step_.cover);
  }

  // With kStagesResult. A warp's rows are then whole tokens.
  template <int kCount>
  DEVICE void store_staged(const Tile& tile, const float (&values)[kCount],
                           const float (&factor)[2], const TensorMap& map) {
    shared_.result.get().store(values, factor, map, tile.first_head, tile.query(consumer_strip()),
                               tile.batch.map_index(call_.out));
  }

  const Call& call_;
  Shared& shared_;
  int group_;
  u32 tile_ = 0, block_ = 0;
  Step step_;
};

}  // namespace sdpa
