// The tiles of a Hopper kernel whose CTAs own keys: the blocks of queries that each visits, and its
// gradients. kWithDk and kWithDv say which of them a launch finds.
#pragma once

#include "common/scheduler.h"
#include "common/score_gradient.h"
#include "sm90/tiles.h"

namespace sdpa {

struct Tile {
  Visibility visibility;
  int batch, key_head;
  int position, origin;  // the first key is their sum

  // For the producer, which has too few registers to hold them. In this order, its wide loads of
  // them bring nothing else.
  int first_block, blocks;  // of queries
  int start;                // how far into its sweep the tile starts
  int goes_up;
  int first_head, query_origin;

  float gain;    // see score_gradient_gain
  int sum_tile;  // its place in the sums of dK and dV, or -1 if no other CTA adds to its keys

  DEVICE int first_key() const { return origin + position; }
  DEVICE Span keys() const { return {first_key(), first_key() + kBlockKV}; }
};

// One block of one head's queries for the current tile. An empty cover ends the kernel.
struct alignas(16) Step {
  Cover cover;
  u16 is_last;  // of its tile
  u16 tile;     // its record
  int head, first_query;
};

DEVICE int ticket_count(const Params& params) { return params.tickets; }

// Fills in where a ticket's tile lies, and tells which part of its queries it has. The tiles of the
// last round may be split by queries, and then have a ticket for each part.
DEVICE int locate(const Params& params, Tile& tile, int ticket) {
  int part = 0;
  tile.sum_tile = -1;
  if (int in_tail = ticket - params.whole_tiles; in_tail >= 0) {
    part = in_tail / params.tail_tiles;
    tile.sum_tile = in_tail % params.tail_tiles;
    ticket = params.whole_tiles + tile.sum_tile;
  }
  Place place = place_of(params.order, ticket);
  int stream = place.stream % params.streams;
  tile.batch = place.stream / params.streams;
  tile.key_head = stream / params.splits;
  tile.first_head = stream / params.query_splits * params.heads.value;
  tile.position = place.rank * kBlockKV;
  if (params.splits.value > 1) {
    part = stream % params.query_splits;
    tile.sum_tile = place.stream / params.splits * params.ranks + place.rank;
  }
  return part;
}

DEVICE void describe(const Params& params, Tile& tile, int ticket) {
  const Call& call = params.call;
  int part = locate(params, tile, ticket);
  if constexpr (kHasGain) {
    tile.gain = score_gradient_gain(call, params.gradients, Batch(call, tile.batch), tile.key_head);
  }
  tile.visibility = Visibility::of(call, Batch(call, tile.batch));
  tile.origin = origin_of(call.key_lengths, tile.visibility.keys, kBlockKV);
  tile.query_origin = origin_of(call.query_lengths, tile.visibility.queries, kBlockQ);
  Span seen = tile.visibility.queries_seeing(tile.keys());
  tile.first_block = (seen.begin - tile.query_origin) / kBlockQ;
  tile.blocks =
      seen.empty() ? 0 : ceil_div(seen.end - tile.query_origin, kBlockQ) - tile.first_block;
  if (tile.sum_tile >= 0) {
    int each = (tile.blocks + params.parts.value - 1) / params.parts;
    int before = min(part * each, tile.blocks);
    tile.first_block += before, tile.blocks = min(each, tile.blocks - before);
  }
  tile.goes_up = params.sweep == Sweep::kDownThenUp && 2 * tile.position >= call.keys;
  tile.start = params.sweep == Sweep::kAround ? tile.first_block % max(tile.blocks, 1) : 0;

  // The stages for these come free only just before they are needed.
  if (tile.blocks == 0) return;
  Batch batch(call, tile.batch);
  KeyTile::prefetch(params.key_map, tile.key_head, tile.first_key(), batch.map_index(call.key));
  if constexpr (kWithDk) {
    ValueTile::prefetch(params.value_map, tile.key_head, tile.first_key(),
                        batch.map_index(call.value));
  }
}

// The position and head of a tile's nth visit. All its heads visit a block in a row.
struct Visit {
  int position, head;
};

DEVICE Visit visit_of(const Params& params, const Tile& tile, int index) {
  int nth = index / params.heads + tile.start;
  if (nth >= tile.blocks) nth -= tile.blocks;
  return {(tile.first_block + (tile.goes_up ? nth : tile.blocks - 1 - nth)) * kBlockQ,
          tile.first_head + int(index % params.heads)};
}

DEVICE auto walk_of(const Params& params, const Tile& tile) {
  return walk_blocks(uniform(tile.blocks) * params.heads.value, [&](int first, int last) {
    Visit one = visit_of(params, tile, first), other = visit_of(params, tile, last);
    Span heads = {one.head, one.head + 1}, rows = {one.position, one.position + kBlockQ};
    if (first != last) {
      bool wraps = tile.goes_up ? other.position < one.position : other.position > one.position;
      if (wraps) return Cover::kLookup;
      heads = {tile.first_head, tile.first_head + int(params.heads.value)};
      rows = {min(one.position, other.position), max(one.position, other.position) + kBlockQ};
    }
    rows = {tile.query_origin + rows.begin, tile.query_origin + rows.end};
    return tile.visibility.cover(params.call, Batch(params.call, tile.batch), heads, rows,
                                 tile.keys());
  });
}

// Where the steps' stats come from: row_stats or stat_terms.
struct StatSource {
  const u8* strips;
  u32 strip_bytes;

