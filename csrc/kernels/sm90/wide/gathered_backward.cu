// The backward pass of latent attention whose tile's rows share a list of keys.
//
// A CTA keeps dQ in registers, half of the columns in each of two warpgroups, and adds each step's
// dK and dV to one float32 sum. Those additions bound it. The next step's keys arrive beside them,
// so one stage is enough, and no warp is spent on loads.
//
// The sum may outgrow L2. But lists are sorted, so CTAs that are equally far through theirs add to
// much the same keys. So each starts where the others are, and goes round from there.
#include "common/query_tile.h"
#include "common/row_sums.h"
#include "sm90/query_gradient.h"
#include "sparse/products.h"

namespace sdpa {

using Tile = QueryTile<Config, Config::kUsedRows, kListed>;
using Keys = KeyList<64>;

struct Records {
  Tile tile;
  Keys lists[2];
  u32 first_phase;
};
using Shared = Config::SharedMemory<Records>;

// In slabs of 64 columns. Where they are odd, both warpgroups find the middle one of dQ.
constexpr int kSlabs = ceil_div(kHeadDim, 64), kOwnSlabs = ceil_div(kSlabs, 2);
constexpr int kRowTerms = round_up(Config::kUsedRows, 16);

// How far the running CTAs are through their lists in the mean, as a share of 2^32. Each adds its
// own progress. Any value will do at the start, so nothing clears it.
DEVICE u32* phase_of(const Params& params) { return static_cast<u32*>(params.phase.data); }

class Worker {
 public:
  DEVICE explicit Worker(const Params& params) : params_(params), call_(params.call) {}

  DEVICE void run() {
    int steps = uniform(
        tile_.queries.begin < tile_.visibility.queries ? ceil_div(tile_.keys.size(), 64) : 0);
    if (steps == 0) {
      if (threadIdx.x < 32) QueryGradientInputs::store_empty(params_, tile_);
      return;
    }
    gather_rows(shared_.queries, call_.query), gather_rows(shared_.d_out, params_.gradients.d_out);
    int block = __umulhi(shared_.first_phase, steps);
    if (threadIdx.x < 64) shared_.lists[0].put(threadIdx.x, own_key(block));
    stats_.read(params_, tile_, own_strip());
    __syncthreads();
    gather_keys(shared_.lists[0]);
    for (int step = 0; step < steps; ++step) {
      const Keys& keys = shared_.lists[step % 2];
      Keys& following = shared_.lists[(step + 1) % 2];
      block = block + 1 < steps ? block + 1 : 0;
      ListedKey later = own_key(block);
      if (threadIdx.x == 0) atomicAdd(phase_of(params_), params_.phase_share / steps);
      ptx::wait_copies<0>();
      publish();
      differentiate(keys);
      if (threadIdx.x < 64) following.put(threadIdx.x, later);
      publish();
      add_dq(step > 0);
      __syncthreads();
      if (step + 1 < steps) gather_keys(following);
      add_to_keys(keys, step);
    }
    if (group_ == 0) {
      store_query_gradient<0>(params_, tile_, own_strip(), dq_, 1);
    } else {
      store_query_gradient<64 * (kSlabs - kOwnSlabs)>(params_, tile_, own_strip(), dq_, 1);
    }
  }

 private:
  static DEVICE void publish() { ptx::fence_async_shared(), __syncthreads(); }

  DEVICE ListedKey own_key(int block) const {
    return ListedKey::of(call_, tile_, tile_.listed_key(call_, 64 * block + threadIdx.x % 64));
  }

  DEVICE void gather_rows(auto& target, const Tensor& array) const {
    gather<Config::kThreads>(target, [&](int row) {
      int query = tile_.query(row);
      return RowSource<QElement>{tile_.batch.at<const QElement>(array, tile_.head(row), query),
                                 query < tile_.visibility.queries};
    });
  }

  DEVICE void gather_keys(const Keys& keys) const {
    KeySource source = KeySource::of(call_.key, tile_.batch, tile_.key_head);
    gather<Config::kThreads>(shared_.keys, [&](int i) {
      return RowSource<KVElement>{source.at(keys.rows[i]), keys.rows[i] != kNoRow};
    });
    ptx::commit_copies();
  }

