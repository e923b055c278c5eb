// The tiles of a Hopper kernel whose CTAs own queries, and the blocks of keys that each visits.
#pragma once

#include "common/query_tile.h"
#include "prefix/search.h"
#include "prefix/tile.h"
#include "sm90/ragged_merge.h"

namespace sdpa {

// One block of keys for the current tile. A step with an empty cover ends the kernel.
struct alignas(16) KeyStep {
  int first_key;
  Cover cover;
  int is_last;  // of its tile
};

// C has the fields of QueryTiles (cuda/kernels/sm90/query_config.py).
template <class C>
struct QueryWalk {
  using Params = typename C::Params;
  // A tile holds whole tokens, so its last rows may be unused. Its keys are whole blocks.
  using Tile = typename Choice<C::kReadsPrefixes, PrefixTile<C>,
                               QueryTile<C, C::kUsedRows, C::kColumnAlignment>>::Type;

  // Tells whether the CTA may have tiles. All its threads call it, before they use shared memory.
  static DEVICE bool prepare(const Params& params) {
    if constexpr (C::kReadsPrefixes) {
      if (!may_have_shared_prefixes<C>(params)) return false;
      find_shared_prefixes<C>(params);
      return true;
    }
    if (kHasWorkList && !warp_any(blockIdx.x < tickets(params))) return false;
    if constexpr (kMerges) RaggedMerge<C>(params).announce();
    return true;
  }

  // Its kThreads consumers call it after their last tile.
  template <int kThreads>
  static DEVICE void finish(const Params& params, auto& shared_word) {
    if constexpr (kMerges) RaggedMerge<C>(params).template run<kThreads>(shared_word);
  }

  static DEVICE int tickets(const Params& params) {
    if constexpr (C::kReadsPrefixes) {
      return Tile::count(params);
    } else {
      return ticket_count(params.call, params.schedule);
    }
  }

  static DEVICE void describe(const Params& params, Tile& tile, int ticket)
    requires C::kReadsPrefixes
  {
    tile = Tile::at(params, ticket);
  }

  static DEVICE void describe(const Params& params, Tile& tile, int ticket)
    requires(!C::kReadsPrefixes)
  {
    if constexpr (kHasWorkList) ticket = by_key_heads(params.call, params.schedule, ticket);
    tile = Tile::at(params.call, params.schedule, ticket);
    if constexpr (kSelection) return;
    if (is_passed_over(params.call, tile.batch, tile.key_head)) tile.keys = {0, 0};
    // The last block ends at the last visible key, so none reaches past the live length, where a
    // NaN would spoil even a product with zero. Aligned blocks need zeros there instead: from TMA
    // outside the keys, and otherwise from the BlockLoader.
    int end = round_up(tile.keys.end, C::kAlignsBlocks ? C::kBlockKV : C::kStagesBias ? 8 : 1);
    tile.keys = {end - round_up(end - tile.keys.begin, C::kBlockKV), end};
  }

  static DEVICE auto blocks(const Params& params, const Tile& tile) {
    const Call& call = params.call;
    return walk_blocks(uniform(blocks_in(tile)), [&](int first, int last) {
      if (C::kColumnAlignment == kListed) return Cover::kLookup;  // its loads judge it
      int low = first_key(call, tile, kGoesDown ? last : first);
      int high = first_key(call, tile, kGoesDown ? first : last);
      if (kGoesDown && low > high) return Cover::kLookup;  // the stretch wraps round
      return tile.cover(call, {low, high + C::kBlockKV});
    });
  }

  // Where a tile's nth block starts. Unless keys are gathered, a list's blocks are whole ones.
  static DEVICE int first_key(const Call& call, const Tile& tile, int nth) {
    if constexpr (kSelection) return tile.list(call).key_at(tile.keys.begin + nth * C::kBlockKV);
    if constexpr (kGoesDown) {
      ModIndices indices = {call, tile.batch};
      int ahead = u32(indices.q(tile.queries.end - 1)) - indices.kv(tile.keys.begin);
      nth = clamp(ahead / C::kBlockKV, 0, blocks_in(tile) - 1) - nth;
      if (nth < 0) nth += blocks_in(tile);
    }
    return tile.keys.begin + nth * C::kBlockKV;
  }

 private:
  static constexpr bool kMerges = kHasWorkList && C::kSplitsKeys && !C::kReadsPrefixes;

  // A score_mod tends to favour near keys, so then the blocks go down from the queries' own and
  // wrap round: the row max is found at once, and seldom moves.
  static constexpr bool kGoesDown = kScoreMod && !kBatchInvariant && !kSelection;

  static DEVICE int blocks_in(const Tile& tile) {
    return u32(tile.keys.size() + kSelection * (C::kBlockKV - 1)) / C::kBlockKV;
  }
};

}  // namespace sdpa
