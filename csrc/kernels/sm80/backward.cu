// The backward pass on mma.sync (FlashAttention-2), between common/prepare.cu and common/finish.cu.
//
// A tile is a block of keys. It keeps dK and dV in registers while it steps through the blocks of
// queries, of all its query heads, and adds each step's dQ to a float32 sum. P and dS
// pass through shared memory, so that warps can share each matmul in its own way.
#include "common/scheduler.h"
#include "common/tile_queue.h"
#include "sm80/derivatives.h"

namespace sdpa {

// A CTA's keys and who sees them. It is kept in shared memory, because the main loop has no
// registers to spare.
struct KeyTile {
  Batch batch;
  Visibility visibility;
  Scores scores;
  int heads, first_head, key_head, first_key;
  int origin, last_query;  // where the first and the last block of queries start
  int steps;
  float gain;  // see score_gradient_gain

  DEVICE KeyTile(const Call& call, const Gradients& gradients, TileIndex index, int splits)
      : batch(call, index.batch_head / (call.key_heads * splits)),
        visibility(Visibility::of(call, batch)),
        scores(Scores::of(call, batch)),
        heads(call.group / splits),
        first_head(index.batch_head % (call.key_heads * splits) * heads),
        key_head(first_head / call.group),
        first_key(index.tile * Config::kBlockKV),
        origin(origin_of(call.query_lengths, visibility.queries, Config::kBlockQ)) {
    Span seeing = visibility.queries_seeing({first_key, first_key + Config::kBlockKV});
    int last = (seeing.end - 1 - origin) / Config::kBlockQ;
    last_query = origin + last * Config::kBlockQ;
    steps = seeing.empty() ? 0 : (last + 1 - (seeing.begin - origin) / Config::kBlockQ) * heads;
    gain = score_gradient_gain(call, gradients, batch, key_head);
  }

  // From the last queries down: under a causal mask that is the order in which earlier tiles reach
  // them too, so ordered adds seldom wait.
  DEVICE ScoreBlock step(Block block) const {
    int down = heads == 1 ? block.index : u32(block.index) / heads;
    return {first_head + block.index - down * heads, last_query - down * Config::kBlockQ, first_key,
            block.cover};
  }

  DEVICE Cover cover(const Call& call, const ScoreBlock& step, int key) const {
    return visibility.cover(call, batch, {step.head, step.head + 1},
                            {step.first_query, step.first_query + Config::kBlockQ},
                            {key, key + Config::kBlockKV});
  }
};

struct Records {
  KeyTile tile;
  // Thread 0's, for ordered adds: the counter that it still has to advance, and by how much.
  u32* turn;
  u32 advance;
  bool has_far_rows;
};
using Shared = Config::SharedMemory<Records>;

constexpr int kHeadWidth = decltype(Shared::keys)::kWidth;
constexpr int kValueWidth = decltype(Shared::values)::kWidth;
using ScoreGrid = WarpGrid<Config::kThreads, Config::kBlockKV, Config::kBlockQ>;
using QueryGrid = WarpGrid<Config::kThreads, Config::kBlockQ, kHeadWidth>;
using KeyGrid = WarpGrid<Config::kThreads, Config::kBlockKV, kHeadWidth>;
using ValueGrid = WarpGrid<Config::kThreads, Config::kBlockKV, kValueWidth>;

// A warp's share of the tile's work.
class Worker {
 public:
  DEVICE Worker(const Params& params)
      : call_(params.call), gradients_(params.gradients), adders_(params.adders) {}

