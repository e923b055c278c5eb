// The forward pass on mma.sync. A block takes one tile of queries, and each warp kStrips strips.
//
// The prelude gives kBlockQ, kBlockKV, kStages, kPack, kPageSize and kHoldsQueries.
#include "common/scheduler.h"
#include "common/scores.h"
#include "common/softmax.h"
#include "sm80/tiles.h"

namespace sdpa {

struct Params {
  Call call;
  int section_width;
};

constexpr int kWarpRows = kBlockQ / (kThreads / 32);
constexpr int kStrips = kWarpRows / 16;

using ValueTile = Tile<Element, kBlockKV, kValueDim>;

struct Shared {
  Tile<Element, kBlockQ, kHeadDim> queries;
  Tile<Element, kBlockKV, kHeadDim> keys[kStages];
  ValueTile values[kStages];
};

// A block's queries. kPack heads share a tile, and rows go through them token by token.
struct QueryTile {
  Batch batch;
  int first_head, key_head;
  int first_token, skipped;  // the tile starts `skipped` heads into its first token

  static DEVICE QueryTile of(const Params& params, int ticket) {
    const Call& call = params.call;
    int packs = call.heads() / kPack;
    int ranks = (i64(call.queries()) * kPack + kBlockQ - 1) / kBlockQ;
    Place place = place_of(ticket, call.batch_size() * packs, ranks, params.section_width);
    // Under a causal mask the last queries have the most work.
    i64 row = i64(ranks - 1 - place.rank) * kBlockQ;
    int head = place.stream % packs * kPack;
    return {Batch(call, place.stream / packs), head, head / call.group(), int(row / kPack),
            int(row % kPack)};
  }

  DEVICE int token(u32 row) const { return first_token + (skipped + row) / kPack; }
  DEVICE int head(u32 row) const { return first_head + (skipped + row) % kPack; }
  DEVICE Span tokens(int row, int rows) const { return {token(row), token(row + rows - 1) + 1}; }

  DEVICE Fragment<false> fragment(int row, int first_key) const {
    int upper = row + strip_row(0), lower = row + strip_row(1);
    return {{token(upper), token(lower)}, {head(upper), head(lower)}, first_key};
  }
};

// The keys or values from `first` on.
DEVICE auto key_rows(const Call& call, const Tensor& array, const QueryTile& tile, int first,
                     int live) {
  const Element* start = tile.batch.at<const Element>(array, tile.key_head);
  if constexpr (kPaged) {
    const int* table = tile.batch.at<const int>(call.page_table);
    return [=, &array](int row) {
      u32 key = first + row;
      bool is_live = key < u32(live);
      int page = is_live ? clamp(__ldg(table + key / kPageSize), 0, array.batch[3] - 1) : 0;
      return RowSource<Element>{
          start + page * array.batch_stride[3] + key % kPageSize * array.row_stride, is_live};
    };
  } else {
    return strided_rows(start, array.row_stride, first, live);
  }
}

// A warp's rows of the output.
struct Output {
  Softmax softmax[kStrips];
  float sums[kStrips][ValueTile::kWidth / 2] = {};

  DEVICE Output() {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) softmax[strip].reset();
  }

  // Turns a block's dot products into weights.
  template <int kCount>
  DEVICE void weigh(float (&values)[kStrips][kCount], const Call& call, const QueryTile& tile,
                    const Visibility& visibility, const Scores& scores, int row, int first_key,
                    Cover cover) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Fragment<false> fragment = tile.fragment(row + 16 * strip, first_key);
      scores.transform(values[strip], BiasReader(call, tile.batch, visibility, fragment));
      if (cover != Cover::kFull) {
        visibility.visible<kCount>(call, tile.batch, fragment, cover)
            .fill_unset(values[strip], -infinity());
      }
      float factor[2];
      if (softmax[strip].update(values[strip], scores.unit, factor)) {
        scale_rows(sums[strip], factor);
      }
      if constexpr (kDropout) {
        kept_by_dropout<kCount>(call, tile.batch, fragment).fill_unset(values[strip], 0);
      }
    }
  }

  DEVICE void store(const Call& call, const QueryTile& tile, int live, float unit, int row) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Fragment<false> fragment = tile.fragment(row + 16 * strip, 0);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int token = fragment.row[r], head = fragment.head[r];
        RowTotal total = softmax[strip].finish(r, unit, sink_of(call, tile.batch, head));
        if (token >= live) total = {0, -infinity(), 0};
        if (total.factor == 0) clear_row(sums[strip], r);
        bool exists = token < call.queries();
        store_row(exists ? tile.batch.at<Element>(call.out, head, token) : nullptr, sums[strip], r,
                  kDropout ? total.factor * call.dropout_gain : total.factor, kValueDim);
        if (exists && lane_index() % 4 == 0) store_lse(call, tile.batch, head, token, total);
      }
    }
  }
};

