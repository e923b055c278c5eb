// The producer's loads in a key_cta.h.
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

  DEVICE void store_empty(const Tile& tile) const { store_empty_keys<true, true>(params_, tile); }

  // The keys' and values' stages come free last, so they follow the first step's queries.
  DEVICE void begin_tile(const Tile&, u32) const {}

  DEVICE void step(const Tile& tile, u32 nth, Block block, bool is_first, bool is_last) {
    QueryStep step = load_queries(tile, nth, block, is_last);
    if (is_first)
      load_rows(shared_.key_pipeline, nth, shared_.keys, params_.key_map, call_.key, tile);
    if constexpr (kIsPaired<C>) {
      int entry = d_out_entry_of(batch_of(tile));
      shared_.d_out_pipeline.fill(
          steps_, sizeof(*shared_.d_out),
          [&](int stage, ptx::Barrier& full) { load_d_out(step, entry, stage, full); });
    }
    ++steps_;
    if (is_first)
      load_rows(shared_.value_pipeline, nth, shared_.values, params_.value_map, call_.value, tile);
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
  DEVICE QueryStep load_queries(const Tile& tile, u32 nth, Block block, bool is_last) {
    Visit visit = KeyWalk<C>::visit_of(params_, tile, block.index);
    QueryStep step = KeyWalk<C>::step_of(tile, nth % shared_.kRecords, visit, block.cover, is_last);
    if constexpr (C::kOrdersDq) step.turn = turn_of<C>(params_, tile, visit.position);
    constexpr u32 kBytes = sizeof(*shared_.queries) + !kIsPaired<C> * sizeof(*shared_.d_out) +
                           C::kStagesBias * sizeof(*shared_.biases);
    // A step is due soon after its stage comes free, and shared memory answers slowly beside the
    // matmuls. So what its loads need of the records is read before the wait.
    Batch batch = batch_of(tile);
    int query_entry = batch.map_index(call_.query), d_out_entry = d_out_entry_of(batch);
    StatBlock stats = shared_.stat_source.at(params_, tile, step);
    shared_.query_pipeline.fill(
        steps_, kBytes + stats.bytes, [&](int) { shared_.step(steps_) = step; },
        [&](int stage, ptx::Barrier& full) {
          shared_.queries[stage].load(params_.query_map, 0, step.head, step.first_query,
                                      query_entry, full);
          if constexpr (!kIsPaired<C>) load_d_out(step, d_out_entry, stage, full);
          stats.load(&shared_.stats[stage], full);
          if constexpr (C::kStagesBias) {
            shared_.biases[stage].load(params_.bias_map, tile.first_key(),
                                       min(step.head, call_.bias.heads - 1), step.first_query,
                                       batch.map_index(call_.bias), full);
          }
        });
    return step;
  }

  DEVICE int d_out_entry_of(const Batch& batch) const {
    return batch.map_index(params_.gradients.d_out);
  }

  DEVICE void load_d_out(const QueryStep& step, int entry, int stage, ptx::Barrier& full) {
    shared_.d_out[stage].load(params_.d_out_map, 0, step.head, step.first_query, entry, full);
  }

  const Params& params_;
  const Call& call_;
  KeyShared<C>& shared_;
  u32 steps_ = 0;
};

}  // namespace sdpa
