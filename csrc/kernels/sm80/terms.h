// The loop of a kernel that adds up the gradients of many blocks of scores, its terms, beside any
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

// The blocks of scores of a call, numbered as tiles and terms. C has kBlockQ and kBlockKV.
template <class C>
struct Numbering {
  const Call& call;
  TiledAxes tiled;

  // Calls `axis(coordinate, is_tiled, count, unit)` for each axis.
  template <class Axis>
  DEVICE void for_axes(Site& site, Axis&& axis) const {
    axis(site.block.first_key, tiled.keys, ceil_div(call.keys, C::kBlockKV), C::kBlockKV);
    axis(site.block.first_query, tiled.queries, ceil_div(call.queries, C::kBlockQ), C::kBlockQ);
    axis(site.block.head, tiled.heads, call.heads, 1);
#pragma unroll
    for (int i = kBatchAxes - 1; i >= 0; --i) {
      axis(site.batch.index[i], tiled.batch[i], call.out.batch[i], 1);
    }
  }

  // Sets the coordinates that a tile's or a term's number names. Returns how often it wrapped
  // round.
  template <bool kOfTile>
  DEVICE u32 locate(u32 number, Site& site) const {
    for_axes(site, [&](int& coordinate, bool is_tiled, u32 count, int unit) {
      if (is_tiled != kOfTile) return;
      coordinate = number % count * unit;
      number /= count;
    });
    return number;
  }
};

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

  template <class C>
  static DEVICE Term at(const typename C::Params& params, Site site) {
    const Call& call = params.call;
    const auto& gradients = params.gradients;
    auto& [batch, block] = site;
    Visibility visibility = Visibility::of(call, batch);
    Span queries = {block.first_query, block.first_query + C::kBlockQ};
    block.cover = visibility.cover(call, batch, {block.head, block.head + 1}, queries,
                                   {block.first_key, block.first_key + C::kBlockKV});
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

// What a CTA works on. The main loop has no registers left for it.
struct Share {
  Site site;
  int part, terms;
};

struct TermRecords {
  Term terms[32];  // those of a round that are not empty
  int count;
  Share share;
};

// C also has kThreads and kStages. `Stage` holds the tiles of one term.
template <class C, class Stage>
class TermLoop {
 public:
  using Params = typename C::Params;
  using Grid = WarpGrid<C::kThreads, C::kBlockKV, C::kBlockQ>;

  // The whole CTA calls it, and it finds the Share of that number.
  DEVICE TermLoop(const Params& params, TiledAxes tiled, TermRecords& records, Stage* stages,
                  u32 number = blockIdx.x)
      : params_(params), numbering_{params.call, tiled}, records_(records), stages_(stages) {
    if (threadIdx.x == 0) {
      Share share = {{Batch(params.call, 0), {}}, 0, 1};
      share.part = numbering_.template locate<true>(number, share.site);
      numbering_.for_axes(share.site, [&](int&, bool is_tiled, int count, int) {
        share.terms *= is_tiled ? 1 : count;
      });
      records.share = share;
    }
    __syncthreads();
  }

  // Calls `add(term, stage, grid)` for each term that is not empty, and `start()` before the first.
  template <class Start, class Add>
  DEVICE void run(Start start, Add add) {
    const Share& share = records_.share;
    Grid grid{u32(warp_index())};
    bool has_started = false;
    // Parts take turns, which shares out the visible terms evenly.
    for (int first = share.part; first < share.terms; first += 32 * params_.parts) {
      if (warp_index() == 0) list(first + lane_index() * params_.parts);
      __syncthreads();
      if (u32 count = records_.count) {
        if (!has_started) start();
        has_started = true;
        load(0);
        for (u32 index = 0; index < count; ++index) {
          Stage& stage = stages_[index % C::kStages];
          ptx::wait_copies<0>();
          round_tiles<C::kThreads>(stage.keys, stage.values, stage.queries, stage.d_out);
          __syncthreads();
          if (C::kStages > 1 && index + 1 < count) load(index + 1);
          if (grid.has_part()) add(records_.terms[index], stage, grid);
          if (C::kStages == 1 && index + 1 < count) {
            __syncthreads();
            load(index + 1);
          }
        }
      }
      __syncthreads();
    }
  }

 private:
  DEVICE void list(int number) {
    Site site = records_.share.site;
    numbering_.template locate<false>(number, site);
    Term term = Term::at<C>(params_, site);
    bool is_needed = number < records_.share.terms && term.site.block.cover != Cover::kEmpty;
    u32 needed = __ballot_sync(kAllLanes, is_needed);
    if (is_needed) records_.terms[__popc(needed & ((1u << lane_index()) - 1))] = term;
    if (lane_index() == 0) records_.count = __popc(needed);
  }

  DEVICE void load(u32 index) {
    const Term& term = records_.terms[index];
    Stage& stage = stages_[index % C::kStages];
    int keys = term.visibility.keys - term.site.block.first_key;
    int queries = term.visibility.queries - term.site.block.first_query;
    load_keys<C::kThreads>(stage, params_.call, term.key, term.value, 0, keys);
    load_queries<C::kThreads>(stage, params_.call, term.query, term.d_out, 0, queries);
    // The stats' origin rules out wider copies.
    if (u32 row = threadIdx.x; row < C::kBlockQ) {
      const float* source = term.stats + stat_index(term.stats_row + row, Stat(0));
      u32 target = ptx::shared_address(stage.stats.values + stat_index(row, Stat(0)));
#pragma unroll
      for (int stat = 0; stat < kStats; ++stat) {
        int index = stat_index(0, Stat(stat));
        ptx::copy_word_async(target + 4 * index, source + index, int(row) < queries);
      }
    }
    ptx::commit_copies();
  }

  const Params& params_;
  Numbering<C> numbering_;
  TermRecords& records_;
  Stage* stages_;
};

}  // namespace sdpa
