// The warps that assist a CTA that owns tiles of queries. They find each tile's visible blocks and
// load them, as one stream of steps.
#pragma once

#include "sm90/query_tile.h"

namespace sdpa {

// Each kernel defines it, for a tile that sees nothing. One warp calls it.
DEVICE void store_empty(const Params& params, const Tile& tile);

template <class Params>
DEVICE void describe(const Params& params, Tile& tile, Place place) {
  const Call& call = params.call;
  tile = query_tile_at<kPack, kUsedRows>(call, params.schedule, place);
  // The last block ends at the last visible key, so none reaches past the live length, where a
  // NaN would spoil even a product with zero. TMA reads zeros outside the keys. So a call with no
  // lengths may instead align its blocks, as mods prefer.
  int end = round_up(tile.keys.end, kColumnAlignment > 1 ? kBlockKV : kStagedBias ? 8 : 1);
  tile.keys = {end - round_up(end - tile.keys.begin, kBlockKV), end};

  // A single stage comes free only just before it is needed.
  if (kQueryStages > 1 || tile.keys.empty()) return;
  const Batch& batch = tile.batch;
  QueryTile::prefetch(params.query_map, tile.first_head, tile.queries.begin,
                      batch.map_index(call.query));
  if constexpr (kBackward) {
    OutTile::prefetch(params.d_out_map, tile.first_head, tile.queries.begin,
                      batch.map_index(params.gradients.d_out));
  }
  if constexpr (kTangent) {
    QueryTile::prefetch(params.query_tangent_map, tile.first_head, tile.queries.begin,
                        batch.map_index(params.tangents.query));
  }
}

DEVICE int blocks_in(const Tile& tile) { return u32(tile.keys.size()) / kBlockKV; }

// Where a tile's nth block starts. A score_mod tends to favour near keys, so then the blocks go
// down from the queries' own and wrap round: the row max is found at once, and seldom moves.
DEVICE int key_of(const Call& call, const Tile& tile, int nth) {
  if constexpr (kScoreMod) {
    ModIndices indices = {call, tile.batch};
    int ahead = u32(indices.q(tile.queries.end - 1)) - indices.kv(tile.keys.begin);
    nth = clamp(ahead / kBlockKV, 0, blocks_in(tile) - 1) - nth;
    if (nth < 0) nth += blocks_in(tile);
  }
  return tile.keys.begin + nth * kBlockKV;
}

DEVICE auto walk_of(const Call& call, const Tile& tile) {
  return walk_blocks(uniform(blocks_in(tile)), [&](int first, int last) {
    int low = key_of(call, tile, kScoreMod ? last : first);
    int high = key_of(call, tile, kScoreMod ? first : last);
    if (kScoreMod && low > high) return Cover::kLookup;  // the stretch wraps round
    return tile.cover(call, {low, high + kBlockKV});
  });
}

// The rows of a tile that exist.
DEVICE int rows_in(const Call& call, const Tile& tile) {
  return min(kTokens, call.queries - tile.queries.begin) * kPack;
}

// One warp clears a tile's rows of a result.
template <class T, int kColumns>
DEVICE void store_zeros(const Call& call, const Tensor& result, const Tile& tile) {
  constexpr int kChunks = kColumns * sizeof(T) / 16;
  T* corner = tile.batch.at<T>(result, tile.first_head, tile.queries.begin);
#pragma unroll 1
  for (int i = lane_index(); i < rows_in(call, tile) * kChunks; i += 32) {
    // The heads of one query are adjacent.
    T* token = corner + i / (kPack * kChunks) * result.row_stride;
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
    shared_.key_pipeline.fill(
        blocks_, 0, [&](int stage) { shared_.steps[stage] = {0, Cover::kEmpty, true}; },
        [](int, ptx::Barrier&) {});
    if (kForward && blocks_ > 0) load_values(blocks_ - 1);
  }

 private:
  DEVICE auto blocks_of(const Tile& tile) {
    if constexpr (kRelaysBlocks) {
      shared_.feed.ask_for_next(drawn_);
      return BlockRelay::Walk{shared_.relay.get(), batches_};
    } else {
      return walk_of(call_, tile);
    }
  }

  DEVICE void ask_for_next_tile() {
    if constexpr (!kRelaysBlocks) shared_.feed.ask_for_next(drawn_);
  }

  DEVICE void run_tile(const Tile& tile) {
    Batch batch = tile.batch;
    auto walk = blocks_of(tile);
    Block block = walk.next();
    if (!block.exists()) {
      ask_for_next_tile();
      store_empty(params_, tile);
      return;
    }
    if constexpr (kQueryStages > 1) load_queries(tile, batch);
    for (bool is_first = true; block.exists(); is_first = false) {
      Block following = walk.next();
      if (!following.exists()) ask_for_next_tile();
      int first_key = key_of(call_, tile, block.index);
      load_keys(tile, batch, {first_key, block.cover, !following.exists()});
      // The forward pass needs a block's values one step after its keys.
      if (kForward && blocks_ > 0) load_values(blocks_ - 1);
      values_ = {batch.map_index(call_.value), tile.key_head, first_key};
      if constexpr (kTangent) value_tangent_batch_ = batch.map_index(params_.tangents.value);
      if constexpr (!kForward) load_values(blocks_);
      if (kQueryStages == 1 && is_first) load_queries(tile, batch);
      ++blocks_;
      block = following;
    }
  }

  DEVICE void load_queries(const Tile& tile, const Batch& batch) {
    constexpr int kSlabs = (1 + kTangent) * QueryTile::kSlabs + kBackward * OutTile::kSlabs;
    shared_.query_pipeline.fill(
        tiles_, kSlabs * kUsedRows * kRowBytes, [&](int stage, ptx::Barrier& full) {
          shared_.queries[stage].load(params_.query_map, 0, tile.first_head, tile.queries.begin,
                                      batch.map_index(call_.query), full);
          if constexpr (kBackward) {
            shared_.d_out.get()[stage].load(params_.d_out_map, 0, tile.first_head,
                                            tile.queries.begin,
                                            batch.map_index(params_.gradients.d_out), full);
          }
          if constexpr (kTangent) {
            shared_.tangents.get().queries[stage].load(
                params_.query_tangent_map, 0, tile.first_head, tile.queries.begin,
                batch.map_index(params_.tangents.query), full);
          }
        });
    ++tiles_;
  }

  DEVICE void load_keys(const Tile& tile, const Batch& batch, Step step) {
    shared_.key_pipeline.fill(
        blocks_, (1 + kTangent) * KeyTile::kBytes + kStagedBias * BiasTile::kBytes,
        [&](int stage) { shared_.steps[stage] = step; },
        [&](int stage, ptx::Barrier& full) {
          shared_.keys[stage].load(params_.key_map, 0, tile.key_head, step.first_key,
                                   batch.map_index(call_.key), full);
          if constexpr (kTangent) {
            shared_.tangents.get().keys[stage].load(params_.key_tangent_map, 0, tile.key_head,
                                                    step.first_key,
                                                    batch.map_index(params_.tangents.key), full);
          }
          if constexpr (kStagedBias) {
            shared_.biases.get()[stage].load(params_.bias_map, step.first_key,
                                             min(tile.first_head, call_.bias.heads - 1),
                                             tile.queries.begin, batch.map_index(call_.bias), full);
          }
        });
  }

  DEVICE void load_values(u32 block) {
    shared_.value_pipeline.fill(
        block, (1 + kTangent) * ValueTile::kBytes, [&](int stage, ptx::Barrier& full) {
          shared_.values[stage].load(params_.value_map, 0, values_.head, values_.key, values_.batch,
                                     full);
          if constexpr (kTangent) {
            shared_.tangents.get().values[stage].load(params_.value_tangent_map, 0, values_.head,
                                                      values_.key, value_tangent_batch_, full);
          }
        });
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  u32 drawn_ = 0;  // empty tiles too
  u32 tiles_ = 0, blocks_ = 0, batches_ = 0;
  struct {
    int batch, head, key;
  } values_ = {0, 0, 0};  // those to load next
  int value_tangent_batch_;
};

// The whole of such a kernel. Each consumer warpgroup runs `consume(shared, group)`.
template <class Consume>
DEVICE void run_cta(const Params& params, Consume consume) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.feed.pipeline.init(1);
    if constexpr (kRelaysBlocks) shared.relay.get().pipeline.init(1);
    shared.query_pipeline.init(4 * kConsumers);
    shared.key_pipeline.init(4 * kConsumers);
    shared.value_pipeline.init(4 * kConsumers);
  }
  // No load reaches these rows, and garbage in them would keep the softmax on its slow path.
  if constexpr (kUsedRows < kBlockQ) {
    for (QueryTile& tile : shared.queries) tile.clear_from(kUsedRows);
    if constexpr (kTangent) {
      for (QueryTile& tile : shared.tangents.get().queries) tile.clear_from(kUsedRows);
    }
  }
  ptx::fence_async_shared();
  __syncthreads();
  run_roles<kConsumers, kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          Producer<Params>(params, shared).run();
        } else if (warp == 1) {
          u32 batches = 0;
          shared.feed.run(
              params.tile_queue, params.schedule.order,
              [&](Tile& tile, Place place) { describe(params, tile, place); },
              [&](const Tile& tile) {
                if constexpr (kRelaysBlocks)
                  shared.relay.get().send(walk_of(params.call, tile), batches);
              });
        }
      },
      [&](int group) { consume(shared, group); });
}

}  // namespace sdpa
