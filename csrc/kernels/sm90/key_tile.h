// What the warps of backward.cu share.
//
// The prelude gives kBlockQ, kBlockKV, kStages, kKeyStages, kStagedBias, kReadAhead,
// kProducerRegisters, and which gradients a launch finds: kWithQueries, kWithKeys and kWithValues.
#pragma once

#include "common/gradients.h"
#include "common/scores.h"
#include "sm90/order.h"
#include "sm90/pipeline.h"
#include "sm90/tiles.h"

namespace sdpa {

// In which order a tile visits its blocks of queries. The aim is that tiles running at the same
// time are at the same queries, whose data then comes from L2.
enum class Sweep : int {
  kDown,
  // For causal calls. The longer half of the tiles go down from the last query together. Each is
  // followed by a short one, which goes up and so joins those that started before it.
  kDownThenUp,
  // For windows. At its nth step every tile is at a block whose index is n modulo their number.
  kAround,
};

struct Params {
  TensorMap query_map, key_map, value_map, d_out_map, bias_map;
  Gradients gradients;
  Tensor queue;
  Call call;
  Order order;
  Divisor splits;   // how many streams share out the query heads of a key head
  Divisor streams;  // in a batch entry
  Divisor heads;    // in a stream
  Sweep sweep;
};

constexpr int kConsumers = kBlockKV / 64;
static_assert(kConsumers == 2);

// A step's query gradient waits for the next step, even across tiles. The warpgroups then need not
// meet, and one's matmuls cover the other's arithmetic.
static_assert(!kWithQueries || (kWithKeys && kWithValues && kKeyStages > 1));
constexpr int kScoreStages = 2;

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
  [[no_unique_address]] Optional<ValueTile, kWithKeys> values;
  [[no_unique_address]] Optional<ScoreTile[kScoreStages], kWithQueries> d_scores;
  // Biases and stats travel with the queries.
  [[no_unique_address]] Optional<ScoreTile[kStages], kStagedBias> biases;
  alignas(16) float stats[kStages][kStats][kBlockQ];
  // A step's query gradient, laid out like its sum.
  [[no_unique_address]] Optional<float4[kBlockQ / 16][kHeadDim / 8][32], kWithQueries> pieces;
  Step steps[kRecords];
  Tile tiles[kRecords];
  TileFeed<Tile> feed;
  Ring<kKeyStages> key_ring;
  Ring<1> value_ring;
  Ring<kStages> query_ring, d_out_ring;
  Ring<kScoreStages> score_ring;
  Ring<1> piece_rings[kConsumers];
};
static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace sdpa
