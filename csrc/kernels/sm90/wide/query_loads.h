// The producer's loads where a wide kernel's CTAs own tiles of queries.
#pragma once

#include "sm90/query_walk.h"

namespace sdpa {

struct Held {
  [[no_unique_address]] Optional<OutTile, kBackward> d_out;
  QueryTile queries;

  DEVICE void clear_unused() { queries.clear({kUsedRows, kBlockQ}, threadIdx.x, kThreads); }
};

struct StepData {
  Step step;
};

}  // namespace sdpa

#include "sm90/wide/cta.h"

namespace sdpa {

template <class Params>
class QueryLoads {
 public:
  static constexpr int kHeldBytes =
      (QueryTile::kSlabs + kBackward * OutTile::kSlabs) * kUsedRows * kRowBytes;

  DEVICE QueryLoads(const Params& params, Shared& shared)
      : params_(params), shared_(shared), loader_(params, shared.key_loads) {}

  DEVICE void held(const Tile& tile, ptx::Barrier& full) {
    int row = tile.row_of(tile.queries.begin);
    shared_.held.queries.load(params_.query_map, 0, tile.first_head, row,
                              tile.batch.map_index(params_.call.query), full);
    if constexpr (kBackward) {
      shared_.held.d_out.get().load(params_.d_out_map, 0, tile.first_head, row,
                                    tile.batch.map_index(params_.gradients.d_out), full);
    }
  }

  DEVICE void step(const Tile& tile, Block block, bool is_last, u32 nth) {
    int first = key_of(params_.call, tile, block.index);
    Step step = {first, cover_of_loaded(params_.call, tile, first, block.cover), is_last};
    shared_.step_pipeline.fill(
        nth, 0, [&](int stage) { shared_.steps[stage].step = step; }, [](int, ptx::Barrier&) {});
  }

  DEVICE void parts(const Tile& tile, Block block) {
    KeyBlock keys = KeyBlock::of(tile, key_of(params_.call, tile, block.index));
    stream<false, kLatent, parts_in(kHeadDim)>(keys);
    if constexpr (kBackward) stream<true, false, parts_in(kValueDim)>(keys);
    if constexpr (!kLatent) stream<!kBackward, true, kSumRuns>(keys);
  }

  DEVICE void close() { loader_.close(); }

 private:
  template <bool kOfValues, bool kSummed, int kParts>
  DEVICE void stream(const KeyBlock& keys) {
    for_rolled<kParts>([&](int i) {
      loader_.template load<kOfValues, kSummed>(
          shared_.products.ring, item_, shared_.parts[item_ % kStages], keys,
          kSummed && !kLatent ? sum_column(i) : kPartColumns * i, [](int) {});
      ++item_;
    });
  }

  const Params& params_;
  Shared& shared_;
  KeyLoader<Params> loader_;
  u32 item_ = 0;
};

DEVICE ScoreSite<false> site_of(const Call& call, const Steps& steps) {
  const Tile& tile = steps.tile();
  return {call, tile.batch, tile.fragment(own_strip(), steps.data().step.first_key)};
}

}  // namespace sdpa
