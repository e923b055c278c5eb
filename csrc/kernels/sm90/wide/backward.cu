// dK or dV for head dims above 256. A CTA owns a tile of keys, and its scores are transposed.
#include "sm90/key_walk.h"

namespace sdpa {

static_assert(kWithDk != kWithDv);

struct Held {
  [[no_unique_address]] Optional<ValueTile, kWithDk> values;
  KeyTile keys;

  DEVICE void clear_unused() {}
};

struct StepData {
  BlockStats<kBlockQ> stats;
  Step step;
};

}  // namespace sdpa

#include "sm90/wide/cta.h"

namespace sdpa {

class Loads {
 public:
  static constexpr int kHeldBytes = KeyTile::kBytes + kWithDk * ValueTile::kBytes;

  DEVICE Loads(const Params& params, Shared& shared)
      : params_(params), call_(params.call), shared_(shared) {}

  DEVICE void held(const Tile& tile, ptx::Barrier& full) {
    Batch batch(call_, tile.batch);
    shared_.held.keys.load(params_.key_map, 0, tile.key_head, tile.first_key(),
                           batch.map_index(call_.key), full);
    if constexpr (kWithDk) {
      shared_.held.values.get().load(params_.value_map, 0, tile.key_head, tile.first_key(),
                                     batch.map_index(call_.value), full);
    }
  }

  DEVICE void step(const Tile& tile, Block block, bool is_last, u32 nth) {
    Visit visit = visit_of(params_, tile, block.index);
    Step step = {block.cover, is_last, 0, visit.head, tile.query_origin + visit.position};
    shared_.step_pipeline.fill(
        nth, sizeof(BlockStats<kBlockQ>), [&](int stage) { shared_.steps[stage].step = step; },
        [&](int stage, ptx::Barrier& full) {
          StatSource(params_.gradients.row_stats)
              .load(params_, &shared_.steps[stage].stats, tile, step, full);
        });
  }

  DEVICE void parts(const Tile& tile, Block block) {
    Visit visit = visit_of(params_, tile, block.index);
    stream<true, false, parts_in(kHeadDim)>(tile, visit);
    if constexpr (kWithDk) stream<false, false, parts_in(kValueDim)>(tile, visit);
    stream<kWithDk, true, kSumRuns>(tile, visit);
  }

  DEVICE void close() {}

 private:
  template <bool kOfQueries, bool kSummed, int kParts>
  DEVICE void stream(const Tile& tile, Visit visit) {
    const Tensor& array = kOfQueries ? call_.query : params_.gradients.d_out;
    int entry = Batch(call_, tile.batch).map_index(array);
    for_rolled<kParts>([&](int i) {
      shared_.products.ring.fill(item_++, Part::kBytes, [&](int stage, ptx::Barrier& full) {
        shared_.parts[stage].load(kOfQueries ? params_.query_map : params_.d_out_map,
                                  kSummed ? sum_column(i) : kPartColumns * i, visit.head,
                                  tile.query_origin + visit.position, entry, full);
      });
    });
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  u32 item_ = 0;
};

template <class OwnSum>
DEVICE void store(const Params& params, const Tile& tile, const OwnSum& sum) {
  store_key_gradient<kWithDk, OwnSum::kFirstColumn>(params, tile, own_strip(), sum.values);
}

template <bool kFarRows>
DEVICE void lead(const Params& params, Shared& shared, Leader& leader) {
  const Call& call = params.call;
  for (Steps steps(shared); steps.next_tile(); steps.end_tile()) {
    do {
      const Tile& tile = steps.tile();
      auto site = [&] { return site_of(call, tile, steps.data().step, own_strip()); };
      auto stats = [&](Stat which, int i) { return steps.data().stats.of_slot(which, slot_of(i)); };
      ScoreGradient<kScores, kWithDk ? Wanted::kProducts : Wanted::kProductsAndP, kFarRows>
          gradient;
      float scores[kScores];
      Bits<kScores> visible;
      leader.multiply<kHeadDim>(scores, shared.held.keys, [&] {
        if (steps.is_partial) {
          visible = tile.visibility.template visible<kScores>(call, site().batch, site().fragment,
                                                              steps.data().step.cover);
        }
        gradient.draw_dropout(site());
      });
      auto weigh = [&] {
        gradient.to_probabilities(scores, Scores::of(call, site().batch), site(),
                                  BiasReader(site(), tile.visibility), stats);
        if (steps.is_partial) visible.fill_unset(scores, 0);
      };
      u32 weights[kScores / 2];
      if constexpr (kWithDk) {
        float dp[kScores];
        leader.multiply<kValueDim>(dp, shared.held.values.get(), weigh);
        steps.release_held();
        gradient.to_gradients(dp, scores, call, stats, tile.gain);
        pack_values<QElement>(weights, dp);
      } else {
        steps.release_held();
        weigh();
        gradient.drop(scores);
        pack_values<QElement>(weights, scores);
      }
      steps.release_data();
      leader.add(weights, steps.is_first, steps.is_last);
    } while (steps.next_step());
    store(params, steps.tile(), leader.sum);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_cta<Loads>(
      params,
      [&](Shared& shared, Leader& leader) {
        with_far_rows(has_far_rows(params.call, params.gradients),
                      [&](auto far) { lead<decltype(far)::kIsSet>(params, shared, leader); });
      },
      [&](const Tile& tile, auto& sum, auto&) { store(params, tile, sum); });
}
