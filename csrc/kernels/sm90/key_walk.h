// The tiles of a Hopper kernel whose CTAs own keys: the blocks of queries that each visits.
#pragma once

#include "common/gradients.h"
#include "common/scheduler.h"
#include "sm90/dq_turns.h"
#include "sparse/inverted.h"

namespace sdpa {

template <int kKeys>
struct KeyTile {
  Visibility visibility;
  int batch, key_head;
  int position, origin;  // the first key is their sum

  // For the producer, which has too few registers to hold them. In this order, its wide loads of
  // them bring nothing else.
  int first_block, blocks;  // of queries or, with a selection, of the sorted entries
  union {
    int start;        // how far into its sweep the tile starts
    int first_entry;  // of its bucket, with a selection
  };
  int goes_up;
  int first_head, query_origin;

  float gain;    // see score_gradient_gain
  int sum_tile;  // its place in the sums of dK and dV, or -1 if no other CTA adds to its keys

  DEVICE int first_key() const { return origin + position; }
  DEVICE Span keys() const { return {first_key(), first_key() + kKeys}; }
};

// One block of one head's queries for the current tile. An empty cover ends the kernel.
struct alignas(16) QueryStep {
  Cover cover;
  u8 is_last;  // of its tile
  u8 tile;     // its record
  Turn turn;
  int head, first_query;
};

// The position and head of a tile's nth visit. All its heads visit a block in a row.
struct Visit {
  int position, head;
  bool is_repeat;  // in a list
  u32 entry;       // its Entry::number
};

// C has kBlockQ, kBlockKV, kColumnAlignment, kListPack, kFusedDq and kOrdersDq.
// cuda/kernels/sm90/key_schedule.py declares what it reads of the Params.
template <class C>
struct KeyWalk {
  using Params = typename C::Params;
  using Tile = KeyTile<C::kBlockKV>;
  static_assert(!C::kOrdersDq || !kSkipsStretches, "a tile would skip its turn");

  // With a selection, the blocks of queries and the heads that share an entry.
  static constexpr int kEntryVisits = ceil_div(kSelectionRows, C::kBlockQ) * C::kListPack;

  static constexpr bool kAddsInAnyOrder = C::kFusedDq && !C::kOrdersDq;

  static DEVICE int tickets(const Params& params) { return params.tickets; }

  // Fills in where a ticket's tile lies, and tells which part of its queries it has. The tiles of
  // the last wave may be split by queries, and then have a ticket for each part.
  static DEVICE int locate(const Params& params, Tile& tile, int ticket) {
    int part = 0;
    tile.sum_tile = -1;
    if (int in_tail = ticket - params.whole_tiles; in_tail >= 0) {
      part = in_tail / params.tail_tiles;
      tile.sum_tile = in_tail % params.tail_tiles;
      ticket = params.whole_tiles + tile.sum_tile;
    }
    TileIndex index = tile_index_of(params.order, ticket);
    int split_head = index.batch_head % params.split_heads;
    tile.batch = index.batch_head / params.split_heads;
    tile.key_head = split_head / params.splits;
    tile.first_head = split_head / params.query_splits * params.heads.value;
    tile.position = index.tile * C::kBlockKV;
    if (params.splits.value > 1) {
      part = split_head % params.query_splits;
      tile.sum_tile = index.batch_head / params.sharers * params.head_tiles + index.tile;
    }
    return part;
  }

  static DEVICE void keep_part(const Params& params, Tile& tile, int part) {
    if (tile.sum_tile < 0) return;
    int each = (tile.blocks + params.parts.value - 1) / params.parts;
    int before = min(part * each, tile.blocks);
    tile.first_block += before, tile.blocks = min(each, tile.blocks - before);
  }

  static DEVICE void describe(const Params& params, Tile& tile, int ticket) {
    const Call& call = params.call;
    int part = locate(params, tile, ticket);
    tile.visibility = Visibility::of(call, Batch(call, tile.batch));
    tile.origin = origin_of(call.key_lengths, tile.visibility.keys, C::kBlockKV);
    tile.query_origin = origin_of(call.query_lengths, tile.visibility.queries, C::kBlockQ);
    find_blocks(params, tile, part);
    if constexpr (kHasGain && (C::kWithDk || C::kWithDv)) {
      tile.gain =
          score_gradient_gain(call, params.gradients, Batch(call, tile.batch), tile.key_head);
    }
  }

