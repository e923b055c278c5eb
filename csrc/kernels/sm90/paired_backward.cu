// dK and dV on Hopper, where a warpgroup's registers hold only one of them. Both consumers have the
// same 64 keys. The first finds S, P and dV. The second finds dP, takes P from the first by way of
// shared memory, and finds dS and dK. So no matmul runs twice, and nor does the work on the scores.
#include "sm90/key_cta.h"

namespace sdpa {

// One of the two: that of dK if kOfKeys, and otherwise that of dV.
template <bool kOfKeys, bool kFarRows>
class Partner : KeyConsumer<Config, kFarRows> {
  using Base = KeyConsumer<Config, kFarRows>;
  using Base::kScores, Base::tile, Base::queries, Base::d_out;
  using Base::params_, Base::shared_, Base::tile_, Base::step_;

 public:
  using Base::Base;

  DEVICE void run() {
    for (this->await_step(); this->has_step(); ++tile_) {
      own_pipeline().wait(tile_);
      held_.read(own_rows(), own_strip());
      for (bool accumulate = false; !run_step(accumulate);) accumulate = true;
      store();
    }
  }

 private:
  // The tile's values, or its keys.
  DEVICE auto& own_rows() const {
    if constexpr (kOfKeys) {
      return *shared_.values;
    } else {
      return *shared_.keys;
    }
  }

  DEVICE auto& own_pipeline() const {
    return kOfKeys ? shared_.value_pipeline : shared_.key_pipeline;
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step(bool accumulate) {
    bool is_last = warp_any(this->is_last_);
    if constexpr (kOfKeys) {
      add_dk(accumulate, is_last);
    } else {
      add_dv(accumulate, is_last);
    }
    ++step_;
    this->await_step();
    return is_last;
  }

  DEVICE void add_dv(bool accumulate, bool is_last) {
    this->read_ahead(Base::kFirstStat);
    start_matmul<kHeadDim>(scores_, held_, own_rows().rows_from(0), queries().rows_from(0));
    this->template find_probabilities<0>(scores_, gradient_, [] {});
    shared_.query_pipeline.release(step_);
    if (is_last) own_pipeline().release(tile_);

    // Beside the matmul is faster, unless slopes or undropped weights would have to outlast it.
    constexpr bool kPassesFirst = kHasSlope || kDropout || kFloatParts > 1;
    if constexpr (kPassesFirst) pass_weights();
    gradient_.drop(scores_);
    pack_words(packed_, scores_);
    shared_.d_out_pipeline.wait(step_);
    start_matmul(sum_, packed_, d_out().columns_from(0), accumulate);
    if constexpr (!kPassesFirst) pass_weights();
    finish_matmuls<0>(sum_, packed_);
    shared_.d_out_pipeline.release(step_);
  }

  DEVICE void pass_weights() {
    shared_.weight_pipeline.wait_until_free(step_);
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      auto weight = [&](int j) { return gradient_.weight(scores_, i + j); };
      own_weights(i) = make_float4(weight(0), weight(1), weight(2), weight(3));
    }
    shared_.weight_pipeline.hand_in(step_);
  }

  DEVICE void add_dk(bool accumulate, bool is_last) {
    shared_.d_out_pipeline.wait(step_);
    start_matmul<kValueDim>(scores_, held_, own_rows().rows_from(0), d_out().rows_from(0));
    this->read_ahead(kDelta);
    gradient_.draw_dropout(this->site());
    finish_matmuls<0>(scores_);
    shared_.d_out_pipeline.release(step_);
    if (is_last) own_pipeline().release(tile_);

    shared_.weight_pipeline.wait(step_);
    float weights[kScores];
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      float4 four = own_weights(i);
      weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z,
      weights[i + 3] = four.w;
    }
    this->differentiate(packed_, scores_, weights, gradient_);
    start_matmul(sum_, packed_, queries().columns_from(0), accumulate);
    shared_.weight_pipeline.release(step_);
    finish_matmuls<0>(sum_, packed_);
    shared_.query_pipeline.release(step_);
  }

  // Where the thread's values from `i` on pass to the same thread of the other warpgroup.
  DEVICE float4& own_weights(int i) const {
    return shared_.weights[i / 4 * kWarpgroup + own_thread()];
  }

  DEVICE void store() {
    if constexpr (kOfKeys) this->flush_captures();
    if (is_split(tile())) {
      add_key_gradient<kOfKeys>(params_, tile(), own_strip(), sum_);
    } else {
      store_key_gradient<kOfKeys>(params_, tile(), own_strip(), sum_);
    }
  }

  HeldColumns<kFarRows ? 0 : kOfKeys ? Config::kHeldValueColumns : Config::kHeldColumns> held_;
  ScoreGradient<kScores, kOfKeys ? Wanted::kProducts : Wanted::kProductsAndP, kFarRows> gradient_;
  float scores_[kScores];                  // S and then P, or dP and then dS
  u32 packed_[kFloatParts * kScores / 2];  // P or dS
  float sum_[round_up(kOfKeys ? kHeadDim : kValueDim, 16) / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_key_cta<Config>(params, [&](auto& shared, int group, auto far) {
    if (group == 0) {
      Partner<false, decltype(far)::kIsSet>(params, shared).run();
    } else {
      Partner<true, false>(params, shared).run();
    }
  });
}
