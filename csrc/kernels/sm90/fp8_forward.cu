// The forward pass with both products in e4m3.
//
// Its tensor cores keep 14 bits of a sum, and e4m3 spans a factor of 2^18. So each block's weights
// are scaled by the block's own maximum, and its product is added to the output in float32. The
// error then depends neither on the length nor on how peaked a row is.
#include "sm90/block_max.h"
#include "sm90/query_cta.h"

namespace sdpa {

// fp8_values.cu has transposed the values.
struct Inputs : ForwardInputs {
  static DEVICE void with_values(const Params& params, auto& shared, auto visit) {
    visit(shared.values, params.value_map, params.transposed);
  }

  static DEVICE int value_row(int first_key) {
    return u32(first_key) / Config::kBlockKV * kValueDim;
  }
};

class Consumer : QueryConsumer<Config> {
 public:
  DEVICE Consumer(const Params& params, QueryShared<Config>& shared, int group)
      : QueryConsumer(params.call, shared, group), partials_(params.partials) {}

  DEVICE void run() {
    for (await_step(); has_step(); await_step()) {
      begin_tile();
      while (!run_step()) await_step();
      store();
      ++tile_;
    }
    ping_pong_.close();
  }

 private:
  // The scales of the thread's queries, times that of their keys.
  DEVICE float2 vector_scales() const {
    float of_keys = kKeyScale ? tile().batch.value_or(call_.key_scale, 1.f, tile().key_head) : 1;
    auto of_row = [&](int r) {
      int row = min(consumer_strip() + strip_row(r), Tile::kUsedRows - 1);
      int query = min(tile().query(row), tile().visibility.queries - 1);
      return __ldg(tile().batch.at<const float>(call_.query_scale, tile().head(row), query));
    };
    return make_float2(of_keys * (kQueryScale ? of_row(0) : 1),
                       of_keys * (kQueryScale ? of_row(1) : 1));
  }

  // Positive scales go into scale_log2, which is free. Tells whether others must multiply each dot
  // product. Done for each block, beside its matmul, this holds no registers in between.
  DEVICE bool fold_scales() {
    float scale_log2 = Scores::scale_log2_of(call_);
    auto is_plain = [&](float scale) {
      return scale * scale_log2 > 1e-25f && scale * scale_log2 < 1e25f;
    };
    bool scales_first = (kQueryScale || kKeyScale) &&
                        (kSoftCap || warp_any(!is_plain(scales_.x) || !is_plain(scales_.y)));
    softmax_.row_max.scale_log2[0] = scale_log2 * (scales_first ? 1 : scales_.x);
    softmax_.row_max.scale_log2[1] = scale_log2 * (scales_first ? 1 : scales_.y);
    return scales_first;
  }

  DEVICE void begin_tile() {
    scales_ = vector_scales();
    softmax_.reset();
#pragma unroll
    for (float& x : output_) x = 0;
    shared_.query_pipeline.wait(tile_);
  }

  // Tells whether the step was its tile's last.
  DEVICE bool run_step() {
    bool is_last = warp_any(step_.is_last), partial = warp_any(step_.cover != Cover::kFull);
    float scores[kScores], factor[2];
    start_matmul<kHeadDim>(scores, own_queries(), shared_.keys[stage()].rows_from(0));
    // Here it is free. After the softmax it costs 4%, since nothing is scheduled across a wait.
    shared_.value_pipeline.wait(block_);
    bool scales_first = fold_scales();
    finish_matmuls<0>(scores);
    shared_.key_pipeline.release(block_);
    if (is_last) shared_.query_pipeline.release(tile_);

    if (scales_first) scale_rows(scores, {scales_.x, scales_.y});
    Scores::of(call_, tile().batch).apply(scores, site(), [](int) { return 0.f; });
    if (partial) visible_scores().fill_unset(scores, -infinity());
    // Here the softmax is what the warpgroups take turns at, since it outlasts the matmuls.
    ping_pong_.take();
    u32 weights[kScores / 4];
    softmax_.update(call_, scores, factor,
                    [&](int word, float4 four) { weights[word] = ptx::pack_e4m3(four); });
    ptx::pin(weights);
    ping_pong_.pass();
    add_product(weights, shared_.values[stage()], factor);
    ++block_;
    return is_last;
  }

  // In runs of columns, each of which is added while the next one's matmul runs.
  DEVICE void add_product(u32 (&weights)[kScores / 4], const auto& values,
                          const float (&factor)[2]) {
    constexpr int kRunColumns = 64, kRuns = kValueDim / kRunColumns;
    float products[2][kRunColumns / 2];
    auto start = [&](int run) {
      start_matmul(products[run % 2], weights, values.rows_from(run * kRunColumns));
    };
    start(0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      auto& product = products[run % 2];
      if (run + 1 < kRuns) {
        start(run + 1);
        finish_matmuls<1>(product);
      } else {
        finish_matmuls<0>(product, weights);
        shared_.value_pipeline.release(block_);
      }
#pragma unroll
      for (int i = 0; i < kRunColumns / 2; ++i) {
        float& sum = output_[run * kRunColumns / 2 + i];
        sum = fmaf(sum, factor[row_of(i)], product[i]);
      }
    }
  }

  DEVICE void store() {
    float scale = kValueScale ? tile().batch.value_or(call_.value_scale, 1.f, tile().key_head) : 1;
    if (tile().is_part()) {
      PartialRow* strip = partial_rows(partials_, tile()) + consumer_strip();
      float unused[2];
      write_sums(strip, tile().rows(call_) - consumer_strip(), softmax_, 1, unused);
      write_values(strip, tile().rows(call_) - consumer_strip(), output_, {scale, scale}, 0);
      return;
    }
    Epilogue epilogue = Epilogue::of(call_, tile(), consumer_strip(), softmax_, 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (call_.query_lengths.data && epilogue.factor[r] == 0) clear_row(output_, r);
      store_out(call_, epilogue.out[r], output_, r, epilogue.factor[r] * scale);
    }
  }

  const Tensor& partials_;
  float2 scales_;
  Softmax<BlockMax> softmax_;
  float output_[kValueDim / 2];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_query_cta<Config, Inputs>(
      params, [&](auto& shared, int group) { Consumer(params, shared, group).run(); });
}
