// The bias's gradient, after any family's backward pass.
//
// A CTA takes one tile of the bias, and adds up the gradients of all the blocks of scores that it
// broadcasts to: its terms. Where that would leave the card idle, several CTAs share the terms,
// and each writes a part that the caller adds.
//
// `Result` is the type written.
#include "sm80/derivatives.h"

namespace sdpa {

// A block of scores in the whole call.
struct Site {
  Batch batch;
  ScoreBlock block;
};

// Tiles count through the axes of the scores that the bias has, and terms through the others.
// `axis(coordinate, in_bias, count, unit)` is called for each.
template <class Axis>
DEVICE void for_axes(const Params& params, Site& site, Axis&& axis) {
  const Call& call = params.call;
  const Tensor& bias = params.d_bias;
  axis(site.block.first_key, bias.columns > 1, ceil_div(call.keys, kBlockKV), kBlockKV);
  axis(site.block.first_query, bias.rows > 1, ceil_div(call.queries, kBlockQ), kBlockQ);
  axis(site.block.head, call.bias.heads > 1, call.heads, 1);
#pragma unroll
  for (int i = kBatchAxes - 1; i >= 0; --i) {
    axis(site.batch.index[i], bias.batch[i] > 1, call.out.batch[i], 1);
  }
}

// Sets the coordinates that a tile's or a term's number names. Returns how often it wrapped round.
template <bool kOfTile>
DEVICE u32 locate(const Params& params, u32 number, Site& site) {
  for_axes(params, site, [&](int& coordinate, bool in_bias, u32 count, int unit) {
    if (in_bias != kOfTile) return;
    coordinate = number % count * unit;
    number /= count;
  });
  return number;
}

// Lanes work out 32 terms at once, which keeps this arithmetic out of the main loop.
struct alignas(16) Term {
  Visibility visibility;
  Scores scores;
  const KVElement *key, *value;  // the block's first rows
  const QElement* query;
  const OutElement* d_out;
  const float* stats;  // the strip of the first row
  Site site;
  u32 stats_row;  // that row's place in it

  static DEVICE Term at(const Params& params, Site site) {
    const Call& call = params.call;
    const Gradients& gradients = params.gradients;
    auto& [batch, block] = site;
    Visibility visibility = Visibility::of(call, batch);
    Span queries = {block.first_query, block.first_query + kBlockQ};
    block.cover = visibility.cover(call, batch, {block.head, block.head + 1}, queries,
                                   {block.first_key, block.first_key + kBlockKV});
    if (block.cover == Cover::kFull && queries.end > visibility.queries) block.cover = Cover::kEdge;
    int key_head = block.head / call.group;
    u32 position =
        queries.begin - origin_of(call.query_lengths, visibility.queries, params.stats_block);
    return {visibility,
            Scores::of(call, batch),
            batch.at<KVElement>(call.key, key_head, block.first_key),
            batch.at<KVElement>(call.value, key_head, block.first_key),
            batch.at<QElement>(call.query, block.head, queries.begin),
            batch.at<OutElement>(gradients.d_out, block.head, queries.begin),
            batch.at<float>(gradients.row_stats, block.head, position / 16),
            site,
            position % 16};
  }
};

using Grid = WarpGrid<kBlockKV, kBlockQ>;
constexpr int kCount = Grid::kWidth / 2;

struct Stage {
  KeySide keys;
  QuerySide queries;
};

// What a CTA works on.
struct Share {
  Site site;
  int part, terms;
};

struct Shared {
  union {
    struct {
      Stage stages[kStages];
      BiasBlock<true> bias;
      Term terms[32];  // those of a round that are not empty
      int count;
    } loop;
    float sums[kBlockQ][kBlockKV + 4];  // the padding keeps a warp's writes in different banks
  };
  Share share;  // the main loop has no registers left for it
};

template <class T>
DEVICE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    return T{u16(ptx::pack<T>(x, 0))};
  }
}

class BiasTile {
 public:
  DEVICE BiasTile(const Params& params) : params_(params), call_(params.call) {
    if (threadIdx.x == 0) {
      Share share = {{Batch(call_, 0), {}}, 0, 1};
      share.part = locate<true>(params, blockIdx.x, share.site);
      for_axes(params, share.site,
               [&](int&, bool in_bias, int count, int) { share.terms *= in_bias ? 1 : count; });
      shared_.share = share;
    }
    __syncthreads();
  }

  DEVICE void run() {
    bool has_bias = false;
    // Parts take turns, which shares out the visible terms evenly.
    for (int first = share_.part; first < share_.terms; first += 32 * params_.parts) {
      if (warp_index() == 0) list_terms(first + lane_index() * params_.parts);
      __syncthreads();
      if (int count = shared_.loop.count) {
        if (!has_bias) load_bias();
        has_bias = true;
        load(0);
        add_terms(count);
      }
      __syncthreads();
    }
    write();
  }

