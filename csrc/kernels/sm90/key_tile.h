// What the warps of backward.cu share. cuda/kernels/sm90/backward.py gives its constants, of which
// kFusedDq, kWithDk and kWithDv say what a launch finds.
#pragma once

#include "common/score_gradient.h"
#include "sm90/tile_feed.h"
#include "sm90/tiles.h"

namespace sdpa {

constexpr int kConsumers = kBlockKV / 64;
static_assert(kConsumers == 2);

// A step's dQ waits for the next step, even across tiles. The warpgroups then need not
// meet, and one's matmuls cover the other's arithmetic.
static_assert(!kFusedDq || (kWithDk && kWithDv && kKeyStages > 1));
constexpr int kDsStages = 2;
using DsTile = SharedTile<KVElement, kBlockQ, kBlockKV>;

struct Tile {
  Visibility visibility;
  int batch, key_head;
  int position, origin;  // the first key is their sum
  float gain;            // see score_gradient_gain

  // For the producer, which has too few registers to hold them.
  int first_head;
  int query_origin;
  int first_block, blocks;  // of queries
  int start;                // how far into its sweep the tile starts
  int goes_up;

  DEVICE int first_key() const { return origin + position; }
  DEVICE Span keys() const { return {first_key(), first_key() + kBlockKV}; }
};

// One block of one head's queries for the current tile. An empty cover ends the kernel.
struct alignas(16) Step {
  Cover cover;
  u16 is_last;  // of its tile
  u16 tile;     // its record
  int head, first_query;
};

// Records outlive the stages that they come with.
constexpr int kRecords = 8;
static_assert(kRecords >= kStages + 5);

struct Shared {
  KeyTile keys[kKeyStages];
  QueryTile queries[kStages];
  OutTile d_out[kStages];
  [[no_unique_address]] Optional<ValueTile, kWithDk> values;
  [[no_unique_address]] Optional<DsTile[kDsStages], kFusedDq> ds;
  // Biases and stats travel with the queries.
  [[no_unique_address]] Optional<BiasTile[kStages], kStagedBias> biases;
  BlockStats<kBlockQ> stats[kStages];
  // A step's dQ, laid out like its sum.
  [[no_unique_address]] Optional<float4[kBlockQ / 16][kHeadDim / 8][32], kFusedDq> dq;
  Step steps[kRecords];
  Tile tiles[kRecords];
  TileFeed<Tile> feed;
  Pipeline<kKeyStages> key_pipeline;
  Pipeline<1> value_pipeline;
  Pipeline<kStages> query_pipeline, d_out_pipeline;
  Pipeline<kDsStages> ds_pipeline;
  Pipeline<1> dq_pipelines[kConsumers];
};

}  // namespace sdpa
