// The weights of a call with no selection. A CTA holds a tile of keys, and the rows that may see
// them stream past. Each row of a step has the same head in all steps, so a thread's sums need no
// others' until the end.
#include "weights/row_steps.h"

namespace sdpa {

constexpr int kPack = Config::kPack, kTokens = Config::kBlockQ / kPack, kParts = Config::kKeyParts;
constexpr int kKeys = Config::kBlockKV, kCount = kKeys / 2, kStrips = Config::kBlockQ / 16;
// A thread's two rows, which lie 8 apart, share their sums if they are of one head.
constexpr int kSumRows = 8 % kPack == 0 ? 1 : 2;

struct Item {
  Visibility visibility;
  Batch batch;
  int key_head, first_head, first_key, first_row, split;
};

struct Records {
  Item item;
  KeyList<kKeys> keys[kParts];
  RowStep<Config::kBlockQ> steps[2];
};
using Shared = Config::SharedMemory<Records>;
using Sums = float[kSumRows][kCount / 2];

DEVICE Item item_at(const Params& params, u32 index) {
  const Call& call = params.call;
  int split = index % params.splits, pack = index / params.splits % params.packs;
  u32 tile = index / params.splits / params.packs;
  Batch batch(call, tile / params.key_tiles);
  return {Visibility::of(call, batch),
          batch,
          pack * kPack / call.group,
          pack * kPack,
          int(tile % params.key_tiles) * kParts * kKeys,
          first_row_of(call, batch),
          split};
}

DEVICE void load_rows(const Params& params, Shared& shared, Span keys, Span seen) {
  const Call& call = params.call;
  const Item item = shared.item;
  int stride = params.splits.value * kTokens, start = seen.begin + item.split * kTokens;
  auto walk = walk_blocks<false>(ceil_div(max(seen.end - start, 0), stride), [&](int nth, int) {
    Span rows = {start + nth * stride, start + nth * stride + kTokens};
    return item.visibility.cover(call, item.batch, {item.first_head, item.first_head + kPack}, rows,
                                 keys);
  });
  load_steps<Config>(shared, [&](auto& step, auto& queries) {
    Block block = walk.next();
    if (!warp_any(block.exists())) return Cover::kEmpty;
    ListedRow own[RowStep<Config::kBlockQ>::kLaneRows];
#pragma unroll
    for (int nth = 0; nth < step.kLaneRows; ++nth) {
      u32 i = 32 * nth + lane_index();
      own[nth] = {
          i < kTokens * kPack ? start + block.index * stride + int(i / kPack) : call.queries,
          item.first_head + int(i % kPack)};
    }
    step.load(queries, call, item, item.first_row, own);
    return block.cover;
  });
}

DEVICE void add_steps(const Params& params, Shared& shared, Sums& sums) {
  const Call& call = params.call;
  const Item& item = shared.item;
  int row = warp_index() % kStrips * 16, part = warp_index() / kStrips;
  take_steps<Config>(shared, call, item, shared.keys, [&](const auto& step, auto& queries) {
    auto rows = step.rows.fragment(row, nullptr);
    ScoreSite<false, kKeys> site = {
        call,
        item.batch,
        {{rows.row[0], rows.row[1]}, {rows.head[0], rows.head[1]}, item.first_key + part * kKeys}};
    float weights[kCount] = {};
    find_weights<Config>(weights, item, site, step.cover, queries, row, shared.stages[part],
                         step.residuals(row));
    if constexpr (Config::kWantsAll) {
      scatter_weights<Config>(params.weights, site, weights, item.first_row);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[row_of(i) % kSumRows][slot_of(i)] += weights[i];
    }
  });
}

// Adds up each head's rows in a fixed order, for 16 keys of each part at a time.
DEVICE void store(const Params& params, Shared& shared, const Sums& sums) {
  constexpr int kPitch = 17;
  const Item& item = shared.item;
  float* own = shared.sums + (16 * warp_index() + strip_row(0)) * kPitch;
#pragma unroll
  for (int first = 0; first < kKeys; first += 16) {
    ptx::barrier_sync(2, Config::kThreads);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (int r = row_of(i); r < kSumRows)
        own[8 * r * kPitch + strip_column(slot_of(i))] = sums[r][first / 4 + slot_of(i)];
    }
    ptx::barrier_sync(2, Config::kThreads);
    for_rolled<kParts * 16 * kPack, Config::kThreads>([&](int ahead) {
      u32 i = ahead + threadIdx.x, head = i % kPack, column = i / kPack % 16, part = i / kPack / 16;
      int key = item.first_key + part * kKeys + first + column;
      if (part >= kParts || key >= params.call.keys) return;
      float totals[4] = {};
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (token * kPack % 16 >= 8 * kSumRows) continue;
        totals[token % 4] +=
            shared.sums[(part * Config::kBlockQ + token * kPack + head) * kPitch + column];
      }
      *item.batch.at<float>(params.weights, item.first_head + head, key, item.split) =
          (totals[0] + totals[1]) + (totals[2] + totals[3]);
    });
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads + 32,
                                             sdpa::Config::kResidentCtas)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.item = item_at(params, blockIdx.x);
  __syncthreads();
  const Item& item = shared.item;
  Span keys = {item.first_key, item.first_key + kParts * kKeys};
  Span seen = item.visibility.queries_seeing(keys);
  if (int i = threadIdx.x; i < kParts * kKeys) {
    // Keys that no row sees are not read.
    int key = seen.empty() ? params.call.keys : keys.begin + i;
    shared.keys[i / kKeys].put(i % kKeys, ListedKey::of(params.call, item, key));
  }
  __syncthreads();
  if (is_loading_warp<Config>()) return load_rows(params, shared, keys, seen);
  Sums sums = {};
  add_steps(params, shared, sums);
  if constexpr (Config::kWantsKeys) store(params, shared, sums);
}
