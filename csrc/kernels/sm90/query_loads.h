// The records and the producer's loads of a CTA that owns tiles of queries.
#pragma once

#include "sm90/block_loader.h"
#include "sm90/block_relay.h"
#include "sm90/gathered_queries.h"
#include "sm90/query_inputs.h"
#include "sm90/query_walk.h"
#include "sm90/tile_feed.h"

namespace sdpa {

template <class C>
struct QueryRecords : TileRecords<typename QueryWalk<C>::Tile> {
  // A consumer stores a tile after the next one's first step, when the producer can be this many
  // tiles further.
  static_assert(QueryRecords::kRecords >= C::kStages + 4);

  KeyStep steps[C::kStages];  // travel with the keys
  Pipeline<C::kQueryStages> query_pipeline;
  Pipeline<C::kStages> key_pipeline, value_pipeline;
  OnlyIf<C::kRelaysBlocks, BlockRelay> relay;
  typename BlockLoader<C>::Records copiers;

  DEVICE void init() {
    constexpr int kConsumerWarps = C::kBlockQ / 16;
    this->feed.pipeline.init(1);
    if constexpr (C::kRelaysBlocks) relay.pipeline.init(1);
    if constexpr (!kLoadsBoxes<C>) copiers.init();
    query_pipeline.init(kConsumerWarps);
    key_pipeline.init(kConsumerWarps);
    value_pipeline.init(kConsumerWarps);
  }
};

template <class C>
using QueryShared = typename C::template SharedMemory<QueryRecords<C>>;

// The `loads` of sm90/producer.h, for the arrays of some Inputs (sm90/query_inputs.h).
template <class C, class Inputs>
class QueryLoads {
 public:
  using Params = typename C::Params;
  using Tile = typename QueryWalk<C>::Tile;

  DEVICE QueryLoads(const Params& params, QueryShared<C>& shared)
      : params_(params), call_(params.call), shared_(shared), loader_(params, shared.copiers) {}

  DEVICE void store_empty(const Tile& tile) const { Inputs::store_empty(params_, tile); }

  DEVICE void begin_tile(const Tile& tile, u32 nth) {
    batch_ = tile.batch;
    if constexpr (!kLoadsQueriesLate) load_queries(tile, nth);
  }

  DEVICE void step(const Tile& tile, u32 nth, Block block, bool is_first, bool is_last) {
    int first_key = QueryWalk<C>::first_key(call_, tile, block.index);
    BlockPages pages = loader_.look_up(tile, first_key, block.cover);
    load_keys(tile, {first_key, pages.cover, is_last}, pages.own);
    if (Inputs::kDelaysValues && blocks_ > 0) load_values(blocks_ - 1);
    values_ = {&tile, batch_, tile.key_head, first_key, pages.own};
    if constexpr (!Inputs::kDelaysValues) load_values(blocks_);
    if (kLoadsQueriesLate && is_first) load_queries(tile, nth);
    ++blocks_;
  }

  DEVICE void close() {
    shared_.key_pipeline.fill(
        blocks_, 0, [&](int stage) { shared_.steps[stage] = {0, Cover::kEmpty, true}; },
        [](int, ptx::Barrier&) {});
    if (Inputs::kDelaysValues && blocks_ > 0) load_values(blocks_ - 1);
    loader_.close();
  }

 private:
  // A single stage comes free only just before it is needed, and gathering holds up the producer.
  static constexpr bool kLoadsQueriesLate = C::kQueryStages == 1 || C::kReadsPrefixes;

  DEVICE void load_queries(const Tile& tile, u32 nth) {
    using Rows = QueryRows<Inputs, Tile>;
    auto& pipeline = shared_.query_pipeline;
    if constexpr (C::kReadsPrefixes) {
      gather_queries(call_, tile, pipeline, nth, shared_.queries[pipeline.stage(nth)]);
    } else {
      pipeline.fill(nth, Rows::bytes(params_, shared_), [&](int stage, ptx::Barrier& full) {
        Rows::load(params_, shared_, tile, batch_, stage, full);
      });
    }
  }

  DEVICE void load_keys(const Tile& tile, KeyStep step, int page) {
    auto write_step = [&](int stage) { shared_.steps[stage] = step; };
    if constexpr (kLoadsBoxes<C>) {
      u32 bytes = C::kStagesBias * sizeof(*shared_.biases);
      Inputs::with_keys(params_, shared_,
                        [&](auto* tiles, auto&, auto&) { bytes += sizeof(*tiles); });
      shared_.key_pipeline.fill(blocks_, bytes, write_step, [&](int stage, ptx::Barrier& full) {
        Inputs::with_keys(params_, shared_, [&](auto* tiles, auto& map, const Tensor& array) {
          tiles[stage].load(map, 0, tile.key_head, step.first_key, batch_.map_index(array), full);
        });
        if constexpr (C::kStagesBias) {
          shared_.biases[stage].load(params_.bias_map, step.first_key,
                                     min(tile.first_head, call_.bias.heads - 1), tile.queries.begin,
                                     batch_.map_index(call_.bias), full);
        }
      });
    } else {
      loader_.template load<false>(shared_.key_pipeline, blocks_,
                                   shared_.keys[blocks_ % C::kStages],
                                   KeyBlock::of(tile, step.first_key), page, 0, write_step);
    }
  }

  DEVICE void load_values(u32 block) {
    if constexpr (kLoadsBoxes<C>) {
      u32 bytes = 0;
      Inputs::with_values(params_, shared_,
                          [&](auto* tiles, auto&, auto&) { bytes += sizeof(*tiles); });
      shared_.value_pipeline.fill(block, bytes, [&](int stage, ptx::Barrier& full) {
        Inputs::with_values(params_, shared_, [&](auto* tiles, auto& map, const Tensor& array) {
          tiles[stage].load(map, 0, values_.head, Inputs::value_row(values_.first_key),
                            values_.batch.map_index(array), full);
        });
      });
    } else {
      loader_.template load<true>(shared_.value_pipeline, block, shared_.values[block % C::kStages],
                                  KeyBlock::of(*values_.tile, values_.first_key), values_.page, 0,
                                  [](int) {});
    }
  }

  const Params& params_;
  const Call& call_;
  QueryShared<C>& shared_;
  BlockLoader<C> loader_;
  u32 blocks_ = 0;
  Batch batch_;
  struct {
    const Tile* tile;
    Batch batch;
    int head, first_key, page;
  } values_ = {};  // those to load next
};

}  // namespace sdpa
