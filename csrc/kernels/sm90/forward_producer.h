// The forward kernel's producer warp. It finds each tile's visible blocks and loads them, as
// one stream of steps.
#pragma once

#include "sm90/forward_shared.h"

namespace sdpa {

// Late queries come first, because a causal call gives them the most keys.
DEVICE void describe(const Params& params, Tile& tile, Place place) {
  const Call& call = params.call;
  tile.batch = place.stream / params.key_heads;
  tile.key_head = place.stream % params.key_heads;
  tile.first_head = (tile.key_head * params.packs.value + place.rank % params.packs) * kPack;
  tile.first_query = params.last_start - place.rank / params.packs * kTokens;
  tile.visibility = Visibility::of(call, Batch(call, tile.batch));
  Span seen = tile.visibility.keys_seen_by({tile.first_query, tile.first_query + kTokens});
  // The last block ends at the last visible key, so none reaches past the live length, where a
  // NaN would spoil even a product with zero. TMA reads zeros below key 0.
  int end = kStagedBias ? round_up(seen.end, 8) : seen.end;
  tile.blocks = seen.empty() ? 0 : ceil_div(end - seen.begin, kBlockKV);
  tile.first_key = end - tile.blocks * kBlockKV;
}

class Producer {
 public:
  DEVICE Producer(const Params& params, Shared& shared)
      : params_(params), call_(params.call), shared_(shared) {}

  DEVICE void run() {
    for (; shared_.feed.take(drawn_, shared_.tiles[tiles_ % kTileRecords]); ++drawn_) {
      run_tile(shared_.tiles[tiles_ % kTileRecords]);
    }
    shared_.key_ring.fill(
        blocks_, 0, [&](int stage) { shared_.steps[stage] = {0, Cover::kEmpty, true}; },
        [](int, ptx::Barrier&) {});
    load_owed_values();
  }

 private:
  DEVICE void run_tile(const Tile& tile) {
    Batch batch(call_, tile.batch);
    BlockWalk walk(uniform(tile.blocks), [&](int index) {
      int key = tile.first_key + index * kBlockKV;
      return tile.visibility.cover(call_, batch, {tile.first_head, tile.first_head + kPack},
                                   {tile.first_query, tile.first_query + kTokens},
                                   {key, key + kBlockKV});
    });

    Block block = walk.next();
    if (!block.exists()) {
      shared_.feed.ask_for_next(drawn_);
      store_empty(tile, batch);
      return;
    }
    load_queries(tile, batch);
    while (block.exists()) {
      Block following = walk.next();
      if (!following.exists()) shared_.feed.ask_for_next(drawn_);
      int first_key = tile.first_key + block.index * kBlockKV;
      load_keys(tile, batch, {first_key, block.cover, !following.exists()});
      // Consumers need a block's values one step after its keys.
      load_owed_values();
      owed_ = {batch.map_index(call_.value), tile.key_head, first_key};
      ++blocks_;
      block = following;
    }
  }

  DEVICE void load_queries(const Tile& tile, const Batch& batch) {
    shared_.query_ring.fill(tiles_, QueryTile::kSlabs * kTokens * kPack * kRowBytes,
                            [&](int stage, ptx::Barrier& full) {
                              shared_.queries[stage].load(params_.query_map, 0, tile.first_head,
                                                          tile.first_query,
                                                          batch.map_index(call_.query), full);
                            });
    ++tiles_;
  }

  DEVICE void load_keys(const Tile& tile, const Batch& batch, Step step) {
    shared_.key_ring.fill(
        blocks_, KeyTile::kBytes + kStagedBias * BiasTile::kBytes,
        [&](int stage) { shared_.steps[stage] = step; },
        [&](int stage, ptx::Barrier& full) {
          shared_.keys[stage].load(params_.key_map, 0, tile.key_head, step.first_key,
                                   batch.map_index(call_.key), full);
          if constexpr (kStagedBias) {
            shared_.biases.get()[stage].load(params_.bias_map, step.first_key,
                                             min(tile.first_head, call_.bias.heads - 1),
                                             tile.first_query, batch.map_index(call_.bias), full);
          }
        });
  }

  DEVICE void load_owed_values() {
    if (blocks_ == 0) return;
    shared_.value_ring.fill(blocks_ - 1, ValueTile::kBytes, [&](int stage, ptx::Barrier& full) {
      shared_.values[stage].load(params_.value_map, 0, owed_.head, owed_.key, owed_.batch, full);
    });
  }

  // A tile that sees nothing never reaches the consumers.
  DEVICE void store_empty(const Tile& tile, const Batch& batch) {
    int rows = min(kTokens, call_.queries() - tile.first_query) * kPack;
#pragma unroll 1
    for (int row = lane_index(); row < rows; row += 32) {
      bool live = tile.query(row) < tile.visibility.queries;
      float lse = live ? sink_of(call_, batch, tile.head(row)) : -infinity();
      store_lse(call_, batch, tile.head(row), tile.query(row), {0, lse, 0});
    }
    constexpr int kChunks = kValueDim / 8;
    Element* corner = batch.at<Element>(call_.out, tile.first_head, tile.first_query);
#pragma unroll 1
    for (int i = lane_index(); i < rows * kChunks; i += 32) {
      // The heads of one query are adjacent.
      Element* token = corner + i / (kPack * kChunks) * call_.out.row_stride;
      reinterpret_cast<uint4*>(token)[i % (kPack * kChunks)] = make_uint4(0, 0, 0, 0);
    }
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  u32 drawn_ = 0;  // empty tiles too
  u32 tiles_ = 0, blocks_ = 0;
  struct {
    int batch, head, key;
  } owed_ = {0, 0, 0};
};

}  // namespace sdpa
