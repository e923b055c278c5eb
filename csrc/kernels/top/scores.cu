// Scores a span of keys for a tile of tokens. The keys are the matmul's rows and each token's heads
// are its columns, so most of the sum over heads stays within a thread.
#include "common/bytes.h"
#include "common/scales.h"
#include "sparse/stream.h"
#include "top/ranks.h"

namespace sdpa {

constexpr int kCount = Config::kBlockQ / 2, kTokens = Config::kTokens, kPack = Config::kPack;
using Keys = KeyList<Config::kBlockKV>;

// The part of a CTA's work that lies in one sequence.
struct Item {
  Visibility visibility;
  Batch batch;
  int key_head;
  Span tokens;  // of the tile
  Span keys;
};

struct Records {
  Item item;
  Keys keys[kStepLists];
};
using Shared = Config::SharedMemory<Records>;

// The matmul takes narrower keys from shared memory, so they are widened on their way there.
// `block_scale(row, column)` is 1 unless blocks of columns have scales.
template <class Tile, class Stored = KVElement>
DEVICE void widen_into(Tile& tile, auto source, auto block_scale) {
  constexpr int kEach = 16 / sizeof(QElement), kChunks = kHeadDim / kEach;
  constexpr int kAll = Config::kBlockKV * kChunks, kAtOnce = 8;
  for_rolled<kAll, kAtOnce * Config::kThreads>([&](int first) {
    uint2 words[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      u32 chunk = first + i * Config::kThreads + threadIdx.x;
      RowSource<KVElement> row = source(min(chunk, kAll - 1u) / kChunks);
      const KVElement* bytes = row.data + chunk % kChunks * kEach;
      constexpr int kBytes = kEach * sizeof(Stored);
      if (row.live && kBytes == 8) words[i] = __ldg(reinterpret_cast<const uint2*>(bytes));
      if (row.live && kBytes == 4) words[i].x = __ldg(reinterpret_cast<const u32*>(bytes));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      u32 chunk = first + i * Config::kThreads + threadIdx.x, wide[4];
      float scale = block_scale(min(chunk, kAll - 1u) / kChunks, chunk % kChunks * kEach);
#pragma unroll
      for (int j = 0; j < kEach / 2; ++j) {
        float2 pair;
        if constexpr (sizeof(Stored) == 2) {
          pair = unpack<Stored>(j ? words[i].y : words[i].x);
        } else {
          pair = widen_pair<Stored>(j < 2 ? words[i].x : words[i].y, j % 2);
        }
        pair.x *= scale, pair.y *= scale;
        if constexpr (kEach == 8) {
          wide[j] = ptx::pack<QElement>(pair.x, pair.y);
        } else {
          if (kKeyScaleColumns > 0) pair = as_operand<float>(pair.x, pair.y);
          wide[2 * j] = __float_as_uint(pair.x), wide[2 * j + 1] = __float_as_uint(pair.y);
        }
      }
      if (chunk >= kAll) break;
      u32 bytes = Tile::offset(chunk / kChunks, chunk % kChunks * (kForWgmma<Tile> ? kEach : 1));
      *reinterpret_cast<uint4*>(reinterpret_cast<u8*>(&tile) + bytes) =
          make_uint4(wide[0], wide[1], wide[2], wide[3]);
    }
  });
}

template <class Element = KVElement>
DEVICE void load_keys(auto& tile, auto source, auto block_scale) {
  if constexpr (sizeof(Element) < sizeof(QElement)) {
    widen_into(tile, source, block_scale);
  } else {
    gather<Config::kThreads>(tile, source);
  }
}

// A token's score for the key in row `lane % 2` of the thread's two.
DEVICE float score(const float (&products)[kCount], const float (&weights)[kCount / 2], int token,
                   const float (&scales)[2]) {
  float sums[2] = {};
#pragma unroll
  for (int j = 0; j < kPack / 2; ++j) {
    int i = token * kPack / 2 + j;
    float product = kKeyScale ? products[i] * scales[row_of(i)] : products[i];
    // A head of padding must not turn an infinite key into NaN.
    if (j / 4 * 8 + 8 > Config::kGroup && strip_column(slot_of(j)) >= Config::kGroup) product = 0;
    float& sum = sums[row_of(i)];
    sum = fmaf(weights[slot_of(i)], Config::kRelu ? ptx::relu(product) : product, sum);
  }
  bool is_lower = lane_index() % 2;
  float sum =
      (is_lower ? sums[1] : sums[0]) + __shfl_xor_sync(kAllLanes, is_lower ? sums[0] : sums[1], 1);
  return sum + __shfl_xor_sync(kAllLanes, sum, 2);
}

// `ranks` has the tile's rows, the first of which is `first_row` of the queries.
DEVICE void run_item(const Call& call, Shared& shared, int first_row, u32* ranks, i64 pitch) {
  const Item& item = shared.item;
  auto is_live = [&](int column) {
    return item.tokens.holds(column / kPack) && column % kPack < Config::kGroup;
  };
  auto of_column = [&]<class T>(const Tensor& array, int column) {
    u32 head = item.key_head * Config::kGroup + column % kPack;
    return item.batch.at<const T>(array, head, first_row + column / kPack);
  };
  gather<Config::kThreads>(shared.queries, [&](int column) {
    return RowSource<QElement>{of_column.operator()<QElement>(call.query, column), is_live(column)};
  });
  float weights[kCount / 2];
#pragma unroll
  for (int slot = 0; slot < kCount / 2; ++slot) {
    int column = strip_column(slot);
    weights[slot] =
        is_live(column) ? __ldg(of_column.operator()<float>(call.head_weights, column)) : 0;
  }
  int row = 16 * warp_index(), own = row + strip_row(lane_index() % 2);
  stream<Config::kBlockKV>(
      shared.keys, ceil_div(item.keys.size(), Config::kBlockKV),
      [&](int step, int i) {
        int key = item.keys.begin + step * Config::kBlockKV + i;
        return ListedKey::of(call, item, key < item.keys.end ? key : call.keys);
      },
      [&](const Keys& keys, int stage) {
        load_keys(shared.stages[stage], rows_in(keys, call.key, item), [&](int i, int column) {
          if constexpr (kKeyScaleColumns == 0) return 1.f;
          return ScaleFormat<false>::read(call, item.batch, item.key_head, keys.rows[i], column);
        });
      },
      [&](int stage, bool is_first) {
        if (is_first) make_ready<Config::kThreads>(shared.queries);
        if (Config::kWgmma || sizeof(KVElement) == sizeof(QElement))
          make_ready<Config::kThreads>(shared.stages[stage]);
      },
      [&](const Keys& keys, int stage, auto prefetch) {
        float scales[2] = {1, 1}, products[1][kCount];
#pragma unroll
        for (int r = 0; r < 2 * (kKeyScaleColumns == 0); ++r) {
          scales[r] = ScaleFormat<false>::read(call, item.batch, item.key_head,
                                               keys.rows[row + strip_row(r)]);
        }
        dot_rows<kHeadDim>(products, shared.stages[stage], row, shared.queries, prefetch);
        int key = keys.positions[own];
        bool stores = key < call.keys && lane_index() % 4 < 2;
        bool is_missing = kPaged && keys.rows[own] == kNoRow;
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          u32 rank = rank_of(score(products[0], weights, token, scales));
          if (stores && (!kRagged || item.tokens.holds(token)))
            ranks[token * pitch + key] = is_missing ? ~0u : rank;
        }
      });
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  Shared& shared = shared_memory<Shared>();
  u32 nth = blockIdx.x % params.rounds.at_once;
  int first_key = blockIdx.x / params.rounds.at_once * params.rounds.span;
  auto tile = TopTile<kTokens>::at(params, nth);
  u32* ranks = static_cast<u32*>(params.ranks.data) + i64(nth) * kTokens * params.ranks.columns;
  for (int row = tile.rows.begin, end; warp_any(row < tile.rows.end); row = end) {
    int sequence = kRagged ? sequence_of(call, row) : tile.entry;
    end = row + 1;
    if (warp_any(sequence < 0)) continue;
    Batch batch(call, sequence);
    Visibility visibility = Visibility::of(call, batch);
    int before = first_row_of(call, batch);
    end = kRagged ? min(tile.rows.end, before + visibility.queries) : tile.rows.end;
    Span queries = {row - before, end - before}, keys = visibility.keys_seen_by(queries);
    keys = {max(keys.begin, first_key), min(keys.end, first_key + params.rounds.span)};
    Span heads = {tile.key_head * Config::kGroup, tile.key_head * Config::kGroup + 1};
    if (warp_any(visibility.cover(call, batch, heads, queries, keys) == Cover::kEmpty)) continue;
    __syncthreads();
    if (threadIdx.x == 0) {
      Span tokens = {row - tile.rows.begin, end - tile.rows.begin};
      shared.item = {visibility, batch, tile.key_head, tokens, keys};
    }
    __syncthreads();
    run_item(call, shared, tile.rows.begin, ranks, params.ranks.columns);
    if constexpr (!kRagged) break;
  }
}
