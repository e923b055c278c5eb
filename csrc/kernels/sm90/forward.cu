// The forward pass on Hopper (FlashAttention-3): one producer warp, and a consumer warpgroup for
// each 64 rows of a tile.
//
// A consumer starts one block's scores together with the previous block's output, also across two
// tiles, so the pipeline drains only when the kernel ends, or before a tile that has no rows for
// it.
#include "float32/block_sums.h"
#include "float32/narrowed_queries.h"
#include "sm90/query_cta.h"
#include "sm90/weight_sums.h"

namespace sdpa {

struct Inputs : ForwardInputs {
  static constexpr bool kDelaysValues = true;
};

class Consumer : QueryConsumer<Config> {
 public:
  DEVICE Consumer(const Params& params, QueryShared<Config>& shared, int group)
      : QueryConsumer(params.call, shared, group), params_(params) {}

  DEVICE void run() {
    await_step();
    while (sit_out(), has_step()) {
      narrow_queries(held_queries_);
      ping_pong_.take();
      start_scores<true>();
      ping_pong_.pass();
      look_ahead();
      finish_matmuls<0>(scores_);
      prepare_scores();
      softmax_step<true>();
      while (run_tile()) {
      }
      if constexpr (!kMayIdle) break;
      __syncwarp();  // or ptxas takes the whole loop for divergent, which costs 4%
    }
    ping_pong_.close();
  }

 private:
  static constexpr int kOutputs = round_up(kValueDim, 16) / 2;
  static constexpr int kProducts = kOutputs + 4 * Config::kMatmulSums;
  // The two ways to sum blocks apart: beside the softmax, or a slab at a time and before it.
  static constexpr bool kAddsSlabs = Config::kSumsApart && kValueDim > 128;
  static constexpr bool kAddsBlocks = Config::kSumsApart && !kAddsSlabs;

  DEVICE auto& output() { return reinterpret_cast<float (&)[kOutputs]>(products_); }

  // Starts with P of the tile's first block. Tells whether another tile follows.
  DEVICE bool run_tile() {
    bool accumulate = false;
#pragma unroll
    for (int i = 0; i < kProducts * Config::kSumsApart; ++i) products_[i] = 0;
    for (; !ends_tile_; accumulate = true) {
      await_step();
      start_both<false>(accumulate);
      softmax_.row_max.prepare(call_);
      // Or the compiler finds it after the wait, which costs up to 4%. A staged bias leaves no
      // registers for that.
      if constexpr (!Config::kStagesBias) ptx::pin(softmax_.row_max.offset);
      look_ahead();
      finish_both();
      if (softmax_step<false>()) scale_rows(products_, factor_);
    }
    await_step();
    ++tile_;
    if (!has_step() || is_idle()) {
      start_output(accumulate);
      Epilogue epilogue = end_tile();
      finish_output();
      if constexpr (kMayIdle) shared_.value_pipeline.release(block_ - 1);
      store(epilogue);
      return false;
    }
    narrow_queries(held_queries_);
    start_both<true>(accumulate);
    Epilogue epilogue;
    if constexpr (!Config::kStagesBias) epilogue = end_tile();
    look_ahead();
    finish_both();
    if constexpr (Config::kStagesBias)
      epilogue = end_tile();  // once the weights' registers are free
    store(epilogue);
    softmax_step<true>();
    return true;
  }

  // Before the warpgroup's turn, so that the tensor cores do not wait for it.
  DEVICE void narrow_queries(auto& held) {
    if constexpr (requires { held.kWords; }) {
      float scale = __ldg(&HeadRange::of(call_, tile().batch, tile().key_head).scales[kVectorQ]);
      shared_.query_pipeline.wait(tile_);
      held.narrow(call_, tile(), shared_.queries[query_stage()], scale);
      shared_.query_pipeline.release(tile_);
    }
  }

  template <bool kFirst>
  DEVICE void start_both(bool accumulate) {
    ping_pong_.take();
    start_scores<kFirst>();
    start_output(accumulate);
    ping_pong_.pass();
  }

  template <bool kFirst>
  DEVICE void start_scores() {
    if constexpr (kFirst && !Config::kNarrowsQueries) {
      shared_.query_pipeline.wait(tile_);
      held_queries_.read(shared_.queries[query_stage()]);
    }
    start_matmul<kHeadDim>(scores_, held_queries_, own_queries(),
                           shared_.keys[stage()].rows_from(0));
  }

  DEVICE void start_output(bool accumulate) {
    shared_.value_pipeline.wait(block_ - 1);
    start_output(shared_.values[stage(1)].columns_from(0), accumulate);
  }

  DEVICE void start_output(auto values, bool accumulate) {
    if constexpr (kAddsSlabs) {
      add_by_slabs(output(), p_, true,
                   [&](auto& slab, int nth) { start_matmul(slab, p_, values.from_slab(nth)); });
    } else if constexpr (kAddsBlocks) {
      start_products(block_products_, values, false);
    } else {
      start_products(products_, values, accumulate);
    }
  }

  DEVICE void start_products(auto& products, auto values, bool accumulate) {
    if constexpr (Config::kMatmulSums) {
      start_matmul_with_sums(products, p_, values, *shared_.ones, accumulate);
    } else {
      start_matmul(products, p_, values, accumulate);
    }
  }

