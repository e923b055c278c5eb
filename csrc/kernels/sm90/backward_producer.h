// The backward kernel's producer warp. It draws tiles of keys, finds the blocks of queries that see
// them and loads those, as one stream of steps.
#pragma once

#include "common/scheduler.h"
#include "sm90/backward_shared.h"

namespace sdpa {

class Producer {
 public:
  DEVICE Producer(const Params& params, Shared& shared)
      : params_(params), call_(params.call), gradients_(params.gradients), shared_(shared) {}

  DEVICE void run() {
    Queue queue(params_.queue, streams() * ranks());
    for (int ticket = queue.first(); ticket < streams() * ranks(); ticket = queue.take()) {
      Tile& tile = shared_.tiles[tiles_ % kTileRecords];
      __syncwarp();
      if (ptx::elect_one()) tile = tile_of(ticket);
      __syncwarp();
      run_tile(tile, queue);
    }
    shared_.query_ring.fill(
        steps_, 0, [&](int stage) { shared_.steps[stage].cover = Cover::kEmpty; },
        [](int, ptx::Barrier&) {});
  }

 private:
  using Queue = TileQueue<kDeterministic && kWithKeys>;

  DEVICE int ranks() const { return ceil_div(call_.keys(), kBlockKV); }

  DEVICE int streams() const { return call_.batch_size() * call_.key_heads() * params_.splits; }

  DEVICE Tile tile_of(int ticket) const {
    Place place = place_of(ticket, streams(), ranks(), params_.section_width);
    int parts = call_.key_heads() * params_.splits;
    Tile tile;
    tile.batch = place.stream / parts;
    tile.key_head = place.stream % parts / params_.splits;
    tile.first_head = place.stream % parts * params_.heads;
    tile.visibility = Visibility::of(call_, Batch(call_, tile.batch));
    tile.position = place.rank * kBlockKV;
    tile.origin = origin_of(call_.key_lengths, tile.visibility.keys, kBlockKV);
    tile.query_origin = origin_of(call_.query_lengths, tile.visibility.queries, kBlockQ);
    Span seen = tile.visibility.queries_seeing(tile.keys());
    tile.first_block = (seen.begin - tile.query_origin) / kBlockQ;
    tile.blocks =
        seen.empty() ? 0 : ceil_div(seen.end - tile.query_origin, kBlockQ) - tile.first_block;
    tile.goes_up = params_.sweep == Sweep::kDownThenUp && 2 * place.rank >= ranks();
    tile.start = params_.sweep == Sweep::kAround ? tile.first_block % max(tile.blocks, 1) : 0;
    return tile;
  }

  // The position and head of a tile's nth visit. All its heads visit a block in a row.
  struct Visit {
    int position, head;
  };
  DEVICE Visit visit_of(const Tile& tile, u32 index) const {
    int nth = index / params_.heads + tile.start;
    if (nth >= tile.blocks) nth -= tile.blocks;
    return {(tile.first_block + (tile.goes_up ? nth : tile.blocks - 1 - nth)) * kBlockQ,
            tile.first_head + int(index % params_.heads)};
  }

  DEVICE void run_tile(const Tile& tile, Queue& queue) {
    Batch batch(call_, tile.batch);
    BlockWalk walk(tile.blocks * params_.heads, [&](int index) {
      auto [position, head] = visit_of(tile, index);
      int query = tile.query_origin + position;
      return tile.visibility.cover(call_, batch, {head, head + 1}, {query, query + kBlockQ},
                                   tile.keys());
    });

    Block block = walk.next();
    if (!block.exists()) {
      queue.request();
      store_empty(tile, batch);
      return;
    }
    prefetch_tile(tile, batch);
    for (bool is_first = true; block.exists(); is_first = false) {
      Block following = walk.next();
      if (!following.exists()) queue.request();
      auto [position, head] = visit_of(tile, block.index);
      Step step = {batch.at<float>(gradients_.query_sum, head, position / 16), block.cover,
                   !following.exists(), head, tile.query_origin + position};
      if constexpr (kDeterministic && kWithKeys) {
        step.adders = batch.at<u32>(gradients_.adders, head, position / 16);
        step.earlier = earlier_tiles(tile, batch, step);
      }
      load_queries(tile, batch, step, position);
      if (is_first) load_keys(tile, batch);
      load_d_out(batch, step);
      if (is_first && kWithKeys) load_values(tile, batch);
      block = following;
      ++steps_;
    }
    ++tiles_;
  }

