// The warps that assist a CTA that owns tiles of queries. They find each tile's visible blocks and
// load them, as one stream of steps.
#pragma once

#include "sm90/query_tile.h"

namespace sdpa {

template <class Params>
class Producer {
 public:
  DEVICE Producer(const Params& params, Shared& shared)
      : params_(params),
        call_(params.call),
        shared_(shared),
        loader_(params, shared.key_loads.get()) {}

  DEVICE void run() {
    for (; shared_.feed.take(drawn_, shared_.tiles[tiles_ % kTileRecords]); ++drawn_) {
      run_tile(shared_.tiles[tiles_ % kTileRecords]);
    }
    shared_.key_pipeline.fill(
        blocks_, 0, [&](int stage) { shared_.steps[stage] = {0, Cover::kEmpty, true}; },
        [](int, ptx::Barrier&) {});
    if (kDelaysValues && blocks_ > 0) load_values(blocks_ - 1);
    loader_.close();
  }

 private:
  // forward.cu needs a block's values one step after its keys.
  static constexpr bool kDelaysValues = kForward && !kFp8;

  DEVICE auto blocks_of(const Tile& tile) {
    if constexpr (kRelaysBlocks) {
      shared_.feed.ask_for_next(drawn_);
      return BlockRelay::Walk{shared_.relay.get(), batches_};
    } else {
      return walk_of(params_, tile);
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
      load_keys(
          tile, batch,
          {first_key, cover_of_loaded(call_, tile, first_key, block.cover), !following.exists()});
      if (kDelaysValues && blocks_ > 0) load_values(blocks_ - 1);
      values_ = {batch.map_index(value_array()), tile.key_head, first_key};
      if constexpr (!kLoadsBoxes) value_tile_ = &tile;
      if constexpr (kTangent) value_tangent_batch_ = batch.map_index(params_.tangents.value);
      if constexpr (!kDelaysValues) load_values(blocks_);
      if (kQueryStages == 1 && is_first) load_queries(tile, batch);
      ++blocks_;
      block = following;
    }
  }

  DEVICE void load_queries(const Tile& tile, const Batch& batch) {
    constexpr int kSlabs = (1 + kTangent) * QueryTile::kSlabs + kBackward * OutTile::kSlabs;
    shared_.query_pipeline.fill(
        tiles_, kSlabs * kUsedRows * kRowBytes, [&](int stage, ptx::Barrier& full) {
          shared_.queries[stage].load(params_.query_map, 0, tile.first_head,
                                      tile.row_of(tile.queries.begin), batch.map_index(call_.query),
                                      full);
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
    if constexpr (!kLoadsBoxes) {
      loader_.template load<false>(
          shared_.key_pipeline, blocks_, shared_.keys[BlockPipeline::stage(blocks_)],
          KeyBlock::of(tile, step.first_key), 0, [&](int stage) { shared_.steps[stage] = step; });
      return;
    }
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

  DEVICE const Tensor& value_array() const {
    if constexpr (kFp8) {
      return params_.transposed;
    } else {
      return call_.value;
    }
  }

  DEVICE void load_values(u32 block) {
    if constexpr (!kLoadsBoxes) {
      loader_.template load<true>(shared_.value_pipeline, block,
                                  shared_.values[BlockPipeline::stage(block)],
                                  KeyBlock::of(*value_tile_, values_.key), 0, [](int) {});
      return;
    }
    int row = kFp8 ? u32(values_.key) / kBlockKV * kValueDim : values_.key;
    shared_.value_pipeline.fill(
        block, (1 + kTangent) * ValueTile::kBytes, [&](int stage, ptx::Barrier& full) {
          shared_.values[stage].load(params_.value_map, 0, values_.head, row, values_.batch, full);
          if constexpr (kTangent) {
            shared_.tangents.get().values[stage].load(params_.value_tangent_map, 0, values_.head,
                                                      values_.key, value_tangent_batch_, full);
          }
        });
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  KeyLoader<Params> loader_;
  u32 drawn_ = 0;  // empty tiles too
  u32 tiles_ = 0, blocks_ = 0, batches_ = 0;
  struct {
    int batch, head, key;
  } values_ = {0, 0, 0};  // those to load next
  int value_tangent_batch_;
  const Tile* value_tile_;
};

// The whole of such a kernel. Each consumer warpgroup runs `consume(shared, group)`.
template <class Consume>
DEVICE void run_cta(const Params& params, Consume consume) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.feed.pipeline.init(1);
    if constexpr (kRelaysBlocks) shared.relay.get().pipeline.init(1);
    if constexpr (!kLoadsBoxes) shared.key_loads.get().init();
    shared.query_pipeline.init(4 * kConsumers);
    shared.key_pipeline.init(4 * kConsumers);
    shared.value_pipeline.init(4 * kConsumers);
  }
  // No load reaches these rows, and garbage in them would keep the softmax on its slow path.
  if constexpr (kUsedRows < kBlockQ) {
    for (QueryTile& tile : shared.queries) tile.clear({kUsedRows, kBlockQ}, threadIdx.x, kThreads);
    if constexpr (kTangent) {
      for (QueryTile& tile : shared.tangents.get().queries)
        tile.clear({kUsedRows, kBlockQ}, threadIdx.x, kThreads);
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
              params.tile_queue, ticket_count(params),
              [&](Tile& tile, int ticket) { describe(params, tile, ticket); },
              [&](const Tile& tile) {
                if constexpr (kRelaysBlocks)
                  shared.relay.get().send(walk_of(params, tile), batches);
              });
        } else if constexpr (!kLoadsBoxes) {
          run_copier<KeyTile, ValueTile>(params, shared.key_loads.get(), warp - 2);
        }
      },
      [&](int group) {
        consume(shared, group);
        if constexpr (kStagesResult) finish_staged_stores();
      });
}

}  // namespace sdpa
