// The backward kernel's producer warp. It finds the blocks of queries that see each tile of keys
// and loads those, as one stream of steps.
#pragma once

#include "sm90/key_tile.h"

namespace sdpa {

DEVICE void describe(const Params& params, Tile& tile, Place place) {
  const Call& call = params.call;
  int stream = place.stream % params.streams;
  tile.batch = place.stream / params.streams;
  tile.key_head = stream / params.splits;
  tile.first_head = stream * params.heads.value;
  tile.visibility = Visibility::of(call, Batch(call, tile.batch));
  if constexpr (kHasGain) {
    tile.gain = score_gradient_gain(call, params.gradients, Batch(call, tile.batch), tile.key_head);
  }
  tile.position = place.rank * kBlockKV;
  tile.origin = origin_of(call.key_lengths, tile.visibility.keys, kBlockKV);
  tile.query_origin = origin_of(call.query_lengths, tile.visibility.queries, kBlockQ);
  Span seen = tile.visibility.queries_seeing(tile.keys());
  tile.first_block = (seen.begin - tile.query_origin) / kBlockQ;
  tile.blocks =
      seen.empty() ? 0 : ceil_div(seen.end - tile.query_origin, kBlockQ) - tile.first_block;
  tile.goes_up = params.sweep == Sweep::kDownThenUp && 2 * tile.position >= call.keys;
  tile.start = params.sweep == Sweep::kAround ? tile.first_block % max(tile.blocks, 1) : 0;

  // The stages for these come free only just before they are needed.
  if (tile.blocks == 0) return;
  Batch batch(call, tile.batch);
  KeyTile::prefetch(params.key_map, tile.key_head, tile.first_key(), batch.map_index(call.key));
  if constexpr (kWithDk) {
    ValueTile::prefetch(params.value_map, tile.key_head, tile.first_key(),
                        batch.map_index(call.value));
  }
}

class Producer {
 public:
  DEVICE Producer(const Params& params, Shared& shared)
      : params_(params), call_(params.call), gradients_(params.gradients), shared_(shared) {}

  DEVICE void run() {
    for (; shared_.feed.take(drawn_, shared_.tiles[tiles_ % kRecords]); ++drawn_) {
      run_tile(shared_.tiles[tiles_ % kRecords]);
    }
    shared_.query_pipeline.fill(
        steps_, 0, [&](int) { shared_.steps[steps_ % kRecords].cover = Cover::kEmpty; },
        [](int, ptx::Barrier&) {});
  }

 private:
  DEVICE Batch batch_of(const Tile& tile) const { return Batch(call_, tile.batch); }

  // The position and head of a tile's nth visit. All its heads visit a block in a row.
  struct Visit {
    int position, head;
  };
  DEVICE Visit visit_of(const Tile& tile, int index) const {
    int nth = index / params_.heads + tile.start;
    if (nth >= tile.blocks) nth -= tile.blocks;
    return {(tile.first_block + (tile.goes_up ? nth : tile.blocks - 1 - nth)) * kBlockQ,
            tile.first_head + int(index % params_.heads)};
  }

  DEVICE void run_tile(const Tile& tile) {
    auto walk = walk_blocks(uniform(tile.blocks) * params_.heads.value, [&](int first, int last) {
      Visit one = visit_of(tile, first), other = visit_of(tile, last);
      Span heads = {one.head, one.head + 1}, rows = {one.position, one.position + kBlockQ};
      if (first != last) {
        bool wraps = tile.goes_up ? other.position < one.position : other.position > one.position;
        if (wraps) return Cover::kLookup;
        heads = {tile.first_head, tile.first_head + int(params_.heads.value)};
        rows = {min(one.position, other.position), max(one.position, other.position) + kBlockQ};
      }
      rows = {tile.query_origin + rows.begin, tile.query_origin + rows.end};
      return tile.visibility.cover(call_, batch_of(tile), heads, rows, tile.keys());
    });

    Block block = walk.next();
    if (!block.exists()) {
      shared_.feed.ask_for_next(drawn_);
      store_empty(tile, batch_of(tile));
      return;
    }
    Block following = walk.next();
    load_queries(tile, block, following);
    load_keys(tile);
    load_d_out(tile);
    if constexpr (kWithDk) load_values(tile);
    while (following.exists()) {
      block = following;
      following = walk.next();
      load_queries(tile, block, following);
      load_d_out(tile);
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
    auto [position, head] = visit_of(tile, block.index);
    Step step = {block.cover, !following.exists(), u16(tiles_ % kRecords), head,
                 tile.query_origin + position};
    shared_.query_pipeline.fill(
        steps_, QueryTile::kBytes + kStagedBias * BiasTile::kBytes + sizeof(shared_.stats[0]),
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
          int strip = u32(step.first_query - tile.query_origin) / 16;
          ptx::load_bytes(ptx::shared_address(&shared_.stats[stage]),
                          batch.at<float>(gradients_.row_stats, step.head, strip),
                          sizeof(shared_.stats[0]), full);
        });
  }

  DEVICE void load_d_out(const Tile& tile) {
    shared_.d_out_pipeline.fill(steps_, OutTile::kBytes, [&](int stage, ptx::Barrier& full) {
      const Step& step = shared_.steps[steps_ % kRecords];
      shared_.d_out[stage].load(params_.d_out_map, 0, step.head, step.first_query,
                                batch_of(tile).map_index(gradients_.d_out), full);
    });
    ++steps_;
  }

  // A tile that nothing sees never reaches the consumers.
  DEVICE void store_empty(const Tile& tile, const Batch& batch) const {
    if (params_.splits.value > 1) return;
    if constexpr (kWithDk) store_zeros<kHeadDim>(gradients_.d_key, tile, batch);
    if constexpr (kWithDv) store_zeros<kValueDim>(gradients_.d_value, tile, batch);
  }

  template <int kColumns>
  DEVICE void store_zeros(const Tensor& gradient, const Tile& tile, const Batch& batch) const {
    constexpr int kChunks = kColumns * sizeof(KVElement) / 16;
    KVElement* head = batch.at<KVElement>(gradient, tile.key_head);
#pragma unroll 1
    for (int i = lane_index(); i < kBlockKV * kChunks; i += 32) {
      int key = token_at(tile.position + i / kChunks, tile.origin, round_up(call_.keys, kBlockKV));
      if (key < call_.keys) {
        reinterpret_cast<uint4*>(head + key * gradient.row_stride)[i % kChunks] =
            make_uint4(0, 0, 0, 0);
      }
    }
  }

  const Params& params_;
  const Call& call_;
  const Gradients& gradients_;
  Shared& shared_;
  u32 drawn_ = 0;  // empty tiles too
  u32 tiles_ = 0, steps_ = 0;
};

}  // namespace sdpa
