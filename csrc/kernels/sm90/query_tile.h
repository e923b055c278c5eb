// What the warps share in a kernel whose CTAs own tiles of queries: forward.cu, backward_dq.cu and
// tangent.cu. cuda/kernels/sm90/query_tiles.py gives their constants.
#pragma once

#include "sm90/block_relay.h"
#include "sm90/tile_feed.h"
#include "sm90/tiles.h"

namespace sdpa {

constexpr bool kForward = !kBackward && !kTangent;
constexpr int kConsumers = kBlockQ / 64;
constexpr int kTokens = kBlockQ / kPack;

// One block of keys for the current tile. A step with an empty cover ends the kernel.
struct alignas(16) Step {
  int first_key;
  Cover cover;
  int is_last;  // of its tile
};

// A tile holds whole tokens, so its last rows may be unused. Its keys are whole blocks.
constexpr int kUsedRows = kTokens * kPack;
using Tile = WorkItem<FixedPack<kPack, kUsedRows>>;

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

struct Shared {
  QueryTile queries[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  [[no_unique_address]] Optional<OutTile[kQueryStages], kBackward>
      d_out;  // travels with the queries
  [[no_unique_address]] Optional<TangentTiles, kTangent> tangents;
  [[no_unique_address]] Optional<BiasTile[kStages], kStagedBias> biases;  // travel with the keys
  Step steps[kStages];                                                    // and so do these
  Tile tiles[kTileRecords];
  TileFeed<Tile> feed;
  [[no_unique_address]] Optional<BlockRelay, kRelaysBlocks> relay;
  QueryPipeline query_pipeline;
  BlockPipeline key_pipeline, value_pipeline;
};

}  // namespace sdpa