  // How many tiles of lower rank visit the step's block.
  DEVICE int earlier_tiles(const Tile& tile, const Batch& batch, const Step& step) const {
    Span queries = {step.first_query, step.first_query + kBlockQ};
    int lowest = (tile.visibility.keys_seen_by(queries).begin - tile.origin) / kBlockKV;
    int own = tile.position / kBlockKV;
    if constexpr (!kHasLookups) return own - lowest;
    int count = 0;
    for (int rank = lowest + lane_index(); rank < own; rank += 32) {
      int key = tile.origin + rank * kBlockKV;
      count += tile.visibility.cover(call_, batch, {step.head, step.head + 1}, queries,
                                     {key, key + kBlockKV}) != Cover::kEmpty;
    }
    return __reduce_add_sync(kAllLanes, count);
  }

  // Their stages come free only just before they are needed.
  DEVICE void prefetch_tile(const Tile& tile, const Batch& batch) const {
    if (!ptx::elect_one()) return;
    KeyTile::prefetch(params_.key_map, tile.key_head, tile.first_key(), batch.map_index(call_.key));
    if constexpr (kWithKeys) {
      ValueTile::prefetch(params_.value_map, tile.key_head, tile.first_key(),
                          batch.map_index(call_.value));
    }
  }

  DEVICE void load_keys(const Tile& tile, const Batch& batch) {
    shared_.key_ring.fill(
        tiles_, KeyTile::kBytes, [&](int stage, ptx::Barrier& full) {
          shared_.keys[stage].load(params_.key_map, 0, tile.key_head, tile.first_key(),
                                   batch.map_index(call_.key), full);
        });
  }

  DEVICE void load_values(const Tile& tile, const Batch& batch) {
    shared_.value_ring.fill(tiles_, ValueTile::kBytes, [&](int, ptx::Barrier& full) {
      shared_.values.get().load(params_.value_map, 0, tile.key_head, tile.first_key(),
                                batch.map_index(call_.value), full);
    });
  }

  DEVICE void load_queries(const Tile& tile, const Batch& batch, const Step& step, int position) {
    shared_.query_ring.fill(
        steps_, QueryTile::kBytes + kStagedBias * ScoreTile::kBytes + sizeof(shared_.stats[0]),
        [&](int stage) { shared_.steps[stage] = step; },
        [&](int stage, ptx::Barrier& full) {
          shared_.queries[stage].load(params_.query_map, 0, step.head, step.first_query,
                       batch.map_index(call_.query), full);
          if constexpr (kStagedBias) {
            shared_.biases.get()[stage].load(params_.bias_map, tile.first_key(),
                                min(step.head, call_.bias.heads - 1), step.first_query,
                                batch.map_index(call_.bias), full);
          }
#pragma unroll
          for (int stat = 0; stat < kStats; ++stat) {
            ptx::load_bytes(ptx::shared_address(shared_.stats[stage][stat]),
                            batch.at<float>(gradients_.row_stats, step.head, stat, position),
                            kBlockQ * sizeof(float), full);
          }
        });
  }

  DEVICE void load_d_out(const Batch& batch, const Step& step) {
    shared_.d_out_ring.fill(steps_, OutTile::kBytes, [&](int stage, ptx::Barrier& full) {
      shared_.d_out[stage].load(params_.d_out_map, 0, step.head, step.first_query,
                                batch.map_index(gradients_.d_out), full);
    });
  }

  // A tile that nothing sees never reaches the consumers.
  DEVICE void store_empty(const Tile& tile, const Batch& batch) const {
    if (params_.splits > 1) return;
    if constexpr (kWithKeys) store_zeros<kHeadDim>(gradients_.d_key, tile, batch);
    if constexpr (kWithValues) store_zeros<kValueDim>(gradients_.d_value, tile, batch);
  }

  template <int kColumns>
  DEVICE void store_zeros(const Tensor& gradient, const Tile& tile, const Batch& batch) const {
    constexpr int kChunks = kColumns / 8;
    Element* head = batch.at<Element>(gradient, tile.key_head);
#pragma unroll 1
    for (int i = lane_index(); i < kBlockKV * kChunks; i += 32) {
      int key = token_at(tile.position + i / kChunks, tile.origin, ranks() * kBlockKV);
      if (key < call_.keys()) {
        reinterpret_cast<uint4*>(head + key * gradient.row_stride)[i % kChunks] =
            make_uint4(0, 0, 0, 0);
      }
    }
  }

  const Params& params_;
  const Call& call_;
  const Gradients& gradients_;
  Shared& shared_;
  u32 tiles_ = 0, steps_ = 0;
};

}  // namespace sdpa
