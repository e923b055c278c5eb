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
    int streams = call_.batch_size() * call_.key_heads() * params_.splits;
    int count = streams * ranks();
    Queue queue(params_.queue, count);
    for (int ticket = queue.first(); ticket < count; ticket = queue.take()) {
      Place place = place_of(ticket, streams, ranks(), params_.section_width);
      int key_head = place.stream / params_.splits % call_.key_heads();
      int batch = place.stream / params_.splits / call_.key_heads();
      Visibility visibility = Visibility::of(call_, Batch(call_, batch));
      int origin = origin_of(call_.key_lengths, visibility.keys, kBlockKV);
      int heads = call_.group() / params_.splits;
      int first_head = key_head * call_.group() + place.stream % params_.splits * heads;
      run_tile({visibility, batch, key_head, place.rank * kBlockKV, origin},
               {first_head, first_head + heads}, queue);
    }
    shared_.query_ring.fill(
        query_cursor_, 0, [&](int stage) { shared_.steps[stage].cover = Cover::kEmpty; },
        [](int, ptx::Barrier&) {});
  }

 private:
  using Queue = TileQueue<kDeterministic && kWithKeys>;

  DEVICE int ranks() const { return ceil_div(call_.keys(), kBlockKV); }

  DEVICE void run_tile(const Tile& tile, Span heads, Queue& queue) {
    Batch batch(call_, tile.batch);
    Span keys = {tile.first_key(), tile.first_key() + kBlockKV};
    Span seen = tile.visibility.queries_seeing(keys);
    int origin = origin_of(call_.query_lengths, tile.visibility.queries, kBlockQ);
    int first = (seen.begin - origin) / kBlockQ;
    int blocks = seen.empty() ? 0 : ceil_div(seen.end - origin, kBlockQ) - first;
    bool up = params_.sweep == Sweep::kDownThenUp && 2 * tile.position >= call_.keys();
    int turn = params_.sweep == Sweep::kAround && blocks ? first % blocks : 0;

    auto position_at = [&](int index) {
      int nth = index / heads.size() + turn;
      if (nth >= blocks) nth -= blocks;
      return (first + (up ? nth : blocks - 1 - nth)) * kBlockQ;
    };
    auto head_at = [&](int index) { return heads.begin + index % heads.size(); };
    BlockWalk walk(blocks * heads.size(), [&](int index) {
      int query = origin + position_at(index), head = head_at(index);
      return tile.visibility.cover(call_, batch, {head, head + 1}, {query, query + kBlockQ}, keys);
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
      int position = position_at(block.index), head = head_at(block.index);
      Step step = {batch.at<float>(gradients_.query_sum, head, position / 16), block.cover,
                   !following.exists(), head, origin + position};
      if constexpr (kDeterministic && kWithKeys) {
        step.adders = batch.at<u32>(gradients_.adders, head, position / 16);
        step.earlier = earlier_tiles(tile, batch, step);
      }
      load_queries(tile, batch, step, position);
      if (is_first) load_keys(tile, batch);
      load_d_out(batch, step);
      if (is_first && kWithKeys) load_values(tile, batch);
      block = following;
    }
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
        key_cursor_, KeyTile::kBytes, [&](int) { shared_.tiles[tiles_ % kTileRecords] = tile; },
        [&](int stage, ptx::Barrier& full) {
          shared_.keys[stage].load(params_.key_map, 0, tile.key_head, tile.first_key(),
                                   batch.map_index(call_.key), full);
        });
    ++tiles_;
  }

  DEVICE void load_values(const Tile& tile, const Batch& batch) {
    shared_.value_ring.fill(value_cursor_, ValueTile::kBytes, [&](int, ptx::Barrier& full) {
      shared_.values.get().load(params_.value_map, 0, tile.key_head, tile.first_key(),
                                batch.map_index(call_.value), full);
    });
  }

  DEVICE void load_queries(const Tile& tile, const Batch& batch, const Step& step, int position) {
    shared_.query_ring.fill(
        query_cursor_, QueryTile::kBytes + kStagedBias * ScoreTile::kBytes + sizeof(shared_.stats[0]),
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
    shared_.d_out_ring.fill(d_out_cursor_, OutTile::kBytes, [&](int stage, ptx::Barrier& full) {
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
  Cursor<kKeyStages> key_cursor_;
  Cursor<1> value_cursor_;
  Cursor<kStages> query_cursor_, d_out_cursor_;
  u32 tiles_ = 0;
};

}  // namespace sdpa