  template <bool kFarRows>
  DEVICE void accumulate() {
    // Ordered adds need every tile to judge a block as await_turn does.
    constexpr bool kSkips = kSkipsStretches && !Config::kDeterministic;
    auto walk = walk_blocks<kSkips>(tile_.steps, [&](int first, int last) {
      if (first == last) return tile_.cover(call_, tile_.step({first}), tile_.first_key);
      Span rows = {tile_.step({last}).first_query,
                   tile_.step({first}).first_query + Config::kBlockQ};
      return tile_.visibility.cover(call_, batch_,
                                    {tile_.first_head, tile_.first_head + tile_.heads}, rows,
                                    {tile_.first_key, tile_.first_key + Config::kBlockKV});
    });
    ScoreBlock step = tile_.step(walk.next());
    if (step.cover == Cover::kEmpty) return;
    load_keys<Config::kThreads>(shared_, call_, batch_.at<KVElement>(call_.key, tile_.key_head),
                                batch_.at<KVElement>(call_.value, tile_.key_head), tile_.first_key,
                                tile_.visibility.keys);
    load(step);
    ptx::wait_copies<0>();
    round_tiles<Config::kThreads>(shared_.keys, shared_.values);

    do {
      ptx::wait_copies<0>();
      round_tiles<Config::kThreads>(shared_.queries, shared_.d_out);
      __syncthreads();
      pass_turn();
      differentiate<kFarRows>(step);
      __syncthreads();
      add_product(dv_, value_grid_, shared_.p, shared_.d_out);
      add_product(dk_, key_grid_, shared_.ds, shared_.queries);
      ScoreBlock next = tile_.step(walk.next());
      await_turn(step);
      __syncthreads();
      // dQ needs nothing of the queries' side, so the next one loads behind it.
      if (next.cover != Cover::kEmpty) load(next);
      add_dq(step);
      step = next;
    } while (step.cover != Cover::kEmpty);
    if constexpr (Config::kDeterministic) __syncthreads();
    pass_turn();
  }

  DEVICE void store() {
    store<kHeadDim>(gradients_.d_key, gradients_.key_sum, key_grid_, dk_,
                    without_gain(tile_.scores.scale, tile_.gain));
    store<kValueDim>(gradients_.d_value, gradients_.value_sum, value_grid_, dv_,
                     call_.dropout_gain);
  }

 private:
  DEVICE auto bias() const { return bias_block<Config::kStagesBias>(shared_.bias); }
  DEVICE int position(const ScoreBlock& step) const { return step.first_query - tile_.origin; }

  DEVICE void load(const ScoreBlock& step) const {
    int live = tile_.visibility.queries;
    load_queries<Config::kThreads>(shared_, call_, batch_.at<QElement>(call_.query, step.head),
                                   batch_.at<OutElement>(gradients_.d_out, step.head),
                                   step.first_query, live);
    bias().load<Config::kThreads>(
        call_, tile_.first_key,
        strided_rows(batch_.at<BiasElement>(call_.bias, step.head, 0, tile_.first_key),
                     call_.bias.row_stride, step.first_query, live));
    if (threadIdx.x < sizeof(shared_.stats) / 16) {
      const float* stats =
          batch_.at<const float>(gradients_.row_stats, step.head, u32(position(step)) / 16);
      ptx::copy_async(ptx::shared_address(&shared_.stats) + 16 * threadIdx.x,
                      stats + 4 * threadIdx.x, true);
    }
    ptx::commit_copies();
  }

  template <bool kFarRows>
  DEVICE void differentiate(ScoreBlock step) {
    if (!score_grid_.has_part()) return;
    int row = score_grid_.row(), column = score_grid_.column();
    step.first_key = tile_.first_key;
    Derivatives<Wanted::kProductsAndP, kFarRows, ScoreGrid::kStrips, ScoreGrid::kWidth / 2> part(
        call_, batch_, tile_.visibility, tile_.scores, step, shared_, bias(), row, column,
        tile_.gain);
#pragma unroll
    for (int strip = 0; strip < ScoreGrid::kStrips; ++strip) {
      shared_.p.store(row + 16 * strip, column, part.p[strip]);
      shared_.ds.store(row + 16 * strip, column, part.ds[strip]);
    }
  }

  template <class Grid, class Left, class Right>
  static DEVICE void add_product(typename Grid::Part& part, Grid grid, Left& left, Right& right) {
    if (!grid.has_part()) return;
    multiply(part, rows_of(left, grid.row()), columns_of(right, grid.column()));
  }

  DEVICE void add_dq(const ScoreBlock& step) const {
    if (!query_grid_.has_part()) return;
    QueryGrid::Part part = {};
    multiply(part, columns_of(shared_.ds, query_grid_.row()),
             columns_of(shared_.keys, query_grid_.column()));
    // The shuffle keeps the sum's offset from holding a register throughout.
    QueryGrid grid{u32(uniform(warp_))};
    add_part<kHeadDim>(gradients_.query_sum, step.head, position(step), grid, part);
  }

