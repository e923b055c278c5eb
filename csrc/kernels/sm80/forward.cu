// The forward pass on mma.sync. A block takes one tile of queries, and each warp kStrips strips.
//
// The prelude gives kBlockQ, kBlockKV, kPack, kPageSize and kStagedBias.
#include "common/scheduler.h"
#include "common/softmax.h"
#include "sm80/bias.h"

namespace sdpa {

struct Params {
  Call call;
  int section_width;
};

constexpr int kWarpRows = kBlockQ / (kThreads / 32);
constexpr int kStrips = kWarpRows / 16;

// One head's keys or values. The stride is here too, or the compiler would keep every row's offset.
struct alignas(16) KeyArray {
  const Element* start;
  int stride;
};

// A block's queries and what they see. kPack heads share a tile, token by token. It is kept in
// shared memory, because the main loop has no registers to spare.
struct QueryTile {
  Batch batch;
  Visibility visibility;
  Scores scores;
  int first_head;
  int first_token, skipped;  // the tile starts `skipped` heads into its first token
  int origin, blocks;        // of keys
  KeyArray key, value;

  DEVICE QueryTile(const Call& call, Place place, int ranks)
      : batch(call, place.stream / (call.heads() / kPack)),
        visibility(Visibility::of(call, batch)),
        scores(Scores::of(call, batch)),
        first_head(place.stream % (call.heads() / kPack) * kPack) {
    // Under a causal mask the last queries have the most work.
    u64 row = u64(ranks - 1 - place.rank) * kBlockQ;
    first_token = row / kPack;
    skipped = row % kPack;
    Span seen = visibility.keys_seen_by(tokens(0, kBlockQ));
    // Blocks start where the band does, unless the summaries' cells or the bias need alignment.
    origin = kHasLookups || kStagedBias ? seen.begin / kBlockKV * kBlockKV : seen.begin;
    blocks = seen.empty() ? 0 : ceil_div(seen.end - origin, kBlockKV);
    int key_head = first_head / call.group();
    key = {batch.at<Element>(call.key, key_head), int(call.key.row_stride)};
    value = {batch.at<Element>(call.value, key_head), int(call.value.row_stride)};
  }

  DEVICE int token(u32 row) const {
    return first_token + (kPack > 1 ? skipped + row : row) / kPack;
  }
  DEVICE int head(u32 row) const { return first_head + (skipped + row) % kPack; }
  DEVICE Span tokens(int row, int rows) const { return {token(row), token(row + rows - 1) + 1}; }
  DEVICE int first_key(int block) const { return origin + block * kBlockKV; }

  DEVICE Fragment<false> fragment(int row, int first_key) const {
    int upper = row + strip_row(0), lower = row + strip_row(1);
    return {{token(upper), token(lower)}, {head(upper), head(lower)}, first_key};
  }

  DEVICE Cover cover(const Call& call, int block) const {
    return visibility.cover(call, batch, {first_head, first_head + kPack}, tokens(0, kBlockQ),
                            {first_key(block), first_key(block + 1)});
  }

  // The tile's rows of the queries or the bias.
  template <class T>
  DEVICE auto own_rows(const Tensor& array, int column = 0) const {
    const T* start = batch.at<T>(array, first_head, first_token, column);
    if constexpr (kPack == 1) {
      return strided_rows(start, array.row_stride, 0, visibility.queries - first_token);
    } else {
      return [start, &array, skipped = skipped, live = visibility.queries - first_token](u32 row) {
        u32 token = (skipped + row) / kPack, head = (skipped + row) % kPack;
        return RowSource<T>{start + token * array.row_stride + head * array.head_stride,
                            int(token) < live};
      };
    }
  }