 private:
  DEVICE void list_terms(int number) {
    Site site = share_.site;
    locate<false>(params_, number, site);
    Term term = Term::at(params_, site);
    bool is_needed = number < share_.terms && term.site.block.cover != Cover::kEmpty;
    u32 needed = __ballot_sync(kAllLanes, is_needed);
    if (is_needed) shared_.loop.terms[__popc(needed & ((1u << lane_index()) - 1))] = term;
    if (lane_index() == 0) shared_.loop.count = __popc(needed);
  }

  DEVICE void load_bias() {
    auto& [batch, block] = share_.site;
    const Tensor& bias = call_.bias;
    if constexpr (kStagedBias) {
      auto* start = batch.at<BiasElement>(bias, block.head, 0, block.first_key);
      shared_.loop.bias.load(
          call_, block.first_key,
          strided_rows(start, bias.row_stride, block.first_query, call_.queries));
    } else {
      auto& tile = shared_.loop.bias.tile;
      u32 j = threadIdx.x % kBlockKV, bytes = j * sizeof(BiasElement);
      int key = min(block.first_key + int(j), call_.keys - 1);
#pragma unroll 16
      for (int i = threadIdx.x / kBlockKV; i < kBlockQ; i += kThreads / kBlockKV) {
        int query = min(block.first_query + i, call_.queries - 1);
        tile.at<BiasElement>(tile.offset(i, bytes / 16) + bytes % 16) =
            *batch.at<BiasElement>(bias, block.head, query, key);
      }
    }
  }

  DEVICE void load(u32 index) {
    const Term& term = shared_.loop.terms[index];
    Stage& stage = shared_.loop.stages[index % kStages];
    int keys = term.visibility.keys - term.site.block.first_key;
    int queries = term.visibility.queries - term.site.block.first_query;
    stage.keys.load(call_, term.key, term.value, 0, keys);
    stage.queries.load(call_, term.query, term.d_out, 0, queries);
    // The stats' origin rules out wider copies.
    if (u32 row = threadIdx.x; row < kBlockQ) {
      const float* source = term.stats + stat_index(term.stats_row + row, Stat(0));
      u32 target = ptx::shared_address(stage.queries.stats.values + stat_index(row, Stat(0)));
#pragma unroll
      for (int stat = 0; stat < kStats; ++stat) {
        int index = stat_index(0, Stat(stat));
        ptx::copy_word_async(target + 4 * index, source + index, int(row) < queries);
      }
    }
    ptx::commit_copies();
  }

  DEVICE void add_terms(u32 count) {
    for (u32 index = 0; index < count; ++index) {
      Stage& stage = shared_.loop.stages[index % kStages];
      ptx::wait_copies<0>();
      stage.keys.round();
      stage.queries.round();
      __syncthreads();
      if (kStages > 1 && index + 1 < count) load(index + 1);
      if (grid_.has_part()) add(shared_.loop.terms[index], stage);
      if (kStages == 1 && index + 1 < count) {
        __syncthreads();
        load(index + 1);
      }
    }
  }

  DEVICE void add(const Term& term, Stage& stage) {
    Derivatives<Wanted::kLogits, false, Grid::kStrips, kCount> part(
        call_, term.site.batch, term.visibility, term.scores, term.site.block, stage.keys,
        stage.queries, shared_.loop.bias, grid_.row(), grid_.column(), 1);
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums_[strip][i] += part.ds[strip][i];
    }
  }

  // Adds up the tile along the axes that the bias lacks, and writes it.
  DEVICE void write() {
    auto& sums = shared_.sums;
    const Tensor& d_bias = params_.d_bias;
    int thread = threadIdx.x;
    if (grid_.has_part()) {
#pragma unroll
      for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          int key = grid_.row() + 16 * strip + strip_row(row_of(i));
          sums[grid_.column() + strip_column(slot_of(i))][key] = sums_[strip][i];
        }
      }
    }
    __syncthreads();
    if (d_bias.rows == 1) {
      for (int i = 1; i < kBlockQ && thread < kBlockKV; ++i) sums[0][thread] += sums[i][thread];
      __syncthreads();
    }
    if (d_bias.columns == 1) {
      for (int j = 1; j < kBlockKV && thread < kBlockQ; ++j) sums[thread][0] += sums[thread][j];
      __syncthreads();
    }
    auto& [batch, block] = share_.site;
    int j = thread % kBlockKV;
    if (block.first_key + j >= d_bias.columns) return;
    Result* column = batch.at<Result>(d_bias, share_.part * call_.bias.heads + block.head,
                                      block.first_query, block.first_key + j);
    int rows = min(kBlockQ, d_bias.rows - block.first_query);
#pragma unroll 8
    for (int i = thread / kBlockKV; i < rows; i += kThreads / kBlockKV) {
      column[i * d_bias.row_stride] = from_float<Result>(sums[i][j]);
    }
  }

  Shared& shared_ = shared_memory<Shared>();
  const Params& params_;
  const Call& call_;
  const Share& share_ = shared_.share;
  Grid grid_{u32(warp_index())};
  Grid::Part sums_ = {};
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::BiasTile(params).run();
}