  // Adds a warp's part of a block that starts at `position` to a sum that is kColumns wide.
  template <int kColumns, class Grid>
  DEVICE void add_part(const Tensor& sum, int head, int position, Grid grid,
                       const typename Grid::Part& part) const {
    float* first =
        sum_of(sum, batch_, head, u32(position + grid.row()) / 16) + grid.column() / 8 * kSumStep;
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
      for (int j = 0; j < Grid::kWidth / 8; ++j) {
        if (Grid::kAcross * Grid::kWidth == kColumns || grid.column() + 8 * j < kColumns) {
          add_to_sum(first + strip * 16 * kColumns + j * kSumStep, part[strip] + 4 * j);
        }
      }
    }
  }

  // Tiles add to a block of dQ in the order of their keys. The block's counter says where the keys
  // of the last tile that did so end.
  DEVICE void await_turn(const ScoreBlock& step) {
    if (!Config::kDeterministic || warp_ != 0) return;
    int key = tile_.first_key;
    Span seen =
        tile_.visibility.keys_seen_by({step.first_query, step.first_query + Config::kBlockQ});
    auto earlier = walk_blocks<false>(
        key / Config::kBlockKV - seen.begin / Config::kBlockKV, [&](int back, int) {
          return tile_.cover(call_, step, key - (back + 1) * Config::kBlockKV);
        });
    Block previous = earlier.next();
    if (lane_index() != 0) return;
    u32 expected = previous.exists() ? key - previous.index * Config::kBlockKV : 0;
    u32* turn = batch_.at<u32>(adders_, step.head, position(step) / 16);
    shared_.turn = turn;
    shared_.advance = key + Config::kBlockKV - expected;
    spin_until([&] { return ptx::load_acquire(turn) == expected; });
  }

  // Follows a barrier that follows the adds.
  DEVICE void pass_turn() const {
    if (Config::kDeterministic && threadIdx.x == 0 && shared_.turn) {
      ptx::add_release(shared_.turn, shared_.advance);
    }
  }

  template <int kColumns, class Grid>
  DEVICE void store(const Tensor& target, const Tensor& sum, Grid grid, typename Grid::Part& part,
                    float factor) const {
    if (!grid.has_part()) return;
    if (sum.data) return add_part<kColumns>(sum, tile_.key_head, tile_.first_key, grid, part);
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int key = tile_.first_key + grid.row() + 16 * strip + strip_row(r);
        if (key >= tile_.visibility.keys) clear_row(part[strip], r);
        KVElement* row = batch_.at<KVElement>(target, tile_.key_head, key, grid.column());
        store_row(key < target.rows ? row : nullptr, part[strip], r, factor,
                  kColumns - grid.column());
      }
    }
  }

  Shared& shared_ = shared_memory<Shared>();
  const KeyTile& tile_ = shared_.tile;
  const Batch& batch_ = tile_.batch;
  const Call& call_;
  const Gradients& gradients_;
  const Tensor& adders_;
  u32 warp_ = warp_index();
  ScoreGrid score_grid_{warp_};
  QueryGrid query_grid_{warp_};
  KeyGrid key_grid_{warp_};
  ValueGrid value_grid_{warp_};
  KeyGrid::Part dk_ = {};
  ValueGrid::Part dv_ = {};
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  if (passes_over_all(call)) return;
  if (warp_index() == 0) {
    // A tile may wait only for tiles that have started.
    int ticket = Config::kDeterministic ? start_order(params.tile_queue) : blockIdx.x;
    if (lane_index() == 0) {
      Shared& shared = shared_memory<Shared>();
      TileIndex index = tile_index_of(params.order, ticket);
      shared.tile = KeyTile(call, params.gradients, index, params.splits);
      shared.turn = nullptr;
    }
  }
  if (threadIdx.x == 32)
    shared_memory<Shared>().has_far_rows = has_far_rows(params.call, params.gradients);
  __syncthreads();
  const KeyTile& tile = shared_memory<Shared>().tile;
  if (is_passed_over(call, tile.batch, tile.key_head)) return;
  Worker worker(params);
  with_far_rows(shared_memory<Shared>().has_far_rows,
                [&](auto far) { worker.accumulate<decltype(far)::kIsSet>(); });
  worker.store();
}
