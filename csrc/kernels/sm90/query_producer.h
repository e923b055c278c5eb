// The warps that assist a block that owns tiles of queries. They find each tile's visible blocks
// and load them, as one stream of steps.
//
// A kernel defines its Params, and `store_empty(params, tile, batch)` for a tile that sees nothing.
#pragma once

#include "sm90/query_tile.h"

namespace sdpa {

// Late queries come first, because a causal call gives them the most keys.
template <class Params>
DEVICE void describe(const Params& params, Tile& tile, Place place) {
  const Call& call = params.call;
  const Schedule& schedule = params.schedule;
  tile.batch = place.stream / schedule.key_heads;
  tile.key_head = place.stream % schedule.key_heads;
  tile.first_head = (tile.key_head * schedule.packs.value + place.rank % schedule.packs) * kPack;
  tile.first_query = schedule.last_start - place.rank / schedule.packs * kTokens;
  tile.visibility = Visibility::of(call, Batch(call, tile.batch));
  Span seen = tile.visibility.keys_seen_by({tile.first_query, tile.first_query + kTokens});
  // The last block ends at the last visible key, so none reaches past the live length, where a
  // NaN would spoil even a product with zero. TMA reads zeros below key 0.
  int end = kStagedBias ? round_up(seen.end, 8) : seen.end;
  tile.blocks = seen.empty() ? 0 : ceil_div(end - seen.begin, kBlockKV);
  tile.first_key = end - tile.blocks * kBlockKV;

  // A single stage comes free only just before it is needed.
  if (kQueryStages > 1 || tile.blocks == 0) return;
  Batch batch(call, tile.batch);
  QueryTile::prefetch(params.query_map, tile.first_head, tile.first_query,
                      batch.map_index(call.query));
  if constexpr (kBackward) {
    OutTile::prefetch(params.d_out_map, tile.first_head, tile.first_query,
                      batch.map_index(params.gradients.d_out));
  }
}

// The rows of a tile that exist.
DEVICE int rows_in(const Call& call, const Tile& tile) {
  return min(kTokens, call.queries() - tile.first_query) * kPack;
}

// One warp clears a tile's rows of a result.
template <int kColumns>
DEVICE void store_zeros(const Call& call, const Tensor& result, const Tile& tile,
                        const Batch& batch) {
  constexpr int kChunks = kColumns / 8;
  Element* corner = batch.at<Element>(result, tile.first_head, tile.first_query);
#pragma unroll 1
  for (int i = lane_index(); i < rows_in(call, tile) * kChunks; i += 32) {
    // The heads of one query are adjacent.
    Element* token = corner + i / (kPack * kChunks) * result.row_stride;
    reinterpret_cast<uint4*>(token)[i % (kPack * kChunks)] = make_uint4(0, 0, 0, 0);
  }
}

template <class Params>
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
    if (!kBackward && blocks_ > 0) load_values(blocks_ - 1);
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
      store_empty(params_, tile, batch);
      return;
    }
    if constexpr (kQueryStages > 1) load_queries(tile, batch);
    for (bool is_first = true; block.exists(); is_first = false) {
      Block following = walk.next();
      if (!following.exists()) shared_.feed.ask_for_next(drawn_);
      int first_key = tile.first_key + block.index * kBlockKV;
      load_keys(tile, batch, {first_key, block.cover, !following.exists()});
      // The forward pass needs a block's values one step after its keys.
      if (!kBackward && blocks_ > 0) load_values(blocks_ - 1);
      values_ = {batch.map_index(call_.value), tile.key_head, first_key};
      if constexpr (kBackward) load_values(blocks_);
      if (kQueryStages == 1 && is_first) load_queries(tile, batch);
      ++blocks_;
      block = following;
    }
  }

  DEVICE void load_queries(const Tile& tile, const Batch& batch) {
    constexpr int kSlabs = QueryTile::kSlabs + kBackward * OutTile::kSlabs;
    shared_.query_ring.fill(
        tiles_, kSlabs * kTokens * kPack * kRowBytes, [&](int stage, ptx::Barrier& full) {
          shared_.queries[stage].load(params_.query_map, 0, tile.first_head, tile.first_query,
                                      batch.map_index(call_.query), full);
          if constexpr (kBackward) {
            shared_.d_out.get()[stage].load(params_.d_out_map, 0, tile.first_head, tile.first_query,
                                            batch.map_index(params_.gradients.d_out), full);
          }
        });
    ++tiles_;
  }

  DEVICE void load_keys(const Tile& tile, const Batch& batch, Step step) {
    shared_.key_ring.fill(
        blocks_, KeyTile::kBytes + kStagedBias * ScoreTile::kBytes,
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

  DEVICE void load_values(u32 block) {
    shared_.value_ring.fill(block, ValueTile::kBytes, [&](int stage, ptx::Barrier& full) {
      shared_.values[stage].load(params_.value_map, 0, values_.head, values_.key, values_.batch,
                                 full);
    });
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  u32 drawn_ = 0;  // empty tiles too
  u32 tiles_ = 0, blocks_ = 0;
  struct {
    int batch, head, key;
  } values_ = {0, 0, 0};  // those to load next
};

// The whole of such a kernel.
template <class Consumer, class Params>
DEVICE void run_block(const Params& params) {
  Shared& shared = ptx::shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.feed.ring.init(1);
    shared.query_ring.init(4 * kConsumers);
    shared.key_ring.init(4 * kConsumers);
    shared.value_ring.init(4 * kConsumers);
  }
  // No load reaches these rows, and garbage in them would keep the softmax on its slow path.
  if constexpr (kTokens * kPack < kBlockQ) {
    for (QueryTile& tile : shared.queries) tile.clear_from(kTokens * kPack);
  }
  ptx::fence_async_shared();
  __syncthreads();
  run_roles<kConsumers, kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          Producer<Params>(params, shared).run();
        } else if (warp == 1) {
          shared.feed.run(params.queue, params.schedule.order,
                          [&](Tile& tile, Place place) { describe(params, tile, place); });
        }
      },
      [&](int group) { Consumer(params, shared, group).run(); });
}

}  // namespace sdpa