  static DEVICE void find_blocks(const Params& params, Tile& tile, int part) {
    const Call& call = params.call;
    using Sweep = decltype(params.sweep);
    if constexpr (kSelection) {
      const auto& inverted = params.inverted;
      const int* starts = static_cast<const int*>(call.starts.data) +
                          tile.position / kSelectionBlock +
                          (tile.batch * call.key_heads + tile.key_head) * inverted.tiles.value;
      tile.first_entry = tile.first_block = __ldg(starts);
      tile.blocks = __ldg(starts + 1) - tile.first_entry;
      return keep_part(params, tile, part);
    }
    Span seen = tile.visibility.queries_seeing(tile.keys());
    if (is_passed_over(call, Batch(call, tile.batch), tile.key_head)) seen = {0, 0};
    tile.first_block = (seen.begin - tile.query_origin) / C::kBlockQ;
    tile.blocks =
        seen.empty() ? 0 : ceil_div(seen.end - tile.query_origin, C::kBlockQ) - tile.first_block;
    keep_part(params, tile, part);
    tile.goes_up = params.sweep == Sweep::kDownThenUp && 2 * tile.position >= call.keys;
    tile.start = params.sweep == Sweep::kAround ? tile.first_block % max(tile.blocks, 1) : 0;
    if constexpr (kAddsInAnyOrder) {
      int ahead = u32(tile.position) / C::kBlockKV & (params.stagger - 1);
      if (ahead < tile.blocks) tile.start += ahead;
    }
  }

  static DEVICE Visit visit_of(const Params& params, const Tile& tile, int index) {
    if constexpr (kSelection) {
      u32 within = u32(index) % kEntryVisits;
      Entry entry =
          Entry::at<C::kListPack>(params.call, params.inverted, tile.key_head, tile.first_entry,
                                  tile.first_block + u32(index) / kEntryVisits);
      return {entry.first_query + int(within / C::kListPack) * C::kBlockQ,
              entry.first_head + int(within % C::kListPack), entry.is_repeat, entry.number};
    }
    int nth = index / params.heads + tile.start;
    if (nth >= tile.blocks) nth -= tile.blocks;
    // Neighbouring tiles start at different heads, so that they do not add to the same dQ at once.
    if constexpr (kAddsInAnyOrder) index += u32(tile.position) / C::kBlockKV;
    return {(tile.first_block + (tile.goes_up ? nth : tile.blocks - 1 - nth)) * C::kBlockQ,
            tile.first_head + int(index % params.heads)};
  }

  static DEVICE QueryStep step_of(const Tile& tile, u8 record, const Visit& visit, Cover cover,
                                  bool is_last) {
    return {cover, is_last, record, {}, visit.head, tile.query_origin + visit.position};
  }

  static DEVICE auto blocks(const Params& params, const Tile& tile) {
    int count = uniform(tile.blocks) * (kSelection ? kEntryVisits : params.heads.value);
    return walk_blocks(count, [&](int first, int last) {
      Visit one = visit_of(params, tile, first), other = visit_of(params, tile, last);
      if (kSelection && one.is_repeat) return Cover::kEmpty;
      Span heads = {one.head, one.head + 1}, rows = {one.position, one.position + C::kBlockQ};
      if (!kSelection && first != last) {
        bool wraps = tile.goes_up ? other.position < one.position : other.position > one.position;
        if (wraps) return Cover::kLookup;
        heads = {tile.first_head, tile.first_head + int(params.heads.value)};
        rows = {min(one.position, other.position), max(one.position, other.position) + C::kBlockQ};
      }
      rows = {tile.query_origin + rows.begin, tile.query_origin + rows.end};
      Cover cover = tile.visibility.cover(params.call, Batch(params.call, tile.batch), heads, rows,
                                          tile.keys());
      if constexpr (C::kOrdersDq && kSegments) {
        bool has_turn = takers_of<C>(params, tile, one.position).holds(tile.position / C::kBlockKV);
        if (has_turn && cover == Cover::kEmpty) return Cover::kLookup;
      }
      return cover;
    });
  }

  // Of a warp whose keys start at the tile's key `strip`.
  static DEVICE ScoreSite<true, C::kColumnAlignment> site(const Call& call, const Tile& tile,
                                                          const QueryStep& step, int strip) {
    int first = tile.first_key() + strip;
    return {
        call,
        Batch(call, tile.batch),
        {{first + strip_row(0), first + strip_row(1)}, {step.head, step.head}, step.first_query}};
  }
};

}  // namespace sdpa
