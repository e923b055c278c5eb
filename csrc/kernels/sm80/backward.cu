// The backward pass on mma.sync, between common/prepare.cu and common/finish.cu.
//
// A tile is a block of keys. It keeps dK and dV in registers while it steps through the blocks of
// queries, of all its query heads, and adds each step's dQ to a float32 sum. Weights and their
// gradients pass through shared memory, so that each matmul has the split among warps that suits
// it.
//
// The prelude gives kBlockQ, kBlockKV, kStages and kDeterministic.
#include "common/scheduler.h"
#include "sm80/derivatives.h"

namespace sdpa {

struct Params {
  Gradients gradients;
  Tensor tile_queue;
  Call call;
  int splits;  // how many tiles share the query heads of one block of keys
  int section_width;
};

struct Shared {
  KeySide keys;
  QuerySide queries[kStages];
  Tile<Element, kBlockKV, kBlockQ> weights, d_scores;
  int ticket;
};

constexpr int kHeadWidth = decltype(KeySide::keys)::kWidth;
constexpr int kValueWidth = decltype(KeySide::values)::kWidth;
using ScoreGrid = WarpGrid<kBlockKV, kBlockQ>;
using QueryGrid = WarpGrid<kBlockQ, kHeadWidth>;
using KeyGrid = WarpGrid<kBlockKV, kHeadWidth>;
using ValueGrid = WarpGrid<kBlockKV, kValueWidth>;

// Adds a warp's part of a block that starts at `position` to a sum that is kColumns wide.
template <int kColumns, class Grid>
DEVICE void add_part(const Tensor& sum, const Batch& batch, int head, int position, Grid grid,
                     const typename Grid::Part& part) {
#pragma unroll
  for (int strip = 0; strip < Grid::kStrips; ++strip) {
    float* target = sum_of(sum, batch, head, u32(position + grid.row()) / 16 + strip) +
                    grid.column() / 8 * kSumStep;
#pragma unroll
    for (int j = 0; j < Grid::kWidth / 8; ++j) {
      if (Grid::kAcross * Grid::kWidth == kColumns || grid.column() + 8 * j < kColumns) {
        add_to_sum(target + j * kSumStep, part[strip] + 4 * j);
      }
    }
  }
}

class KeyTile {
 public:
  DEVICE KeyTile(const Params& params, Place place)
      : call_(params.call),
        gradients_(params.gradients),
        batch_(call_, place.stream / (call_.key_heads() * params.splits)),
        visibility_(Visibility::of(call_, batch_)),
        heads_(call_.group() / params.splits),
        first_head_(place.stream % (call_.key_heads() * params.splits) * heads_),
        first_key_(place.rank * kBlockKV) {}

  DEVICE void run() {
    Scores scores = Scores::of(call_, batch_);
    Span seeing = visibility_.queries_seeing({first_key_, first_key_ + kBlockKV});
    int last_block = (seeing.end - 1 - origin()) / kBlockQ;
    int blocks = seeing.empty() ? 0 : last_block + 1 - (seeing.begin - origin()) / kBlockQ;
    // From the last queries down: under a causal mask, that is the order in which earlier tiles
    // reach them too, so ordered adds seldom wait.
    auto step_at = [&](u32 index, Cover cover) {
      int block = last_block - index / heads_;
      return ScoreBlock{int(first_head_ + index % heads_), origin() + block * kBlockQ, first_key_,
                        cover};
    };
    BlockWalk walk(blocks * heads_,
                   [&](int index) { return cover(step_at(index, Cover::kEmpty), first_key_); });
    auto next_step = [&] {
      Block block = walk.next();
      return step_at(block.index, block.cover);
    };

    KeyGrid::Part d_key = {};
    ValueGrid::Part d_value = {};
    ScoreBlock step = next_step();
    if (step.cover != Cover::kEmpty) {
      shared_.keys.load(call_, batch_.at<Element>(call_.key, key_head()),
                        batch_.at<Element>(call_.value, key_head()), first_key_, visibility_.keys);
      load(step, shared_.queries[0]);
      ptx::wait_copies<0>();
      shared_.keys.round();
    }
    for (int stage = 0; step.cover != Cover::kEmpty; stage = (stage + 1) % kStages) {
      QuerySide& queries = shared_.queries[stage];
      ScoreBlock next = next_step();
      ptx::wait_copies<0>();
      queries.round();
      __syncthreads();
      pass_turn();
      if (kStages > 1) load(next, shared_.queries[(stage + 1) % kStages]);
      differentiate(step, scores, queries);
      await_turn(step);
      __syncthreads();
      if (kStages > 1) add_d_query(step);
      accumulate(d_value, value_grid_, shared_.weights, queries.d_out);
      accumulate(d_key, key_grid_, shared_.d_scores, queries.queries);
      if (kStages == 1) {
        // dQ needs nothing of the queries' side, so the next one loads behind it.
        __syncthreads();
        load(next, queries);
        add_d_query(step);
      }
      step = next;
    }
    if constexpr (kDeterministic) {
      __syncthreads();
      pass_turn();
    }
    store<kHeadDim>(gradients_.d_key, gradients_.key_sum, key_grid_, d_key, scores.scale);
    store<kValueDim>(gradients_.d_value, gradients_.value_sum, value_grid_, d_value,
                     call_.dropout_gain);
  }

 private:
  DEVICE int key_head() const { return first_head_ / call_.group(); }
  DEVICE int origin() const { return origin_of(call_.query_lengths, visibility_.queries, kBlockQ); }
  DEVICE int position(const ScoreBlock& step) const { return step.first_query - origin(); }

