// The tiles of a Hopper kernel whose CTAs own queries, and the blocks of keys that each visits.
// cuda/kernels/sm90/query_tiles.py gives the constants.
#pragma once

#include "common/partial.h"
#include "common/scheduler.h"
#include "sm90/tiles.h"

namespace sdpa {

constexpr bool kForward = !kBackward && !kTangent;
constexpr int kConsumers = kBlockQ / 64;
constexpr int kTokens = kBlockQ / kPack;

// One block of keys for the current tile. A step with an empty cover ends the kernel.
struct alignas(16) Step {
  int first_key;
  Cover cover;
  int is_last;  // of its tile
};

// A tile holds whole tokens, so its last rows may be unused. Its keys are whole blocks.
constexpr int kUsedRows = kTokens * kPack;
using Tile = WorkItem<FixedPack<kPack, kUsedRows>>;

// Each kernel defines it, for a tile that sees nothing. One warp calls it.
DEVICE void store_empty(const Params& params, const Tile& tile);

DEVICE int ticket_count(const Params& params) { return ticket_count(params.call, params.schedule); }

template <class Params>
DEVICE void describe(const Params& params, Tile& tile, int ticket) {
  const Call& call = params.call;
  tile = query_tile_at<kPack, kUsedRows>(call, params.schedule,
                                         ticket_at(call, params.schedule, ticket));
  // The last block ends at the last visible key, so none reaches past the live length, where a
  // NaN would spoil even a product with zero. Aligned blocks need zeros there instead: from TMA
  // outside the keys, and otherwise from the KeyLoader.
  int end = round_up(tile.keys.end, kAlignsBlocks ? kBlockKV : kStagedBias ? 8 : 1);
  tile.keys = {end - round_up(end - tile.keys.begin, kBlockKV), end};

  // A single stage comes free only just before it is needed.
  if (kQueryStages > 1 || tile.keys.empty()) return;
  const Batch& batch = tile.batch;
  QueryTile::prefetch(params.query_map, tile.first_head, tile.row_of(tile.queries.begin),
                      batch.map_index(call.query));
  if constexpr (kBackward) {
    OutTile::prefetch(params.d_out_map, tile.first_head, tile.queries.begin,
                      batch.map_index(params.gradients.d_out));
  }
  if constexpr (kTangent) {
    QueryTile::prefetch(params.query_tangent_map, tile.first_head, tile.queries.begin,
                        batch.map_index(params.tangents.query));
  }
}

DEVICE int blocks_in(const Tile& tile) { return u32(tile.keys.size()) / kBlockKV; }

// A score_mod tends to favour near keys, so then the blocks go down from the queries' own and wrap
// round: the row max is found at once, and seldom moves.
constexpr bool kGoesDown = kScoreMod && !kBatchInvariant;

// Where a tile's nth block starts.
DEVICE int key_of(const Call& call, const Tile& tile, int nth) {
  if constexpr (kGoesDown) {
    ModIndices indices = {call, tile.batch};
    int ahead = u32(indices.q(tile.queries.end - 1)) - indices.kv(tile.keys.begin);
    nth = clamp(ahead / kBlockKV, 0, blocks_in(tile) - 1) - nth;
    if (nth < 0) nth += blocks_in(tile);
  }
  return tile.keys.begin + nth * kBlockKV;
}

DEVICE auto walk_of(const Params& params, const Tile& tile) {
  const Call& call = params.call;
  return walk_blocks(uniform(blocks_in(tile)), [&](int first, int last) {
    int low = key_of(call, tile, kGoesDown ? last : first);
    int high = key_of(call, tile, kGoesDown ? first : last);
    if (kGoesDown && low > high) return Cover::kLookup;  // the stretch wraps round
    return tile.cover(call, {low, high + kBlockKV});
  });
}

// The rows of a tile that exist.
DEVICE int rows_in(const Call& call, const Tile& tile) {
  return min(kTokens, tile.own_rows(call) - tile.queries.begin) * kPack;
}

// One warp clears a tile's rows of a result.
template <class T, int kColumns>
DEVICE void store_zeros(const Call& call, const Tensor& result, const Tile& tile) {
  constexpr int kChunks = kColumns * sizeof(T) / 16;
  T* corner = tile.batch.at<T>(result, tile.first_head, tile.row_of(tile.queries.begin));
#pragma unroll 1
  for (int i = lane_index(); i < rows_in(call, tile) * kChunks; i += 32) {
    // The heads of one query are adjacent.
    T* token = corner + i / (kPack * kChunks) * result.row_stride;
    reinterpret_cast<uint4*>(token)[i % (kPack * kChunks)] = make_uint4(0, 0, 0, 0);
  }
}

// The forward pass of a tile that sees nothing.
template <class Params>
DEVICE void store_unseen(const Params& params, const Tile& tile) {
  const Call& call = params.call;
  if (is_part(tile)) {
    PartialRow* rows = partial_rows<kBlockQ>(params.partials, tile);
#pragma unroll 1
    for (int row = 0; row < rows_in(call, tile); ++row) MergedRow<32>().write(rows[row]);
    return;
  }
  store_zeros<OutElement, kValueDim>(call, call.out, tile);
  if constexpr (kOutError) store_zeros<bf16, kValueDim>(call, call.out_error, tile);
  if constexpr (kPaged) __syncwarp();
#pragma unroll 1
  for (int row = lane_index(); row < rows_in(call, tile); row += 32) {
    RowTarget target = RowTarget::of(call, tile, row);
    RowTotal total = target.total(call, {-infinity(), 0}, -infinity());
    LseTarget::of(call, tile, row).store(call, total, target.out);
    if (kPaged && total.lse != total.lse) {  // it sees only keys past its table
      for_rolled<kValueDim / 2>([&](int i) { reinterpret_cast<u32*>(target.out)[i] = ~0u; });
    }
  }
}

}  // namespace sdpa