  // Each warpgroup finds P and dS for 32 of the keys, and leaves them in shared memory.
  DEVICE void differentiate(const Keys& keys) {
    constexpr int kCount = 16;
    int first = 32 * group_;
    float p[kCount], ds[kCount];
    start_matmul<kHeadDim>(p, shared_.queries.rows_from(0), shared_.keys.rows_from(first));
    start_matmul<kValueDim>(ds, shared_.d_out.rows_from(0), shared_.keys.rows_from(first));
    auto site = tile_.site(call_, own_strip(), keys.positions + first);
    Cover cover = keys.cover(tile_.visibility, site.fragment.row[0], site.fragment.row[1]);
    Bits<kCount> visible = {{~0u, ~0u}};
    if (cover != Cover::kFull)
      visible = tile_.visibility.visible<kCount>(call_, tile_.batch, site.fragment, cover);
    ScoreGradient<kCount, Wanted::kProductsAndP, true> gradient;
    gradient.draw_dropout(site);
    finish_matmuls<1>(p);
    gradient.to_probabilities(p, Scores::of(call_, tile_.batch), site,
                              BiasReader(site, tile_.visibility), stats_);
    finish_matmuls<0>(ds);
    gradient.to_gradients(ds, p, call_, stats_, 1);
    gradient.drop(p);
    // The sum is multiplied by the scale in the end, which is right only for its dK.
    float undone = call_.dropout_gain * ptx::reciprocal(call_.fixed_scale);
    scale_rows(p, {undone, undone});
    visible.fill_unset(p, 0), visible.fill_unset(ds, 0);
    write(shared_.p, p, first), write(shared_.ds, ds, first);
  }

  static DEVICE void write(auto& tile, const float (&values)[16], int first) {
    u32 words[8];
    pack_values<QElement>(words, values);
    tile.write_square(words, own_strip(), first);
    tile.write_square(words + 4, own_strip(), first + 16);
  }

  DEVICE void add_dq(bool accumulate) {
    constexpr int kFirstSlabs = kOwnSlabs < 4 ? kOwnSlabs : 4;
    int column = 64 * (kSlabs - kOwnSlabs) * group_;
    start_matmul<64>(reinterpret_cast<float (&)[32 * kFirstSlabs]>(dq_), shared_.ds.rows_from(0),
                     shared_.keys.columns_from(column), accumulate);
    if constexpr (kOwnSlabs > kFirstSlabs) {
      start_matmul<64>(reinterpret_cast<float (&)[32]>(dq_[32 * kOwnSlabs - 32]),
                       shared_.ds.rows_from(0),
                       shared_.keys.columns_from(column + 64 * kFirstSlabs), accumulate);
    }
    finish_matmuls<0>(dq_);
  }

  // The warpgroups take the slabs in turn.
  DEVICE void add_to_keys(const Keys& keys, int step) {
    const Tensor& sum = params_.gradients.key_sum;
    float* start = row_of_sum(sum, tile_.batch, tile_.key_head, 0);
    u32 rows[2] = {keys.rows[own_strip() + strip_row(0)], keys.rows[own_strip() + strip_row(1)]};
#pragma unroll 1
    for (int slab = (group_ + step) % 2; slab < kSlabs; slab = ptx::opaque(slab + 2)) {
      float values[32];
      start_matmul<kRowTerms>(values, shared_.ds.columns_from(0),
                              shared_.queries.columns_from(64 * slab));
      if (warp_any(64 * slab < kValueDim)) {
        start_matmul<kRowTerms>(values, shared_.p.columns_from(0),
                                shared_.d_out.columns_from(64 * slab), true);
      }
      finish_matmuls<0>(values);
      for_both_rows([&](int r) { add_row_to_sum(start + 64 * slab, sum, rows[r], values, r); });
    }
  }

  const Params& params_;
  const Call& call_;
  Shared& shared_ = shared_memory<Shared>();
  const Tile& tile_ = shared_.tile;
  int group_ = warp_index() / 4;
  RowStats<1> stats_;
  float dq_[32 * kOwnSlabs];
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.first_phase = __ldcg(phase_of(params));
    shared.tile = Tile::at(params.call, params.schedule, blockIdx.x);
  }
  __syncthreads();
  Worker(params).run();
}
