// The backward pass on Hopper (FlashAttention-3). A CTA owns a tile of keys, 64 for each consumer
// warpgroup, and visits every block of queries that sees it, for all the query heads of its group.
//
// Scores are computed transposed, keys by queries, so that P and dS feed
// dV and dK straight from registers.
#include "common/capture_sums.h"
#include "sm90/dq_sender.h"
#include "sm90/key_loads.h"
#include "sm90/producer.h"
#include "sm90/staged_bias.h"

namespace sdpa {

using Walk = KeyWalk<Config>;
using Tile = Walk::Tile;
using Shared = KeyShared<Config>;

template <bool kFarRows>
class Consumer {
 public:
  DEVICE Consumer(const Params& params, Shared& shared, int group)
      : params_(params),
        call_(params.call),
        shared_(shared),
        group_(group),
        ping_pong_(group),
        dq_(shared, group) {}

  DEVICE void run() {
    await_step();
    if constexpr (Config::kFusedDq) dq_.open();
    while (warp_any(cover_ != Cover::kEmpty)) {
      shared_.key_pipeline.wait(tile_);
      held_keys_.read(keys(tile_));
      if constexpr (Config::kWithDk) {
        shared_.value_pipeline.wait(tile_);
        held_values_.read(*shared_.values);
      }
      for (bool accumulate = false; !run_step(accumulate);) accumulate = true;
      store(tile());
      ++tile_;
    }
    if constexpr (Config::kFusedDq) {
      if (step_ > 0) {
        dq_.start(step_ - 1, keys(tile_ - 1));
        dq_.finish<0>(call_, step_ - 1);
        ptx::fence_async_shared();
        dq_.hand_in(step_ - 1);
      }
    }
    ping_pong_.close();
    if constexpr (Config::kStagesDk || Config::kStagesDv) finish_staged_stores();
  }

 private:
  DEVICE const Tile& tile() const { return shared_.tile(tile_); }
  DEVICE const QueryStep& step() const { return shared_.step(step_); }
  DEVICE const auto& keys(u32 tile) const { return shared_.keys[tile % Config::kKeyStages]; }
  DEVICE const auto& queries() const { return shared_.queries[step_ % Config::kStages]; }
  DEVICE const auto& d_out() const { return shared_.d_out[step_ % Config::kStages]; }
  DEVICE const auto& step_stats() const { return shared_.stats[step_ % Config::kStages]; }
  DEVICE Batch batch() const { return Batch(call_, tile().batch); }

  DEVICE void await_step() {
    shared_.query_pipeline.wait(step_);
    cover_ = step().cover;
    is_last_ = step().is_last;
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    read_ahead(kFirstStat);
    ping_pong_.take();
    start_with_stat<kHeadDim>(scores_, held_keys_, keys(tile_), queries(), offsets_);
    if constexpr (kDOutApart<Config>) shared_.d_out_pipeline.wait(step_);
    if constexpr (Config::kWithDk) {
      start_with_stat<kValueDim>(dp_, held_values_, *shared_.values, d_out(), deltas_);
    }
    ping_pong_.pass();
    bool is_last = warp_any(is_last_);
    find_probabilities();
    if (!Config::kFusedDq && is_last) shared_.key_pipeline.release(tile_);

    if constexpr (Config::kWithDk) {
      finish_matmuls<0>(dp_);
      if (is_last) shared_.value_pipeline.release(tile_);
      if constexpr (!Config::kWithDv) shared_.d_out_pipeline.release(step_);
      differentiate();
    } else {
      shared_.query_pipeline.release(step_);
    }
    if constexpr (Config::kWithDv) pack_p();

    if constexpr (!Config::kFusedDq) {
      // In this order the packed P can take the registers of dP.
      if constexpr (Config::kWithDk) start_dk(accumulate);
      if constexpr (Config::kWithDv) start_dv(accumulate);
      finish_step();
    } else if (step_ > 0) {
      add_all<true>(accumulate);
    } else {
      add_all<false>(accumulate);
    }
    return is_last;
  }

