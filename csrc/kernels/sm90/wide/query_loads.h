// The producer's loads where a wide kernel's CTAs own tiles of queries.
#pragma once

#include "sm90/block_loader.h"
#include "sm90/gathered_queries.h"
#include "sm90/query_inputs.h"
#include "sm90/query_walk.h"
#include "sm90/wide/cta.h"

namespace sdpa {

struct KeyStepData {
  KeyStep step;

  DEVICE int first_key() const { return step.first_key; }
};

template <class C>
struct WideQueryRecords : WideRecords<C, typename QueryWalk<C>::Tile, KeyStepData> {
  typename BlockLoader<C>::Records copiers;

  DEVICE void init() {
    WideQueryRecords::WideRecords::init();
    if constexpr (!kLoadsBoxes<C>) copiers.init();
  }
};

// What the `Loads` of sm90/wide/cta.h do for a tile's own rows.
template <class C, class Inputs, class Records>
class WideRowLoads {
 public:
  using Params = typename C::Params;
  using Walk = QueryWalk<C>;
  using Tile = typename Walk::Tile;
  using Shared = typename C::template SharedMemory<Records>;

  DEVICE WideRowLoads(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  static DEVICE void clear_unused(const Params& params, Shared& shared) {
    Rows::template clear_unused<1, C::kThreads>(params, shared);
  }

  static DEVICE void describe(const Params& params, Shared& shared, Tile& tile, int ticket) {
    Walk::describe(params, tile, ticket);
    Rows::prefetch(params, shared, tile);
  }

  DEVICE void store_empty(const Tile& tile) const { Inputs::store_empty(params_, tile); }

 protected:
  using Rows = QueryRows<Inputs, Tile>;

  DEVICE void load_rows(const Tile& tile, u32 nth) {
    if constexpr (C::kReadsPrefixes) {
      return gather_queries(params_.call, tile, shared_.held_pipeline, nth, *shared_.queries);
    }
    shared_.held_pipeline.fill(nth, Rows::bytes(params_, shared_), [&](int, ptx::Barrier& full) {
      Rows::load(params_, shared_, tile, tile.batch, 0, full);
    });
  }

  const Params& params_;
  Shared& shared_;
};

// The `Loads` of sm90/wide/cta.h. The Inputs (sm90/query_inputs.h) also have
// `stream_block(loads, keys)`, which calls `stream` for each use of a block.
template <class C, class Inputs>
class WideQueryLoads : public WideRowLoads<C, Inputs, WideQueryRecords<C>> {
  using Base = WideRowLoads<C, Inputs, WideQueryRecords<C>>;
  using Base::params_, Base::shared_;

 public:
  using typename Base::Params, typename Base::Shared, typename Base::Tile, typename Base::Walk;

  DEVICE WideQueryLoads(const Params& params, Shared& shared)
      : Base(params, shared), loader_(params, shared.copiers) {}

  static DEVICE void copy(const Params& params, Shared& shared, int copier) {
    if constexpr (!kLoadsBoxes<C>)
      run_copier(params, shared.copiers, copier, shared.parts, shared.parts);
  }

  DEVICE void begin_tile(const Tile& tile, u32 nth) { this->load_rows(tile, nth); }

  DEVICE void step(const Tile& tile, u32, Block block, bool, bool is_last) {
    int first_key = Walk::first_key(params_.call, tile, block.index);
    BlockPages pages = loader_.look_up(tile, first_key, block.cover);
    KeyStep step = {first_key, pages.cover, is_last};
    page_ = pages.own;
    shared_.step_pipeline.fill(
        steps_++, 0, [&](int stage) { shared_.steps[stage].step = step; },
        [](int, ptx::Barrier&) {});
    Inputs::stream_block(*this, KeyBlock::of(tile, first_key));
  }

  DEVICE void close() {
    shared_.close(steps_);
    loader_.close();
  }

  // Loads kParts parts of the block's keys or values. kSummed is whether they go into the sum.
  template <bool kOfValues, bool kSummed, int kParts>
  DEVICE void stream(const KeyBlock& keys) {
    for_rolled<kParts>([&](int i) {
      loader_.template load<kOfValues, kSummed>(
          shared_.products.ring, item_, shared_.parts[item_ % C::kStages], keys, page_,
          Parts<C>::template column<(kSummed && !C::kLatent)>(i), [](int) {});
      ++item_;
    });
  }

 private:
  BlockLoader<C> loader_;
  u32 steps_ = 0, item_ = 0;
  int page_;
};

// Where the leader's scores of the current step lie.
DEVICE auto site_of(const Call& call, const auto& steps) {
  return steps.tile().site(call, own_strip(), steps.data().first_key());
}

}  // namespace sdpa
