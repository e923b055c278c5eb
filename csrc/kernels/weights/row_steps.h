// The loop of the kernels that hold keys while rows stream past. A step's matmul and exponentials
// already keep a warp busy, so one more warp, after the Config's kThreads, finds and loads the
// rows.
#pragma once

#include "weights/strip.h"

namespace sdpa {

template <int kRows>
struct alignas(16) RowStep {
  static constexpr int kLaneRows = ceil_div(kRows, 32);

  RowList<kRows> rows;
  const QElement* sources[kRows];  // null for a row that is not live
  float logsumexp[kRows], error[kRows];
  Cover cover;  // kEmpty ends the loop

  // The loading warp calls it. Row i is `own[i / 32]` of lane i % 32.
  template <class Tile>
  DEVICE void load(Tile& queries, const Call& call, const auto& item, int first_row,
                   const ListedRow (&own)[kLaneRows]) {
#pragma unroll
    for (int nth = 0; nth < kLaneRows; ++nth) {
      int i = 32 * nth + lane_index();
      if (i >= kRows) break;
      u32 row = first_row + own[nth].query, head = own[nth].head;
      bool is_live = own[nth].query < item.visibility.queries;
      auto copy = [&](float* target, const Tensor& array) {
        ptx::copy_word_async(ptx::shared_address(target),
                             item.batch.template at<const float>(array, head, row), is_live);
      };
      copy(logsumexp + i, call.residual), copy(error + i, call.residual_error);
      sources[i] =
          is_live ? item.batch.template at<const QElement>(call.query, head, row) : nullptr;
      rows.put(i, own[nth]);
    }
    __syncwarp();
    // Shared memory answers slowly beside the exponentials, so a lane asks for all its rows at
    // once.
    constexpr int kDown = kForWgmma<Tile> ? 4 : kRows;
    const QElement* ahead[kRows / kDown];
#pragma unroll
    for (int i = 0; i < kRows / kDown; ++i) ahead[i] = sources[lane_index() / 8 + kDown * i];
    auto source = [&](RowIndex row) {
      const QElement* data = kForWgmma<Tile> ? ahead[row.down / kDown] : sources[row];
      return RowSource<QElement>{data, data != nullptr};
    };
    gather<32>(queries, source, lane_index());
  }

  DEVICE Residuals residuals(int strip) const {
    Residuals found;
    for_both_rows([&](int r) {
      int i = strip + strip_row(r);
      found.logsumexp[r] = sources[i] ? logsumexp[i] : -infinity(), found.error[r] = error[i];
    });
    return found;
  }
};

template <class C>
DEVICE bool is_loading_warp() {
  return warp_index() == C::kThreads / 32;
}

// The loading warp's side. `load(step, queries)` starts a step's copies, and gives its Cover.
template <class C>
DEVICE void load_steps(auto& shared, auto load) {
  for (int stage = 0;; stage ^= 1) {
    Cover cover = load(shared.steps[stage], shared.queries[stage]);
    if (lane_index() == 0) shared.steps[stage].cover = cover;
    ptx::commit_copies();
    ptx::wait_copies<0>();
    bool ends = warp_any(cover == Cover::kEmpty);
    if (!ends) make_ready<32>(shared.queries[stage], lane_index());
    ptx::barrier_sync(1, C::kThreads + 32);
    if (ends) return;
  }
}

// The other warps' side. They load the CTA's keys, and run `work(step, queries)` for each step.
template <class C, int kParts>
DEVICE void take_steps(auto& shared, const Call& call, const auto& item,
                       const KeyList<C::kBlockKV> (&keys)[kParts], auto work) {
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    load_stage<C>(shared.stages[part], call, item, keys[part]);
  ptx::commit_copies();
  ptx::wait_copies<0>();
#pragma unroll
  for (auto& stage : shared.stages) make_stage_ready<C>(stage);
  for (int stage = 0;; stage ^= 1) {
    ptx::barrier_sync(1, C::kThreads + 32);
    if (warp_any(shared.steps[stage].cover == Cover::kEmpty)) return;
    work(shared.steps[stage], shared.queries[stage]);
  }
}

}  // namespace sdpa
