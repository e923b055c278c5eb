// The backward pass of any selection on mma.sync, between common/prepare.cu and common/finish.cu.
//
// A CTA holds rows that share a list or, with kByKey, a tile of keys. It keeps the gradients of
// that side in registers, and adds each step's of the other side to float32 sums. Without
// kAddsSteps it finds only the first, in a fixed order.
#include "sparse/derivatives.h"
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

// A warp's part of a gradient.
template <class Grid>
struct Gradient {
  Grid grid = {u32(warp_index())};
  typename Grid::Part part = {};

  // `left(row)` gives the left operand from that row of the result on.
  DEVICE void add_product(auto left, auto& right) {
    if (grid.has_part()) multiply(part, left(grid.row()), columns_of(right, grid.column()));
  }

  // `target(row)` gives that row's `row_of_sum`, or null.
  DEVICE void add_to_sum(auto target) const {
    if (!grid.has_part()) return;
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
      for_both_rows([&](int r) {
        if (float* row = target(grid.row() + 16 * strip + strip_row(r))) {
          add_row_to_sum(row + grid.column(), part[strip], r);
        }
      });
    }
  }
};

class Worker {
 public:
  DEVICE explicit Worker(const Params& params) : params_(params), call_(params.call) {}

  template <class C>
  DEVICE void run_by_query(auto& shared) {
    Gradient<QueryGrid> dq;
    bool has_steps = for_each_key_step<C>(params_, shared, [&](const Keys& keys, KeyStage& stage) {
      RowStage& held = *shared.row_stages;
      find_scores(*shared.rows, held, keys, stage);
      add_dq(dq, stage);
      if constexpr (C::kAddsSteps) {
        add_step<KeyGrid>(shared.ds, held.queries, params_.gradients.key_sum, keys);
        add_step<ValueGrid>(shared.p, held.d_out, params_.gradients.value_sum, keys);
      }
    });
    if (has_steps) store_dq(dq, *shared.rows);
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
            add_dq(dq, held);
            store_dq(dq, rows);
          }
          add_for_keys(dv, shared.p, own.d_out);
          add_for_keys(dk, shared.ds, own.queries);
        });
    store_for_keys(dk, params_.gradients.key_sum, *shared.keys);
    store_for_keys(dv, params_.gradients.value_sum, *shared.keys);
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

  DEVICE void add_dq(Gradient<QueryGrid>& dq, KeyStage& stage) {
    dq.add_product([&](int row) { return rows_of(shared_.ds, row); }, stage.keys);
  }

  DEVICE void store_dq(const Gradient<QueryGrid>& dq, const Rows& rows) const {
    dq.add_to_sum([&](int row) {
      int query = rows.queries[row];
      float* target =
          row_of_sum(params_.gradients.query_sum, shared_.item.batch, rows.heads[row], query);
      return query < call_.queries ? target : nullptr;
    });
  }

  static DEVICE void add_for_keys(auto& gradient, auto& scores, auto& vectors) {
    gradient.add_product([&](int key) { return columns_of(scores, key); }, vectors);
  }

  DEVICE void store_for_keys(const auto& gradient, const Tensor& sum, const Keys& keys) const {
    gradient.add_to_sum([&](int key) {
      float* target = row_of_sum(sum, shared_.item.batch, shared_.item.key_head, keys.rows[key]);
      return keys.rows[key] != kNoRow ? target : nullptr;
    });
  }

  template <class Grid>
  DEVICE void add_step(auto& scores, auto& vectors, const Tensor& sum, const Keys& keys) const {
    Gradient<Grid> gradient;
    add_for_keys(gradient, scores, vectors);
    store_for_keys(gradient, sum, keys);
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
