// A CTA of a kernel that finds dK and dV: backward.cu and paired_backward.cu.
#pragma once

#include "common/capture_sums.h"
#include "sm90/dq_sender.h"
#include "sm90/key_loads.h"
#include "sm90/producer.h"
#include "sm90/staged_bias.h"

namespace sdpa {

// A consumer warpgroup's place in the stream of tiles and steps. Its scores are transposed, keys by
// queries, so that P and dS feed dV and dK straight from registers.
template <class C, bool kFarRows>
class KeyConsumer {
 public:
  DEVICE KeyConsumer(const typename C::Params& params, KeyShared<C>& shared)
      : params_(params), call_(params.call), shared_(shared) {}

 protected:
  using Tile = KeyTile<C::kBlockKV>;
  static constexpr int kScores = C::kBlockQ / 2;
  static constexpr bool kAddsStats = C::kFoldsStats && !kFarRows;
  static constexpr Stat kFirstStat = kHugeLogits ? kShift : kOffset;

  // The first of the warp's 16 keys in the tile.
  static DEVICE int strip() { return kIsPaired<C> ? own_strip() : consumer_strip(); }

  DEVICE const Tile& tile() const { return shared_.tile(tile_); }
  DEVICE const QueryStep& step() const { return shared_.step(step_); }
  DEVICE const auto& keys(u32 tile) const { return shared_.keys[tile % C::kKeyStages]; }
  DEVICE const auto& queries() const { return shared_.queries[step_ % C::kStages]; }
  DEVICE const auto& d_out() const { return shared_.d_out[step_ % C::kStages]; }
  DEVICE const auto& step_stats() const { return shared_.stats[step_ % C::kStages]; }
  DEVICE Batch batch() const { return Batch(call_, tile().batch); }
  DEVICE auto site() const { return KeyWalk<C>::site(call_, tile(), step(), strip()); }

  DEVICE void await_step() {
    shared_.query_pipeline.wait(step_);
    cover_ = step().cover;
    is_last_ = step().is_last;
  }

  DEVICE bool has_step() const { return warp_any(cover_ != Cover::kEmpty); }

  // Waits for S, which kPending matmuls follow, and makes P of it. `meanwhile()` may read on.
  template <int kPending>
  DEVICE void find_probabilities(float (&scores)[kScores], auto& gradient, auto meanwhile) {
    bool partial = warp_any(cover_ != Cover::kFull);
    Bits<kScores> visible;
    if (partial)
      visible =
          tile().visibility.template visible<kScores>(call_, batch(), site().fragment, cover_);
    gradient.draw_dropout(site());

    finish_matmuls<kPending>(scores);
    gradient.to_probabilities(scores, Scores::of(call_, batch()), site(),
                              bias_at<C::kStagesBias>(site(), tile().visibility, shared_.biases,
                                                      step_ % C::kStages, strip()),
                              stats());
    meanwhile();
    // This branch also keeps ptxas from moving the exponentials below the wait for the next matmul,
    // which they are meant to overlap.
    if (partial) visible.fill_unset(scores, 0);
  }

  // Turns dP into dS, in place and packed.
  DEVICE void differentiate(auto& ds, float (&dp)[kScores], const float (&p)[kScores],
                            const auto& gradient) {
    gradient.to_gradients(dp, p, call_, stats(), tile().gain);
    pack_words(ds, dp);
    // The planner asks for this only where dS is the cotangent of the score_mod's result, and the
    // captures' gradients do not depend on the score.
    if constexpr (C::kAddsToCaptures) {
      capture_sums_.add(
          call_, params_.capture_sums, batch(), site().fragment, dp, [](int) { return 0.f; },
          tile().gain);
    }
  }

  DEVICE void flush_captures() {
    if constexpr (C::kAddsToCaptures)
      capture_sums_.flush(params_.capture_sums, batch(), tile().gain);
  }

  // Shared memory answers slowly while matmuls run. So where there are registers to spare, the
  // first stat that P needs, and later delta, are read before the wait for their matmul.
  DEVICE void read_ahead(Stat which) {
    if constexpr (!kReadsAhead) return;
#pragma unroll
    for (int slot = 0; slot < kScores / 2; ++slot) {
      ahead_[slot] = step_stats().plain.of_slot(which, slot);
    }
  }

  const typename C::Params& params_;
  const Call& call_;
  KeyShared<C>& shared_;
  u32 tile_ = 0, step_ = 0;
  Cover cover_;
  int is_last_;

 private:
  static constexpr bool kReadsAhead = C::kReadAhead && !kFarRows;

  DEVICE auto stats() const {
    return [this](Stat which, int i) {
      if (kAddsStats) return 0.f;
      if (kReadsAhead && (which == kFirstStat || which == kDelta)) return ahead_[slot_of(i)];
      return step_stats().plain.of_slot(which, slot_of(i));
    };
  }

  float ahead_[kScores / 2];
  CaptureSums<C> capture_sums_;
};

// `consume(shared, group, far)` is a consumer warpgroup's work. `far` is a Flag for has_far_rows.
template <class C>
DEVICE void run_key_cta(const typename C::Params& params, auto consume) {
  using Walk = KeyWalk<C>;
  auto& shared = shared_memory<KeyShared<C>>();
  shared.init();
  run_roles<kKeyConsumers, C::kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          produce(shared, JudgedBlocks<Walk>{params}, KeyLoads<C>(params, shared));
        } else if (warp == 3) {
          shared.feed.template run<C::kOrdersDq || C::kClearsAhead>(
              params.tile_queue, Walk::tickets(params),
              [&](auto& tile, int ticket) {
                describe_and_prefetch<C>(params, shared, tile, ticket);
              },
              [&](const auto& tile) {
                if constexpr (C::kClearsAhead) clear_ahead(params, tile);
              });
        } else if constexpr (C::kFusedDq) {
          warp == 1 ? DqSender<C, 0>(params, shared).run() : DqSender<C, 1>(params, shared).run();
        }
      },
      [&](int group) {
        with_far_rows(has_far_rows(params.call, params.gradients),
                      [&](auto far) { consume(shared, group, far); });
      });
}

}  // namespace sdpa
