// The loop of a kernel that adds up the gradients of many blocks of scores, its terms, after any
// family's backward pass. Where tiles alone would leave the card idle, several CTAs share a tile's
// terms, each as one part.
#pragma once

#include "sm80/derivatives.h"

namespace sdpa {

// A block of scores in the whole call.
struct Site {
  Batch batch;
  ScoreBlock block;
};

// The axes of the scores that tiles count through. Terms count through the others.
struct TiledAxes {
  bool keys, queries, heads, batch[kBatchAxes];
};

// Each kernel defines it.
DEVICE TiledAxes tiled_axes(const Params& params);

// Calls `axis(coordinate, is_tiled, count, unit)` for each axis.
template <class Axis>
DEVICE void for_axes(const Params& params, Site& site, Axis&& axis) {
  const Call& call = params.call;
  TiledAxes tiled = tiled_axes(params);
  axis(site.block.first_key, tiled.keys, ceil_div(call.keys, kBlockKV), kBlockKV);
  axis(site.block.first_query, tiled.queries, ceil_div(call.queries, kBlockQ), kBlockQ);
  axis(site.block.head, tiled.heads, call.heads, 1);
#pragma unroll
  for (int i = kBatchAxes - 1; i >= 0; --i) {
    axis(site.batch.index[i], tiled.batch[i], call.out.batch[i], 1);
  }
}

// Sets the coordinates that a tile's or a term's number names. Returns how often it wrapped round.
template <bool kOfTile>
DEVICE u32 locate(const Params& params, u32 number, Site& site) {
  for_axes(params, site, [&](int& coordinate, bool is_tiled, u32 count, int unit) {
    if (is_tiled != kOfTile) return;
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

// What a CTA works on. It lies in shared memory: the main loop has no registers left for it.
struct Share {
  Site site;
  int part, terms;

  // The whole CTA calls it.
  DEVICE void find(const Params& params) {
    if (threadIdx.x == 0) {
      Share share = {{Batch(params.call, 0), {}}, 0, 1};
      share.part = locate<true>(params, blockIdx.x, share.site);
      for_axes(params, share.site,
               [&](int&, bool is_tiled, int count, int) { share.terms *= is_tiled ? 1 : count; });
      *this = share;
    }
    __syncthreads();
  }
};

// It lies in shared memory too.
class TermLoop {
 public:
  // Calls `add(term, stage, grid)` for each term that is not empty, and `start()` before the first.
  template <class Start, class Add>
  DEVICE void run(const Params& params, const Share& share, Start start, Add add) {
    Grid grid{u32(warp_index())};
    bool has_started = false;
    // Parts take turns, which shares out the visible terms evenly.
    for (int first = share.part; first < share.terms; first += 32 * params.parts) {
      if (warp_index() == 0) list(params, share, first + lane_index() * params.parts);
      __syncthreads();
      if (u32 count = count_) {
        if (!has_started) start();
        has_started = true;
        load(params.call, 0);
        for (u32 index = 0; index < count; ++index) {
          Stage& stage = stages_[index % kStages];
          ptx::wait_copies<0>();
          stage.keys.round();
          stage.queries.round();
          __syncthreads();
          if (kStages > 1 && index + 1 < count) load(params.call, index + 1);
          if (grid.has_part()) add(terms_[index], stage, grid);
          if (kStages == 1 && index + 1 < count) {
            __syncthreads();
            load(params.call, index + 1);
          }
        }
      }
      __syncthreads();
    }
  }

 private:
  DEVICE void list(const Params& params, const Share& share, int number) {
    Site site = share.site;
    locate<false>(params, number, site);
    Term term = Term::at(params, site);
    bool is_needed = number < share.terms && term.site.block.cover != Cover::kEmpty;
    u32 needed = __ballot_sync(kAllLanes, is_needed);
    if (is_needed) terms_[__popc(needed & ((1u << lane_index()) - 1))] = term;
    if (lane_index() == 0) count_ = __popc(needed);
  }

  DEVICE void load(const Call& call, u32 index) {
    const Term& term = terms_[index];
    Stage& stage = stages_[index % kStages];
    int keys = term.visibility.keys - term.site.block.first_key;
    int queries = term.visibility.queries - term.site.block.first_query;
    stage.keys.load(call, term.key, term.value, 0, keys);
    stage.queries.load(call, term.query, term.d_out, 0, queries);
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

  Stage stages_[kStages];
  Term terms_[32];  // those of a round that are not empty
  int count_;
};

}  // namespace sdpa
