// The backward pass of any selection on mma.sync, between common/prepare.cu and common/finish.cu.
//
// A CTA holds rows that share a list or, with kByKey, a tile of keys. It keeps the gradients of
// that side in registers, and adds each step's of the other side to float32 sums. Without
// kAddsSteps it finds only the first, in a fixed order.
#include "sparse/derivatives.h"
#include "sparse/gradient.h"
#include "sparse/runs.h"

namespace sdpa {

using Rows = RowList<Config::kBlockQ>;
using Keys = KeyList<Config::kBlockKV>;

template <class C>
struct ByKeyRecords {
  Run<C> item;
  Rows rows[kStepLists];
  Keys keys[1];
};

using Shared = Config::SharedMemory<
    Choice<Config::kByKey, ByKeyRecords<Config>, ByQueryRecords<Config>>::Type>;

constexpr int kHeadWidth = decltype(KeyStage::keys)::kWidth;
constexpr int kValueWidth = decltype(KeyStage::values)::kWidth;
using ScoreGrid = WarpGrid<Config::kThreads, Config::kBlockQ, Config::kBlockKV>;
using QueryGrid = WarpGrid<Config::kThreads, Config::kBlockQ, kHeadWidth>;
using KeyGrid = WarpGrid<Config::kThreads, Config::kBlockKV, kHeadWidth>;
using ValueGrid = WarpGrid<Config::kThreads, Config::kBlockKV, kValueWidth>;

class Worker {
 public:
  DEVICE explicit Worker(const Params& params) : params_(params), call_(params.call) {}

  template <class C>
  DEVICE void run_by_query(auto& shared) {
    Gradient<QueryGrid> dq;
    bool has_steps = for_each_key_step<C>(params_, shared, [&](const Keys& keys, KeyStage& stage) {
      RowStage& held = *shared.row_stages;
      find_scores(*shared.rows, held, keys, stage);
      dq.add_for_rows(shared.ds, stage.keys);
      if constexpr (C::kAddsSteps) {
        add_step<KeyGrid>(shared.ds, held.queries, params_.gradients.key_sum, keys);
        add_step<ValueGrid>(shared.p, held.d_out, params_.gradients.value_sum, keys);
      }
    });
    if (has_steps) dq.add_to(params_.gradients.query_sum, call_, shared.item, *shared.rows);
  }

  template <class C>
  DEVICE void run_by_key(const auto& inverted, auto& shared) {
    const Run<C>& run = shared.item;
    KeyStage& held = *shared.key_stages;
    run.list_keys(*shared.keys, call_);
    __syncthreads();
    load_key_stage<C>(held, call_, run, *shared.keys);
    Gradient<KeyGrid> dk;
    Gradient<ValueGrid> dv;
    run.stream_rows(
        shared.rows, call_, inverted,
        [&](const Rows& rows, int stage) {
          load_row_stage<C>(shared.row_stages[stage], params_, run, rows);
        },
        [&](int stage, bool is_first) {
          if (is_first) round_tiles<C::kThreads>(held.keys, held.values);
          round_tiles<C::kThreads>(shared.row_stages[stage].queries,
                                   shared.row_stages[stage].d_out);
        },
        [&](const Rows& rows, int stage) {
          RowStage& own = shared.row_stages[stage];
          find_scores(rows, own, *shared.keys, held);
          if constexpr (C::kAddsSteps) {
            Gradient<QueryGrid> dq;
            dq.add_for_rows(shared.ds, held.keys);
            dq.add_to(params_.gradients.query_sum, call_, shared.item, rows);
          }
          dv.add_for_keys(shared.p, own.d_out);
          dk.add_for_keys(shared.ds, own.queries);
        });
    dk.add_to(params_.gradients.key_sum, call_, run, *shared.keys);
    dv.add_to(params_.gradients.value_sum, call_, run, *shared.keys);
  }

 private:
  // Leaves P and dS in shared memory, so that warps can share each product in its own way.
  DEVICE void find_scores(const Rows& rows, RowStage& of_rows, const Keys& keys,
                          KeyStage& of_keys) {
    const auto& item = shared_.item;
    float gain = score_gradient_gain(call_, params_.gradients, item.batch, item.key_head);
    ScoreGrid grid = {u32(warp_index())};
    differentiate<Config, Wanted::kProductsAndP>(
        call_, item, grid, gain, rows, of_rows, keys, of_keys,
        [&](const auto&, int row, const auto& p, const auto& ds, const auto&) {
          shared_.p.store(row, grid.column(), p);
          shared_.ds.store(row, grid.column(), ds);
        });
    __syncthreads();
  }

  template <class Grid>
  DEVICE void add_step(auto& scores, auto& vectors, const Tensor& sum, const Keys& keys) const {
    Gradient<Grid> gradient;
    gradient.add_for_keys(scores, vectors);
    gradient.add_to(sum, call_, shared_.item, keys);
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_ = shared_memory<Shared>();
};

template <class C>
DEVICE void run_cta(const typename C::Params& params, auto& shared) {
  if constexpr (C::kByKey) {
    for_each_run(params.call, params.inverted, shared.item, [&] {
      if (!shared.item.keys.empty()) Worker(params).run_by_key<C>(params.inverted, shared);
    });
  } else {
    Worker(params).run_by_query<C>(shared);
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  run_cta<Config>(params, shared_memory<Shared>());
}
