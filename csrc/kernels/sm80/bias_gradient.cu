// The bias's gradient, after any family's backward pass.
//
// A block takes one tile of the bias, and adds up the gradients of all the blocks of scores that it
// broadcasts to: its terms. Where that would leave the card idle, several blocks share the terms,
// and each writes a part that the caller adds.
//
// The prelude gives kBlockQ, kBlockKV, kStages and Result, the type written.
#include "sm80/derivatives.h"

namespace sdpa {

struct Params {
  Gradients gradients;
  Tensor d_bias;  // [part and head, query, key]
  Call call;
  int parts;
  int stats_block;  // the `block` of the row stats' origin
};

struct Stage {
  KeySide keys;
  QuerySide queries;
};

union Shared {
  Stage stages[kStages];
  float sums[kBlockQ][kBlockKV + 4];  // the padding keeps a warp's writes in different banks
};

using Grid = WarpGrid<kBlockKV, kBlockQ>;
// A warp goes through its part in slices, as the bias and the sums take half of its registers.
constexpr int kSlice = Grid::kWidth < 32 ? Grid::kWidth : 32;

// Takes the lowest digit off a number in a mixed radix.
DEVICE int take_digit(u32& number, u32 radix) {
  if (radix == 1) return 0;
  u32 digit = number % radix;
  number /= radix;
  return digit;
}

// A block of scores and its batch entry.
struct Term {
  Batch batch;
  ScoreBlock block;
};

// The tiles and the terms of one tile both count through the axes of the scores: tiles through
// those that the bias has, and terms through the others.
class Axes {
 public:
  DEVICE Axes(const Params& params) : call_(params.call), params_(params) {}

  // Sets the coordinates that `number` names, and leaves what remains of it.
  template <bool kOfTile>
  DEVICE void locate(u32& number, Term& term) const {
    visit(term, [&](int& coordinate, bool in_bias, int count, int unit) {
      if (in_bias == kOfTile) coordinate = take_digit(number, count) * unit;
    });
  }

  DEVICE int terms(Term term) const {
    int product = 1;
    visit(term, [&](int&, bool in_bias, int count, int) { product *= in_bias ? 1 : count; });
    return product;
  }

 private:
  template <class Visit>
  DEVICE void visit(Term& term, Visit&& axis) const {
    const Tensor& bias = params_.d_bias;
    axis(term.block.first_key, bias.columns > 1, ceil_div(call_.keys(), kBlockKV), kBlockKV);
    axis(term.block.first_query, bias.rows > 1, ceil_div(call_.queries(), kBlockQ), kBlockQ);
    axis(term.block.head, call_.bias.heads > 1, call_.heads(), 1);
#pragma unroll
    for (int i = kBatchAxes - 1; i >= 0; --i) {
      axis(term.batch.index[i], bias.batch[i] > 1, call_.out.batch[i], 1);
    }
  }

  const Call& call_;
  const Params& params_;
};

// Carries a term's row stats to shared memory. Their origin rules out aligned copies.
class StatsInFlight {
 public:
  DEVICE void load(const Params& params, const Term& term, int live) {
    int query = term.block.first_query + threadIdx.x;
    int position = query - origin_of(params.call.query_lengths, live, params.stats_block);
    const Tensor& stats = params.gradients.row_stats;
    const float* first = term.batch.at<const float>(stats, term.block.head, 0, position);
#pragma unroll
    for (int stat = 0; stat < kStats; ++stat) {
      values_[stat] = 0;
      if (threadIdx.x < kBlockQ && query < live) {
        values_[stat] = __ldg(first + stat * stats.row_stride);
      }
    }
  }

  DEVICE void store(QuerySide& queries) const {
    if (threadIdx.x >= kBlockQ) return;
#pragma unroll
    for (int stat = 0; stat < kStats; ++stat) queries.stats[stat][threadIdx.x] = values_[stat];
  }

 private:
  float values_[kStats];
};

// A warp's part of the tile.
class Part {
 public:
  DEVICE Part(const Call& call, const Term& tile) {
    if (!grid_.has_part()) return;
    Visibility all = {call.queries(), call.keys(), 0, 0};
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
      BiasReader read(call, tile.batch, all,
                      tile.block.fragment(grid_.row() + 16 * strip, grid_.column()));
#pragma unroll
      for (int i = 0; i < Grid::kWidth / 2; ++i) bias_[strip][i] = read(i);
    }
  }