  DEVICE explicit StatSource(const Tensor& array)
      : strips(static_cast<const u8*>(array.data)), strip_bytes(array.columns * sizeof(float)) {}

  DEVICE u32 block_bytes() const { return kBlockQ / 16 * strip_bytes; }

  // One lane calls it.
  DEVICE void load(const Params& params, void* stats, const Tile& tile, const Step& step,
                   ptx::Barrier& full) const {
    u32 strip =
        (u32(tile.batch) * params.call.heads + step.head) * params.gradients.row_stats.rows +
        u32(step.first_query - tile.query_origin) / 16;
    ptx::load_bytes(ptx::shared_address(stats), strips + u64(strip) * strip_bytes, block_bytes(),
                    full);
  }
};

// Of a warp whose keys start at the tile's key `strip`.
DEVICE ScoreSite<true> site_of(const Call& call, const Tile& tile, const Step& step, int strip) {
  int first = tile.first_key() + strip;
  return {call,
          Batch(call, tile.batch),
          {{first + strip_row(0), first + strip_row(1)}, {step.head, step.head}, step.first_query}};
}

template <bool kOfKeys>
DEVICE float key_gradient_factor(const Call& call, const Tile& tile) {
  if constexpr (!kOfKeys) return call.dropout_gain;
  return without_gain(Scores::of(call, Batch(call, tile.batch)).scale, tile.gain);
}

DEVICE bool is_split(const Tile& tile) { return warp_any(tile.sum_tile >= 0); }

// Adds such a warp's dK or dV to the sum of a split tile.
template <bool kOfKeys, int kCount>
DEVICE void add_key_gradient(const Params& params, const Tile& tile, int strip,
                             const float (&values)[kCount]) {
  const Tensor& sum = kOfKeys ? params.gradients.key_sum : params.gradients.value_sum;
  float* target = flat_sum_of(sum, tile.sum_tile * (kBlockKV / 16) + strip / 16);
#pragma unroll
  for (int j = 0; j < (kOfKeys ? kHeadDim : kValueDim) / 8; ++j) {
    ptx::add_floats(target + j * kSumStep, values + 4 * j);
  }
}

// Writes that of a whole tile, from column kFirst on.
template <bool kOfKeys, int kFirst = 0, int kCount>
DEVICE void store_key_gradient(const Params& params, const Tile& tile, int strip,
                               const float (&values)[kCount]) {
  constexpr int kColumns = (kOfKeys ? kHeadDim : kValueDim) - kFirst;
  const Call& call = params.call;
  const Gradients& gradients = params.gradients;
  Batch batch(call, tile.batch);
  float factor = key_gradient_factor<kOfKeys>(call, tile);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int key =
        token_at(tile.position + strip + strip_row(r), tile.origin, round_up(call.keys, kBlockKV));
    KVElement* row =
        batch.at<KVElement>(kOfKeys ? gradients.d_key : gradients.d_value, tile.key_head, key);
    store_row(key < call.keys ? row + kFirst : nullptr, values, r, factor, kColumns);
  }
}

template <int kColumns>
DEVICE void store_zeros(const Call& call, const Tensor& gradient, const Tile& tile) {
  constexpr int kChunks = kColumns * sizeof(KVElement) / 16;
  KVElement* head = Batch(call, tile.batch).at<KVElement>(gradient, tile.key_head);
#pragma unroll 1
  for (int i = lane_index(); i < kBlockKV * kChunks; i += 32) {
    int key = token_at(tile.position + i / kChunks, tile.origin, round_up(call.keys, kBlockKV));
    if (key < call.keys) {
      reinterpret_cast<uint4*>(head + key * gradient.row_stride)[i % kChunks] =
          make_uint4(0, 0, 0, 0);
    }
  }
}

// For a tile that nothing sees, which never reaches the consumers. One warp calls it.
DEVICE void store_empty(const Params& params, const Tile& tile) {
  if (is_split(tile)) return;
  if constexpr (kWithDk) store_zeros<kHeadDim>(params.call, params.gradients.d_key, tile);
  if constexpr (kWithDv) store_zeros<kValueDim>(params.call, params.gradients.d_value, tile);
}

}  // namespace sdpa