DEVICE void attend(const Call& call, const QueryTile& tile) {
  Shared& shared = ptx::shared_memory<Shared>();
  const Batch& batch = tile.batch;
  Visibility visibility = Visibility::of(call, batch);
  Scores scores = Scores::of(call, batch);
  int thread = threadIdx.x, row = warp_index() * kWarpRows;

  Span tokens = tile.tokens(0, kBlockQ);
  Span seen = visibility.keys_seen_by(tokens);
  Span seen_by_warp = visibility.keys_seen_by(tile.tokens(row, kWarpRows));
  // Blocks start where the band does, unless that would make them straddle the summaries' cells.
  int origin = kHasLookups ? seen.begin / kBlockKV * kBlockKV : seen.begin;
  auto first_key = [&](int index) { return origin + index * kBlockKV; };
  BlockWalk walk(seen.empty() ? 0 : ceil_div(seen.end - origin, kBlockKV), [&](int index) {
    return visibility.cover(call, batch, {tile.first_head, tile.first_head + kPack}, tokens,
                            {first_key(index), first_key(index + 1)});
  });
  auto load = [&](auto& target, const Tensor& array, Block block) {
    target.template load<kThreads>(
        thread, key_rows(call, array, tile, first_key(block.index), visibility.keys));
    ptx::commit_copies();
  };
  auto await = [&](auto&... targets) {
    ptx::wait_copies<0>();
    (targets.template round<kThreads>(thread), ...);
    __syncthreads();
  };

  Output output;
  Block block = walk.next();
  if (block.exists()) {
    shared.queries.load<kThreads>(thread, [&](int row) {
      int token = tile.token(row);
      return RowSource<Element>{batch.at<const Element>(call.query, tile.head(row), token),
                                token < visibility.queries};
    });
    load(shared.keys[0], call.key, block);
    if (kStages > 1) load(shared.values[0], call.value, block);
    if (kHoldsQueries || kSame<Element, float>) await(shared.queries);
    auto queries = [&] {
      if constexpr (kHoldsQueries) {
        return hold<kStrips>(rows_of(shared.queries, row));
      } else {
        return rows_of(shared.queries, row);
      }
    }();

    // Each barrier publishes one tile and frees the other, which then loads behind a matmul.
    for (int stage = 0; block.exists(); stage = (stage + 1) % kStages) {
      int key = first_key(block.index);
      bool has_work = key < seen_by_warp.end && key + kBlockKV > seen_by_warp.begin;
      Block next = walk.next();
      if constexpr (kStages > 1) {
        await(shared.keys[stage], shared.values[stage]);
        if (next.exists()) {
          load(shared.keys[stage ^ 1], call.key, next);
          load(shared.values[stage ^ 1], call.value, next);
        }
      } else {
        await(shared.keys[0]);
        load(shared.values[0], call.value, block);
      }
      float values[kStrips][kBlockKV / 2] = {};
      multiply(values, queries, rows_of(shared.keys[stage]));
      if constexpr (kStages == 1) {
        await(shared.values[0]);
        if (next.exists()) load(shared.keys[0], call.key, next);
      }
      if (has_work) {
        output.weigh(values, call, tile, visibility, scores, row, key, block.cover);
        multiply(output.sums, from_values<Element>(values), columns_of(shared.values[stage]));
      }
      block = next;
    }
  }
  output.store(call, tile, visibility.queries, scores.unit, row);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::attend(params.call, sdpa::QueryTile::of(params, blockIdx.x));
}