  DEVICE void finish_output() {
    if constexpr (kAddsBlocks) {
      finish_matmuls<0>(block_products_, p_);
#pragma unroll
      for (int i = 0; i < kProducts; ++i) products_[i] += block_products_[i];
    } else {
      finish_matmuls<0>(products_, p_);
    }
    if constexpr (Config::kMatmulSums) move_sums(products_);
  }

  // What can be done for a block before its scores arrive.
  DEVICE void look_ahead() {
    partial_ = warp_any(step_.cover != Cover::kFull);
    ends_tile_ = warp_any(step_.is_last);
    if (partial_) mask_.prepare(tile().visibility, site(), step_.cover);
    if constexpr (kDropout) kept_ = kept_by_dropout<kScores>(site());
  }

  DEVICE void finish_both() {
    u32 added = block_ - 1;
    finish_matmuls<1>(scores_);
    prepare_scores();
    finish_output();
    shared_.value_pipeline.release(added);
  }

  DEVICE void prepare_scores() {
    if (ends_tile_ && !Config::kNarrowsQueries) shared_.query_pipeline.release(tile_);
    // A staged bias travels with the keys.
    if constexpr (!Config::kStagesBias) shared_.key_pipeline.release(block_);
    Scores::of(call_, tile().batch).apply(scores_, site(), biases());
    if constexpr (Config::kStagesBias) shared_.key_pipeline.release(block_);
    ++block_;
    if (partial_) mask_.apply(scores_);
  }

  // Tells whether the output must be scaled by factor_.
  template <bool kFirst>
  DEVICE bool softmax_step() {
    return softmax_.update<kFirst>(
        call_, scores_, factor_, [&](int word, float2 pair) { pack_kept(p_, word, pair, kept_); });
  }

  // Writes the previous tile's LSE, or a part's sums, while its last matmul runs.
  DEVICE Epilogue end_tile() {
    float size = unscaled(1, kVectorO, call_, ended().batch, ended().key_head);
    Epilogue epilogue = {};
    if (ended().is_part()) {
      write_sums(own_part(), ended().rows(call_) - consumer_strip(), softmax_, unit(),
                 epilogue.factor);
    } else {
      epilogue = Epilogue::of<kHoldsOut>(call_, ended(), consumer_strip(), softmax_, unit());
    }
    if constexpr (kScaledCopies) epilogue.factor[0] *= size, epilogue.factor[1] *= size;
    return epilogue;
  }

  DEVICE const Tile& ended() const { return shared_.tile(tile_ - 1); }

  DEVICE PartialRow* own_part() const {
    return partial_rows(params_.partials, ended()) + consumer_strip();
  }

  DEVICE void store(const Epilogue& epilogue) {
    if constexpr (!Config::kMatmulSums) return store_output(epilogue);
    Epilogue corrected = epilogue;
    softmax_.correct(corrected.factor, sums_in(products_));
    store_output(corrected);
  }

  DEVICE void store_output(const Epilogue& epilogue) {
    if (ended().is_part()) {
      auto factor = [&](int r) {
        return kSumsRoundedWeights || kScaledCopies ? epilogue.factor[r] : 1;
      };
      write_values(own_part(), ended().rows(call_) - consumer_strip(), output(),
                   {factor(0), factor(1)}, 0);
      return;
    }
    // A padded query may be NaN, which a factor of zero would not clear.
    if (call_.query_lengths.data) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (epilogue.factor[r] == 0) clear_row(output(), r);
      }
    }
    if constexpr (Config::kStagesResult) {
      store_staged(ended(), output(), epilogue.factor, params_.result_map);
      if constexpr (kOutError) {
        for_both_rows([&](int r) { keep_out_error(output(), r, epilogue.factor[r]); });
        store_staged<bf16>(ended(), output(), {1, 1}, params_.out_error_map);
      }
    } else {
      for_both_rows([&](int r) {
        int row = consumer_strip() + strip_row(r);
        OutElement* out = kHoldsOut
                              ? epilogue.out[r]
                              : RowTarget::of<false>(call_, ended(), row, Tile::is_used(row)).out;
        store_out(call_, out, output(), r, epilogue.factor[r]);
      });
    }
  }

  DEVICE float unit() const { return Scores::unit_of(call_); }

  // Whether the rows' addresses are found ahead. Storing the error too leaves no registers for
  // them.
  static constexpr bool kHoldsOut = !Config::kStagesResult && !kOutError;

  const Params& params_;
  bool ends_tile_, partial_;
  ScoreMask<kScores> mask_;
  Bits<kScores> kept_;
  Softmax<LazyRowMax<true>, Config::kMatmulSums> softmax_;
  Choice<Config::kNarrowsQueries, NarrowedQueries, HeldColumns<Config::kHeldColumns>>::Type
      held_queries_;
  float factor_[2];
  float scores_[kScores];
  u32 p_[kFloatParts * kScores / 2];
  float products_[kProducts];
  // With kAddsBlocks, the matmul runs on these, beside the softmax (float32/block_sums.h).
  float block_products_[kProducts];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  if constexpr (Config::kMatmulSums) shared_memory<QueryShared<Config>>().ones->init();
  run_query_cta<Config, Inputs>(
      params, [&](auto& shared, int group) { Consumer(params, shared, group).run(); });
}