  // Starts S or dP: this warpgroup's rows of `own` times the step's `block`.
  template <int kTerms, int kCount, class Held, class Own, class Block, class Adder>
  DEVICE void start_with_stat(float (&result)[kCount], Held& held, const Own& own,
                              const Block& block, Adder& stat) {
    if constexpr (kAddsStats) stat.pin();
    start_matmul<kTerms, !kAddsStats>(result, held, own.rows_from(64 * group_), block.rows_from(0));
    if constexpr (kAddsStats) {
      stat.add(result, step_stats().terms, shared_.pickers);
      ptx::wgmma_commit();
    }
  }

  // Finds this step's dK and dV, and the previous step's dQ.
  template <bool kAnyBefore>
  DEVICE void add_all(bool accumulate) {
    if constexpr (kAnyBefore) dq_.start(step_ - 1, keys(accumulate ? tile_ : tile_ - 1));
    start_dv(accumulate);
    dq_.write_ds(step_, ds_);
    if constexpr (kAnyBefore) dq_.finish<1>(call_, step_ - 1);
    start_dk(accumulate);
    // Fences are slow, so this one comes after the last matmul has started.
    ptx::fence_async_shared();
    if constexpr (kAnyBefore) {
      dq_.hand_in(step_ - 1);
      if (!accumulate) shared_.key_pipeline.release(tile_ - 1);
    }
    shared_.ds_pipeline.hand_in(step_);
    finish_step();
  }

  DEVICE void start_dv(bool accumulate) {
    start_matmul(dv_, p_, d_out().columns_from(0), accumulate);
  }

  DEVICE void start_dk(bool accumulate) {
    start_matmul(dk_, ds_, queries().columns_from(0), accumulate);
  }

  DEVICE void finish_step() {
    ptx::wgmma_wait<0>();
    if constexpr (Config::kWithDk) {
      ptx::pin(dk_), ptx::pin(ds_);
      shared_.query_pipeline.release(step_);
    }
    if constexpr (Config::kWithDv) {
      ptx::pin(dv_), ptx::pin(p_);
      if constexpr (kDOutApart<Config>) shared_.d_out_pipeline.release(step_);
    }
    ++step_;
    await_step();
  }

  DEVICE void find_probabilities() {
    bool partial = warp_any(cover_ != Cover::kFull);
    Bits<kScores> visible;
    if (partial)
      visible =
          tile().visibility.template visible<kScores>(call_, batch(), site().fragment, cover_);
    gradient_.draw_dropout(site());

    finish_matmuls<Config::kWithDk>(scores_);
    gradient_.to_probabilities(
        scores_, Scores::of(call_, batch()), site(),
        bias_at<Config::kStagesBias>(site(), tile().visibility, shared_.biases,
                                     step_ % Config::kStages),
        stats());
    if constexpr (Config::kWithDk) read_ahead(kDelta);
    // This branch also keeps ptxas from moving the exponentials below the wait for the next matmul,
    // which they are meant to overlap.
    if (partial) visible.fill_unset(scores_, 0);
  }

  DEVICE void pack_p() {
    gradient_.drop(scores_);
    pack_words(p_, scores_);
  }

  DEVICE void differentiate() {
    gradient_.to_gradients(dp_, scores_, call_, stats(), tile().gain);
    pack_words(ds_, dp_);
    // The planner asks for this only where dS is the cotangent of the score_mod's result, and the
    // captures' gradients do not depend on the score.
    if constexpr (Config::kAddsToCaptures) {
      capture_sums_.add(
          call_, params_.capture_sums, batch(), site().fragment, dp_, [](int) { return 0.f; },
          tile().gain);
    }
  }

  DEVICE void store(const Tile& tile) {
    if constexpr (Config::kAddsToCaptures)
      capture_sums_.flush(params_.capture_sums, batch(), tile.gain);
    if constexpr (Config::kWithDv)
      store<false, Config::kStagesDv>(tile, dv_, shared_.dv, params_.d_value_map);
    if constexpr (Config::kWithDk)
      store<true, Config::kStagesDk>(tile, dk_, shared_.dk, params_.d_key_map);
  }

