// The backward pass on Hopper (FlashAttention-3). A CTA owns a tile of keys, 64 for each consumer
// warpgroup, and visits every block of queries that sees it, for all the query heads of its group.
#include "sm90/key_cta.h"

namespace sdpa {

template <bool kFarRows>
class Consumer : KeyConsumer<Config, kFarRows> {
  using Base = KeyConsumer<Config, kFarRows>;
  using Base::kScores, Base::kAddsStats, Base::tile, Base::keys, Base::queries, Base::d_out;
  using Base::params_, Base::call_, Base::shared_, Base::tile_, Base::step_;
  using typename Base::Tile;
  static_assert(!Config::kAlternatesGradients || (Config::kFusedDq && !Config::kAlternatesScores));

 public:
  DEVICE Consumer(const Params& params, KeyShared<Config>& shared, int group)
      : Base(params, shared), group_(group), ping_pong_(group), dq_(shared, group) {}

  DEVICE void run() {
    this->await_step();
    if constexpr (Config::kFusedDq) dq_.open();
    while (this->has_step()) {
      shared_.key_pipeline.wait(tile_);
      held_keys_.read(keys(tile_));
      shared_.value_pipeline.wait(tile_);
      held_values_.read(*shared_.values);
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
  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    this->read_ahead(Base::kFirstStat);
    if constexpr (Config::kAlternatesScores) ping_pong_.take();
    start_with_stat<kHeadDim>(scores_, held_keys_, keys(tile_), queries(), offsets_);
    start_with_stat<kValueDim>(dp_, held_values_, *shared_.values, d_out(), deltas_);
    if constexpr (Config::kAlternatesScores) ping_pong_.pass();
    bool is_last = warp_any(this->is_last_);
    this->template find_probabilities<1>(scores_, gradient_, [&] { this->read_ahead(kDelta); });
    if (!Config::kFusedDq && is_last) shared_.key_pipeline.release(tile_);

    finish_matmuls<0>(dp_);
    if (is_last) shared_.value_pipeline.release(tile_);
    this->differentiate(ds_, dp_, scores_, gradient_);
    gradient_.drop(scores_);
    pack_words(p_, scores_);

    if constexpr (Config::kAlternatesGradients) ping_pong_.take();
    if constexpr (!Config::kFusedDq) {
      // In this order the packed P can take the registers of dP.
      start_dk(accumulate);
      start_dv(accumulate);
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
      stat.add(result, this->step_stats().terms, shared_.pickers);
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
    if constexpr (Config::kAlternatesGradients) ping_pong_.pass();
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
    finish_matmuls<0>(dk_, ds_);
    shared_.query_pipeline.release(step_);
    ptx::pin(dv_), ptx::pin(p_);
    ++step_;
    this->await_step();
  }

  DEVICE void store(const Tile& tile) {
    this->flush_captures();
    store<false, Config::kStagesDv>(tile, dv_, shared_.dv, params_.d_value_map);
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

  int group_;
  PingPong<Config::kAlternatesScores || Config::kAlternatesGradients ? kKeyConsumers : 1>
      ping_pong_;
  HeldColumns<kFarRows ? 0 : Config::kHeldColumns> held_keys_;
  HeldColumns<kFarRows ? 0 : Config::kHeldValueColumns> held_values_;
  StatAdder<kOffset, Config::kHoldsPickers> offsets_;
  StatAdder<kDelta, Config::kHoldsPickers> deltas_;
  FusedDq<Config> dq_;
  ScoreGradient<kScores, Wanted::kProductsAndP, kFarRows> gradient_;
  float scores_[kScores], dp_[kScores];
  u32 p_[kFloatParts * kScores / 2], ds_[kFloatParts * kScores / 2];
  float dk_[round_up(kHeadDim, 16) / 2], dv_[round_up(kValueDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_key_cta<Config>(params, [&](auto& shared, int group, auto far) {
    Consumer<decltype(far)::kIsSet>(params, shared, group).run();
  });
}