  DEVICE Cover cover(const ScoreBlock& step, int first_key) const {
    return visibility_.cover(call_, batch_, {step.head, step.head + 1},
                             {step.first_query, step.first_query + kBlockQ},
                             {first_key, first_key + kBlockKV});
  }

  DEVICE void load(const ScoreBlock& step, QuerySide& queries) const {
    if (step.cover == Cover::kEmpty) return;
    queries.load(call_, batch_.at<Element>(call_.query, step.head),
                 batch_.at<Element>(gradients_.d_out, step.head), step.first_query,
                 visibility_.queries);
    u32 stat = threadIdx.x / (kBlockQ / 4), column = threadIdx.x % (kBlockQ / 4) * 4;
    if (stat < kStats) {
      const float* source =
          batch_.at<const float>(gradients_.row_stats, step.head, stat, position(step) + column);
      ptx::copy_async(ptx::shared_address(&queries.stats[stat][column]), source, true);
    }
    ptx::commit_copies();
  }

  DEVICE void differentiate(const ScoreBlock& step, const Scores& scores, QuerySide& queries) {
    if (!score_grid_.has_part()) return;
    int row = score_grid_.row(), column = score_grid_.column();
    auto bias_of = [&](int strip) {
      return BiasReader(call_, batch_, visibility_, step.fragment(row + 16 * strip, column));
    };
    Derivatives<Respect::kProduct, ScoreGrid::kStrips, ScoreGrid::kWidth / 2> part(
        call_, batch_, visibility_, scores, step, shared_.keys, queries, row, column, bias_of);
#pragma unroll
    for (int strip = 0; strip < ScoreGrid::kStrips; ++strip) {
      shared_.weights.store(row + 16 * strip, column, part.weights[strip]);
      shared_.d_scores.store(row + 16 * strip, column, part.d_scores[strip]);
    }
  }

  template <class Grid, class Left, class Right>
  static DEVICE void accumulate(typename Grid::Part& part, Grid grid, Left& left, Right& right) {
    if (grid.has_part())
      multiply(part, rows_of(left, grid.row()), columns_of(right, grid.column()));
  }

  DEVICE void add_d_query(const ScoreBlock& step) const {
    if (!query_grid_.has_part()) return;
    QueryGrid::Part part = {};
    multiply(part, columns_of(shared_.d_scores, query_grid_.row()),
             columns_of(shared_.keys.keys, query_grid_.column()));
    add_part<kHeadDim>(gradients_.query_sum, batch_, step.head, position(step), query_grid_, part);
  }

  // Tiles add to a block of dQ in the order of their keys. The block's counter says
  // where the keys of the last tile that did so end.
  DEVICE void await_turn(const ScoreBlock& step) {
    if (!kDeterministic || warp_index() != 0) return;
    Span seen = visibility_.keys_seen_by({step.first_query, step.first_query + kBlockQ});
    BlockWalk earlier(first_key_ / kBlockKV - seen.begin / kBlockKV,
                      [&](int back) { return cover(step, first_key_ - (back + 1) * kBlockKV); });
    Block previous = earlier.next();
    u32 expected = previous.exists() ? first_key_ - previous.index * kBlockKV : 0;
    turn_ = batch_.at<u32>(gradients_.adders, step.head, position(step) / 16);
    advance_ = first_key_ + kBlockKV - expected;
    if (lane_index() == 0) {
      while (ptx::load_acquire(turn_) != expected) {
      }
    }
  }

  // Follows a barrier that follows the adds.
  DEVICE void pass_turn() const {
    if (kDeterministic && threadIdx.x == 0 && turn_) ptx::add_release(turn_, advance_);
  }

  template <int kColumns, class Grid>
  DEVICE void store(const Tensor& target, const Tensor& sum, Grid grid, typename Grid::Part& part,
                    float factor) const {
    if (!grid.has_part()) return;
    if (sum.data) return add_part<kColumns>(sum, batch_, key_head(), first_key_, grid, part);
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int key = first_key_ + grid.row() + 16 * strip + strip_row(r);
        if (key >= visibility_.keys) clear_row(part[strip], r);
        Element* row = batch_.at<Element>(target, key_head(), key, grid.column());
        store_row(key < target.rows ? row : nullptr, part[strip], r, factor,
                  kColumns - grid.column());
      }
    }
  }

  Shared& shared_ = ptx::shared_memory<Shared>();
  const Call& call_;
  const Gradients& gradients_;
  Batch batch_;
  Visibility visibility_;
  int heads_, first_head_, first_key_;
  ScoreGrid score_grid_;
  QueryGrid query_grid_;
  KeyGrid key_grid_;
  ValueGrid value_grid_;
  u32* turn_ = nullptr;
  u32 advance_ = 0;
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  int streams = call.batch_size() * call.key_heads() * params.splits;
  int ranks = ceil_div(call.keys(), kBlockKV);
  int ticket = blockIdx.x;
  if constexpr (kDeterministic) {
    // Blocks need not start in order, and a tile may wait only for tiles that have started.
    // Each block draws once, as it would from a queue with nothing in it.
    int& drawn = ptx::shared_memory<Shared>().ticket;
    if (warp_index() == 0) {
      ticket = TileQueue<true>(params.tile_queue, 0).first();
      if (lane_index() == 0) drawn = ticket;
    }
    __syncthreads();
    ticket = drawn;
  }
  KeyTile(params, place_of(ticket, streams, ranks, params.section_width)).run();
}