  DEVICE void add(const Call& call, const Term& term, Stage& stage) {
    if (!grid_.has_part()) return;
    constexpr int kCount = kSlice / 2;
    Visibility visibility = Visibility::of(call, term.batch);
    Scores scores = Scores::of(call, term.batch);
#pragma unroll
    for (int first = 0; first < Grid::kWidth / 2; first += kCount) {
      int column = grid_.column() + 2 * first;
      Derivatives<Respect::kLogit, Grid::kStrips, kCount> slice(
          call, term.batch, visibility, scores, term.block, stage.keys, stage.queries, grid_.row(),
          column, [&](int strip) { return [&, strip](int i) { return bias_[strip][first + i]; }; });
      // Past the live queries the bias may be NaN.
      int live_columns = visibility.queries - term.block.first_query - column;
      if (live_columns < kSlice) {
        auto live = Bits<kCount>::before(live_columns);
#pragma unroll
        for (int strip = 0; strip < Grid::kStrips; ++strip) {
          Bits<kCount>{{live, live}}.fill_unset(slice.d_scores[strip], 0);
        }
      }
#pragma unroll
      for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums_[strip][first + i] += slice.d_scores[strip][i];
      }
    }
  }

  DEVICE void publish(Shared& shared) const {
    if (!grid_.has_part()) return;
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < Grid::kWidth / 2; ++i) {
        int key = grid_.row() + 16 * strip + strip_row(row_of(i));
        shared.sums[grid_.column() + strip_column(slot_of(i))][key] = sums_[strip][i];
      }
    }
  }

 private:
  Grid grid_;
  Grid::Part bias_, sums_ = {};
};

template <class T>
DEVICE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    return T{u16(ptx::pack<T>(x, 0))};
  }
}

// Adds up the tile along the axes that the bias lacks, and writes it.
DEVICE void write_tile(const Tensor& d_bias, const Term& tile, int head, Shared& shared) {
  int thread = threadIdx.x;
  if (d_bias.rows == 1) {
    if (thread < kBlockKV) {
      for (int i = 1; i < kBlockQ; ++i) shared.sums[0][thread] += shared.sums[i][thread];
    }
    __syncthreads();
  }
  if (d_bias.columns == 1) {
    if (thread < kBlockQ) {
      for (int j = 1; j < kBlockKV; ++j) shared.sums[thread][0] += shared.sums[thread][j];
    }
    __syncthreads();
  }
  int j = thread % kBlockKV, key = tile.block.first_key + j;
  if (key >= d_bias.columns) return;
  Result* column = tile.batch.at<Result>(d_bias, head, tile.block.first_query, key);
  int rows = min(kBlockQ, d_bias.rows - tile.block.first_query);
#pragma unroll 8
  for (int i = thread / kBlockKV; i < rows; i += kThreads / kBlockKV) {
    column[i * d_bias.row_stride] = from_float<Result>(shared.sums[i][j]);
  }
}

DEVICE void sum_tile(const Params& params) {
  const Call& call = params.call;
  Shared& shared = ptx::shared_memory<Shared>();
  Axes axes(params);
  Term tile = {Batch(call, 0), {}};
  u32 part = blockIdx.x;
  axes.locate<true>(part, tile);

  // Parts take turns, which shares out the visible terms evenly.
  auto term_at = [&](int index, Cover cover) {
    Term term = tile;
    u32 number = index * params.parts + part;
    axes.locate<false>(number, term);
    term.block.cover = cover;
    return term;
  };
  BlockWalk walk(ceil_div(axes.terms(tile) - part, params.parts), [&](int index) {
    auto [batch, block] = term_at(index, Cover::kEmpty);
    return Visibility::of(call, batch)
        .cover(call, batch, {block.head, block.head + 1},
               {block.first_query, block.first_query + kBlockQ},
               {block.first_key, block.first_key + kBlockKV});
  });
  StatsInFlight stats;
  auto load_next = [&](Stage& stage) {
    Block next = walk.next();
    Term term = term_at(next.index, next.cover);
    if (next.exists()) {
      auto& [batch, block] = term;
      Visibility live = Visibility::of(call, batch);
      stage.keys.load(call, batch, block.head / call.group(), block.first_key, live.keys);
      stage.queries.load(call, params.gradients, batch, block.head, block.first_query,
                         live.queries);
      ptx::commit_copies();
      stats.load(params, term, live.queries);
    }
    return term;
  };

  Term term = load_next(shared.stages[0]);
  Part sums(call, tile);
  for (int index = 0; term.block.cover != Cover::kEmpty; index = (index + 1) % kStages) {
    Stage& stage = shared.stages[index];
    stats.store(stage.queries);
    ptx::wait_copies<0>();
    stage.keys.round();
    stage.queries.round();
    __syncthreads();
    Term current = term;
    if (kStages > 1) term = load_next(shared.stages[(index + 1) % kStages]);
    sums.add(call, current, stage);
    if (kStages == 1) {
      __syncthreads();
      term = load_next(stage);
    }
  }
  __syncthreads();
  sums.publish(shared);
  __syncthreads();
  write_tile(params.d_bias, tile, part * call.bias.heads + tile.block.head, shared);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::sum_tile(params);
}
