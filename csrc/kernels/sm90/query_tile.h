// What the warps share in a kernel whose blocks own tiles of queries: forward.cu and, with
// kBackward, backward_queries.cu.
//
// The prelude gives kBackward, kBlockQ, kBlockKV, kStages, kPack (query heads in a tile),
// kQueryStages, kStagedBias, kTakeTurns and kProducerRegisters.
#pragma once

#include "common/scores.h"
#include "sm90/order.h"
#include "sm90/pipeline.h"
#include "sm90/tiles.h"

namespace sdpa {

struct Schedule {
  Order order;
  Divisor key_heads;
  Divisor packs;   // in a group of query heads
  int last_start;  // the first query of the last tile
};

constexpr int kConsumers = kBlockQ / 64;
constexpr int kTokens = kBlockQ / kPack;

// One block of keys for the current tile. A step with an empty cover ends the kernel.
struct alignas(16) Step {
  int first_key;
  Cover cover;
  int is_last;  // of its tile
};

// Row r of a tile is query first_query + r / kPack of head first_head + r % kPack.
struct Tile {
  Visibility visibility;
  int batch, first_head, first_query;

  // For the producer, which has too few registers to hold them.
  int key_head;
  int first_key, blocks;

  DEVICE int query(int row) const { return first_query + row / kPack; }
  DEVICE int head(int row) const { return first_head + row % kPack; }

  // A consumer's scores in a step.
  DEVICE Fragment<false> fragment(const Step& step) const {
    int upper = consumer_strip() + strip_row(0), lower = consumer_strip() + strip_row(1);
    return {{query(upper), query(lower)}, {head(upper), head(lower)}, step.first_key};
  }
};

using QueryRing = Ring<kQueryStages>;
using BlockRing = Ring<kStages>;

// A consumer stores a tile after the next one's first step, when the producer can be this many
// tiles further.
constexpr int kTileRecords = 8;
static_assert(kTileRecords >= kStages + 4);

struct Shared {
  QueryTile queries[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  [[no_unique_address]] Optional<OutTile[kQueryStages], kBackward>
      d_out;  // travels with the queries
  [[no_unique_address]] Optional<ScoreTile[kStages], kStagedBias> biases;  // travel with the keys
  Step steps[kStages];                                                     // and so do these
  Tile tiles[kTileRecords];
  TileFeed<Tile> feed;
  QueryRing query_ring;
  BlockRing key_ring, value_ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace sdpa
