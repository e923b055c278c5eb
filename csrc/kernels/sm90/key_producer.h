// The backward kernel's producer warp. It finds the blocks of queries that see each tile of keys
// and loads those, as one stream of steps.
#pragma once

#include "sm90/key_tile.h"

namespace sdpa {

class Producer {
 public:
  DEVICE Producer(const Params& params, Shared& shared)
      : params_(params), call_(params.call), gradients_(params.gradients), shared_(shared) {}

  DEVICE void run() {
    choose_stats();
    for (; shared_.feed.take(drawn_, shared_.tiles[tiles_ % kRecords]); ++drawn_) {
      run_tile(shared_.tiles[tiles_ % kRecords]);
    }
    shared_.query_pipeline.fill(
        steps_, 0, [&](int) { shared_.steps[steps_ % kRecords].cover = Cover::kEmpty; },
        [](int, ptx::Barrier&) {});
  }

 private:
  DEVICE Batch batch_of(const Tile& tile) const { return Batch(call_, tile.batch); }

  DEVICE void choose_stats() {
    bool has_terms = kFoldsStats && !has_far_rows(call_, gradients_);
    if (ptx::elect_one())
      shared_.stat_source = StatSource(has_terms ? gradients_.stat_terms : gradients_.row_stats);
    __syncwarp();
  }

  DEVICE void run_tile(const Tile& tile) {
    auto walk = walk_of(params_, tile);
    Block block = walk.next();
    if (!block.exists()) {
      shared_.feed.ask_for_next(drawn_);
      store_empty(params_, tile);
      return;
    }
    Block following = walk.next();
    load_queries(tile, block, following);
    load_keys(tile);
    end_step(tile);
    if constexpr (kWithDk) load_values(tile);
    while (following.exists()) {
      block = following;
      following = walk.next();
      load_queries(tile, block, following);
      end_step(tile);
    }
    ++tiles_;
  }

  DEVICE void load_keys(const Tile& tile) {
    shared_.key_pipeline.fill(tiles_, KeyTile::kBytes, [&](int stage, ptx::Barrier& full) {
      shared_.keys[stage].load(params_.key_map, 0, tile.key_head, tile.first_key(),
                               batch_of(tile).map_index(call_.key), full);
    });
  }

  DEVICE void load_values(const Tile& tile) {
    shared_.value_pipeline.fill(tiles_, ValueTile::kBytes, [&](int, ptx::Barrier& full) {
      shared_.values.get().load(params_.value_map, 0, tile.key_head, tile.first_key(),
                                batch_of(tile).map_index(call_.value), full);
    });
  }

  DEVICE void load_queries(const Tile& tile, Block block, Block following) {
    if (!following.exists()) shared_.feed.ask_for_next(drawn_);
    auto [position, head] = visit_of(params_, tile, block.index);
    Step step = {block.cover, !following.exists(), u16(tiles_ % kRecords), head,
                 tile.query_origin + position};
    shared_.query_pipeline.fill(
        steps_,
        QueryTile::kBytes + !kDOutApart * OutTile::kBytes + kStagedBias * BiasTile::kBytes +
            shared_.stat_source.block_bytes(),
        [&](int) { shared_.steps[steps_ % kRecords] = step; },
        [&](int stage, ptx::Barrier& full) {
          Batch batch = batch_of(tile);
          shared_.queries[stage].load(params_.query_map, 0, step.head, step.first_query,
                                      batch.map_index(call_.query), full);
          if constexpr (kStagedBias) {
            shared_.biases.get()[stage].load(params_.bias_map, tile.first_key(),
                                             min(step.head, call_.bias.heads - 1), step.first_query,
                                             batch.map_index(call_.bias), full);
          }
          shared_.stat_source.load(params_, &shared_.stats[stage], tile, step, full);
          if constexpr (!kDOutApart) load_d_out(tile, step, stage, full);
        });
  }

  DEVICE void load_d_out(const Tile& tile, const Step& step, int stage, ptx::Barrier& full) {
    shared_.d_out[stage].load(params_.d_out_map, 0, step.head, step.first_query,
                              batch_of(tile).map_index(gradients_.d_out), full);
  }

  DEVICE void end_step(const Tile& tile) {
    if constexpr (kDOutApart) {
      shared_.d_out_pipeline.fill(steps_, OutTile::kBytes, [&](int stage, ptx::Barrier& full) {
        load_d_out(tile, shared_.steps[steps_ % kRecords], stage, full);
      });
    }
    ++steps_;
  }

  const Params& params_;
  const Call& call_;
  const Gradients& gradients_;
  Shared& shared_;
  u32 drawn_ = 0;  // empty tiles too
  u32 tiles_ = 0, steps_ = 0;
};

}  // namespace sdpa