  template <bool kOfKeys, bool kIsStaged, int kCount, class Staged>
  DEVICE void store(const Tile& tile, const float (&values)[kCount], Staged* staged,
                    const TensorMap& map) {
    int row = tile.position + consumer_strip();
    if constexpr (kIsStaged) {
      float factor = key_gradient_factor<kOfKeys>(call_, tile);
      staged->template store<Config::kStagesDk && Config::kStagesDv>(
          values, {factor, factor}, map, tile.key_head, row, tile.batch);
    } else if (is_split(tile)) {
      add_key_gradient<kOfKeys>(params_, tile, consumer_strip(), values);
    } else if (Config::kStagesInDq && dq_.can_lend(step_ - 1)) {
      float factor = key_gradient_factor<kOfKeys>(call_, tile);
      strip_in_dq<kOfKeys>().store(values, {factor, factor}, map, tile.key_head, row, tile.batch);
    } else {
      store_key_gradient<kOfKeys>(params_, tile, consumer_strip(), values);
    }
  }

  // dK lies beside dV where both fit, and otherwise waits for it to leave.
  template <bool kOfKeys>
  DEVICE auto& strip_in_dq() {
    using Strip = StagedStrip<MatmulElement, kOfKeys ? kHeadDim : kValueDim>;
    constexpr bool kBothFit = kHeadDim == 64;
    u8* room = dq_.lend(step_ - 1);
    if constexpr (kOfKeys && !kBothFit) await_staged_reads();
    return *reinterpret_cast<Strip*>(room + (kOfKeys && kBothFit ? sizeof(Strip) : 0));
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

  DEVICE auto stats() const {
    return [this](Stat which, int i) {
      if (kAddsStats) return 0.f;
      if (kReadsAhead && (which == kFirstStat || which == kDelta)) return ahead_[slot_of(i)];
      return step_stats().plain.of_slot(which, slot_of(i));
    };
  }

  DEVICE auto site() const { return Walk::site(call_, tile(), step(), consumer_strip()); }

  static constexpr bool kReadsAhead = Config::kReadAhead && !kFarRows;
  static constexpr bool kAddsStats = Config::kFoldsStats && !kFarRows;
  static constexpr Stat kFirstStat = kHugeLogits ? kShift : kOffset;
  static constexpr int kScores = Config::kBlockQ / 2;

  const Params& params_;
  const Call& call_;
  Shared& shared_;
  int group_;
  u32 tile_ = 0, step_ = 0;
  Cover cover_;
  int is_last_;
  float ahead_[kScores / 2];
  PingPong<Config::kPingPong ? kKeyConsumers : 1> ping_pong_;
  HeldColumns<kFarRows ? 0 : Config::kHeldColumns> held_keys_;
  HeldColumns<kFarRows ? 0 : Config::kHeldValueColumns> held_values_;
  StatAdder<kOffset, Config::kHoldsPickers> offsets_;
  StatAdder<kDelta, Config::kHoldsPickers> deltas_;
  FusedDq<Config> dq_;
  CaptureSums<Config> capture_sums_;
  ScoreGradient<kScores, Config::kWithDv ? Wanted::kProductsAndP : Wanted::kProducts, kFarRows>
      gradient_;
  float scores_[kScores], dp_[kScores];
  u32 p_[kFloatParts * kScores / 2], ds_[kFloatParts * kScores / 2];
  float dk_[round_up(kHeadDim, 16) / 2], dv_[round_up(kValueDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  shared.init();
  run_roles<kKeyConsumers, Config::kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) {
          produce(shared, JudgedBlocks<Walk>{params}, KeyLoads<Config>(params, shared));
        } else if (warp == 3) {
          shared.feed.run<Config::kOrdersDq || Config::kClearsAhead>(
              params.tile_queue, Walk::tickets(params),
              [&](Tile& tile, int ticket) {
                describe_and_prefetch<Config>(params, shared, tile, ticket);
              },
              [&](const Tile& tile) {
                if constexpr (Config::kClearsAhead) clear_ahead(params, tile);
              });
        } else if constexpr (Config::kFusedDq) {
          warp == 1 ? DqSender<Config, 0>(params, shared).run()
                    : DqSender<Config, 1>(params, shared).run();
        }
      },
      [&](int group) {
        with_far_rows(has_far_rows(params.call, params.gradients), [&](auto far) {
          Consumer<decltype(far)::kIsSet>(params, shared, group).run();
        });
      });
}
