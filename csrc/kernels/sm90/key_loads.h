// The producer's loads in backward.cu.
#pragma once

#include "sm90/key_gradient.h"
#include "sm90/key_inputs.h"
#include "sm90/key_records.h"

namespace sdpa {

// The `loads` of sm90/producer.h.
template <class C>
class KeyLoads {
 public:
  using Params = typename C::Params;
  using Tile = KeyTile<C::kBlockKV>;

  DEVICE KeyLoads(const Params& params, KeyShared<C>& shared)
      : params_(params), call_(params.call), shared_(shared) {
    const auto& gradients = params.gradients;
    bool has_terms = C::kFoldsStats && !has_far_rows(call_, gradients);
    if (ptx::elect_one()) {
      shared_.stat_source =
          StatSource<C::kBlockQ>(has_terms ? gradients.stat_terms : gradients.row_stats);
    }
    __syncwarp();
  }

  DEVICE void store_empty(const Tile& tile) const {
    store_empty_keys<C::kWithDk, C::kWithDv>(params_, tile);
  }

  // The keys' and values' stages come free last, so they follow the first step's queries.
  DEVICE void begin_tile(const Tile&, u32) const {}

  DEVICE void step(const Tile& tile, u32 nth, Block block, bool is_first, bool is_last) {
    load_queries(tile, nth, block, is_last);
    if (is_first)
      load_rows(shared_.key_pipeline, nth, shared_.keys, params_.key_map, call_.key, tile);
    if constexpr (kDOutApart<C>) {
      shared_.d_out_pipeline.fill(steps_, sizeof(*shared_.d_out),
                                  [&](int stage, ptx::Barrier& full) {
                                    load_d_out(tile, shared_.step(steps_), stage, full);
                                  });
    }
    ++steps_;
    if constexpr (C::kWithDk) {
      if (is_first)
        load_rows(shared_.value_pipeline, nth, shared_.values, params_.value_map, call_.value,
                  tile);
    }
  }

  DEVICE void close() {
    shared_.query_pipeline.fill(
        steps_, 0, [&](int) { shared_.step(steps_).cover = Cover::kEmpty; },
        [](int, ptx::Barrier&) {});
  }

 private:
  DEVICE Batch batch_of(const Tile& tile) const { return Batch(call_, tile.batch); }

  DEVICE void load_rows(auto& pipeline, u32 nth, auto* tiles, const TensorMap& map,
                        const Tensor& array, const Tile& tile) {
    pipeline.fill(nth, sizeof(*tiles), [&](int stage, ptx::Barrier& full) {
      load_key_rows(call_, tiles[stage], map, array, tile, full);
    });
  }

  // Biases and stats travel with the queries.
  DEVICE void load_queries(const Tile& tile, u32 nth, Block block, bool is_last) {
    Visit visit = KeyWalk<C>::visit_of(params_, tile, block.index);
    QueryStep step = {block.cover, visit.head, tile.query_origin + visit.position, is_last,
                      u8(nth % shared_.kRecords)};
    if constexpr (C::kOrdersDq) step.turn = turn_of<C>(params_, tile, visit.position);
    constexpr u32 kBytes = sizeof(*shared_.queries) + !kDOutApart<C> * sizeof(*shared_.d_out) +
                           C::kStagesBias * sizeof(*shared_.biases);
    shared_.query_pipeline.fill(
        steps_, kBytes + shared_.stat_source.block_bytes(),
        [&](int) { shared_.step(steps_) = step; },
        [&](int stage, ptx::Barrier& full) {
          Batch batch = batch_of(tile);
          shared_.queries[stage].load(params_.query_map, 0, step.head, step.first_query,
                                      batch.map_index(call_.query), full);
          if constexpr (C::kStagesBias) {
            shared_.biases[stage].load(params_.bias_map, tile.first_key(),
                                       min(step.head, call_.bias.heads - 1), step.first_query,
                                       batch.map_index(call_.bias), full);
          }
          shared_.stat_source.load(params_, &shared_.stats[stage], tile, step, full);
          if constexpr (!kDOutApart<C>) load_d_out(tile, step, stage, full);
        });
  }

  DEVICE void load_d_out(const Tile& tile, const QueryStep& step, int stage, ptx::Barrier& full) {
    shared_.d_out[stage].load(params_.d_out_map, 0, step.head, step.first_query,
                              batch_of(tile).map_index(params_.gradients.d_out), full);
  }

  const Params& params_;
  const Call& call_;
  KeyShared<C>& shared_;
  u32 steps_ = 0;
};

}  // namespace sdpa