  // The keys or values from `first` on.
  DEVICE auto key_rows(const Call& call, const Tensor& array, KeyArray rows, int first) const {
    int live = visibility.keys;
    if constexpr (kPaged) {
      const int* table = batch.at<const int>(call.page_table);
      return [=, &array](int row) {
        u32 key = first + row;
        bool is_live = key < u32(live);
        int page = is_live ? clamp(__ldg(table + key / kPageSize), 0, array.batch[3] - 1) : 0;
        return RowSource<Element>{
            rows.start + page * array.batch_stride[3] + i64(key % kPageSize) * rows.stride,
            is_live};
      };
    } else {
      return strided_rows(rows.start, rows.stride, first, live);
    }
  }
};

struct Shared {
  Tile<Element, kBlockQ, kHeadDim> queries;
  Tile<Element, kBlockKV, kHeadDim> keys;
  Tile<Element, kBlockKV, kValueDim> values;
  BiasBlock<kStagedBias> bias;
  QueryTile tile;
};
static_assert(sizeof(QueryTile) <= 112, "cuda/sm80 sizes shared memory");

// A warp's rows of the tile.
class Rows {
 public:
  DEVICE Rows(const Call& call) : call_(call) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) softmax_[strip].reset();
  }

  DEVICE void attend() {
    BlockWalk walk(tile_.blocks, [&](int index) { return tile_.cover(call_, index); });
    Block block = walk.next();
    if (!block.exists()) return;
    shared_.queries.load<kThreads>(threadIdx.x, tile_.own_rows<Element>(call_.query));
    load_keys(block);
    ptx::wait_copies<0>();
    shared_.queries.round<kThreads>(threadIdx.x);

    // Each barrier publishes one tile and frees the other, which then loads behind a matmul.
    do {
      await(shared_.keys);
      load_values(block);
      float values[kStrips][kBlockKV / 2] = {};
      multiply(values, rows_of(shared_.queries, row_), rows_of(shared_.keys));
      await(shared_.values);
      Block next = walk.next();
      if (next.exists()) load_keys(next);
      if (sees(block)) {
        weigh(values, block);
        multiply(sums_, from_values<Element>(values), columns_of(shared_.values));
      }
      block = next;
    } while (block.exists());
  }

  DEVICE void store() {
    const Batch& batch = tile_.batch;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Fragment<false> fragment = tile_.fragment(row_ + 16 * strip, 0);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int token = fragment.row[r], head = fragment.head[r];
        RowTotal total = softmax_[strip].finish(r, tile_.scores.unit, sink_of(call_, batch, head));
        if (token >= tile_.visibility.queries) total = {0, -infinity(), 0};
        if (total.factor == 0) clear_row(sums_[strip], r);
        bool exists = token < call_.queries();
        store_row(exists ? batch.at<Element>(call_.out, head, token) : nullptr, sums_[strip], r,
                  kDropout ? total.factor * call_.dropout_gain : total.factor, kValueDim);
        if (exists && lane_index() % 4 == 0) store_lse(call_, batch, head, token, total);
      }
    }
  }

 private:
  DEVICE void load_keys(Block block) {
    shared_.keys.load<kThreads>(
        threadIdx.x, tile_.key_rows(call_, call_.key, tile_.key, tile_.first_key(block.index)));
    ptx::commit_copies();
  }

  DEVICE void load_values(Block block) {
    int first = tile_.first_key(block.index);
    shared_.values.load<kThreads>(threadIdx.x,
                                  tile_.key_rows(call_, call_.value, tile_.value, first));
    shared_.bias.load(call_, first, tile_.own_rows<BiasElement>(call_.bias, first));
    ptx::commit_copies();
  }

  template <class Loaded>
  static DEVICE void await(Loaded& loaded) {
    ptx::wait_copies<0>();
    loaded.template round<kThreads>(threadIdx.x);
    __syncthreads();
  }

  DEVICE bool sees(Block block) const {
    if (block.cover == Cover::kFull) return tile_.token(row_) < tile_.visibility.queries;
    Span seen = tile_.visibility.keys_seen_by(tile_.tokens(row_, kWarpRows));
    return tile_.first_key(block.index) < seen.end && tile_.first_key(block.index + 1) > seen.begin;
  }

  // Turns a block's dot products into weights.
  template <int kCount>
  DEVICE void weigh(float (&values)[kStrips][kCount], Block block) {
    const Batch& batch = tile_.batch;
    const Visibility& visibility = tile_.visibility;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      int row = row_ + 16 * strip;
      auto fragment = [&] { return tile_.fragment(row, tile_.first_key(block.index)); };
      tile_.scores.transform(
          values[strip], shared_.bias.strip<kCount>(call_, batch, visibility, fragment(), row, 0));
      if (block.cover != Cover::kFull) {
        visibility.visible<kCount>(call_, batch, fragment(), block.cover)
            .fill_unset(values[strip], -infinity());
      }
      float factor[2];
      if (softmax_[strip].update(values[strip], tile_.scores.unit, factor)) {
        scale_rows(sums_[strip], factor);
      }
      if constexpr (kDropout) {
        kept_by_dropout<kCount>(call_, batch, fragment()).fill_unset(values[strip], 0);
      }
    }
  }

  Shared& shared_ = ptx::shared_memory<Shared>();
  const QueryTile& tile_ = shared_.tile;
  const Call& call_;
  int row_ = warp_index() * kWarpRows;
  Softmax softmax_[kStrips];
  float sums_[kStrips][round_up(kValueDim, 16) / 2] = {};
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  if (threadIdx.x == 0) {
    int streams = call.batch_size() * (call.heads() / kPack);
    int ranks = (u64(call.queries()) * kPack + kBlockQ - 1) / kBlockQ;
    Place place = place_of(blockIdx.x, streams, ranks, params.section_width);
    ptx::shared_memory<Shared>().tile = QueryTile(call, place, ranks);
  }
  __syncthreads();
  Rows rows(call);
  rows.attend();
  rows.store();
}
