// The weights of a call with no selection. A CTA holds a tile of keys, and the rows that may see
// them stream past. Each row of a step has the same head in all steps, so a thread's sums need no
// others' until the end.
#include "weights/strip.h"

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

DEVICE void load_keys(const Call& call, Shared& shared) {
  const Item& item = shared.item;
  if (int i = threadIdx.x; i < kParts * kKeys) {
    shared.keys[i / kKeys].put(i % kKeys, ListedKey::of(call, item, item.first_key + i));
  }
  __syncthreads();
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    load_stage<Config>(shared.stages[part], call, item, shared.keys[part]);
}

DEVICE void add_steps(const Params& params, Shared& shared, Sums& sums) {
  const Call& call = params.call;
  const Item& item = shared.item;
  Span keys = {item.first_key, item.first_key + kParts * kKeys};
  Span seen = item.visibility.queries_seeing(keys);
  int stride = params.splits.value * kTokens, start = seen.begin + item.split * kTokens;
  auto walk = walk_blocks<false>(ceil_div(max(seen.end - start, 0), stride), [&](int step, int) {
    Span rows = {start + step * stride, start + step * stride + kTokens};
    return item.visibility.cover(call, item.batch, {item.first_head, item.first_head + kPack}, rows,
                                 keys);
  });
  int row = warp_index() % kStrips * 16, part = warp_index() / kStrips;
  auto query_at = [&](Block step, u32 i) {
    return i < kTokens * kPack ? start + step.index * stride + int(i / kPack) : call.queries;
  };
  auto fragment_of = [&](Block step) {
    u32 upper = row + strip_row(0), lower = row + strip_row(1);
    return Fragment<false, kKeys>{
        {query_at(step, upper), query_at(step, lower)},
        {item.first_head + int(upper % kPack), item.first_head + int(lower % kPack)},
        keys.begin + part * kKeys};
  };
  const QElement* queries =
      item.batch.at<const QElement>(call.query, item.first_head, item.first_row);
  auto load = [&](Block step, int stage) {
    gather<Config::kThreads>(shared.queries[stage], [&](u32 i) {
      int query = query_at(step, i);
      return RowSource<QElement>{
          queries + u32(query) * call.query.row_stride + i % kPack * call.query.head_stride,
          query < item.visibility.queries};
    });
    ptx::commit_copies();
    return Residuals::of(call, item, fragment_of(step), item.first_row);
  };

  Block step = walk.next();
  if (!warp_any(step.exists())) return;
  load_keys(call, shared);
  Residuals residuals = load(step, 0), later = {};
  for (int done = 0; warp_any(step.exists()); ++done) {
    Block next = walk.next();
    ptx::wait_copies<0>();
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      if (done == 0) make_stage_ready<Config>(shared.stages[i]);
    }
    make_ready<Config::kThreads>(shared.queries[done % 2]);
    __syncthreads();
    if (next.exists()) later = load(next, (done + 1) % 2);
    ScoreSite<false, kKeys> site = {call, item.batch, fragment_of(step)};
    float weights[1][kCount];
    find_weights<Config>(weights, item, site, residuals, step.cover, shared.queries[done % 2], row,
                         shared.stages[part]);
    if constexpr (Config::kWantsAll) {
      scatter_weights<Config>(params.weights, site, weights[0], item.first_row);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[row_of(i) % kSumRows][slot_of(i)] += weights[0][i];
    }
    step = next, residuals = later;
  }
}

// Adds up each head's rows in a fixed order, for 16 keys of each part at a time.
DEVICE void store(const Params& params, Shared& shared, const Sums& sums) {
  constexpr int kPitch = 17;
  const Item& item = shared.item;
  float* own = shared.sums + (16 * warp_index() + strip_row(0)) * kPitch;
#pragma unroll
  for (int first = 0; first < kKeys; first += 16) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float sum = row_of(i) < kSumRows ? sums[row_of(i) % kSumRows][first / 4 + slot_of(i)] : 0;
      own[8 * row_of(i) * kPitch + strip_column(slot_of(i))] = sum;
    }
    __syncthreads();
    for_rolled<kParts * 16 * kPack, Config::kThreads>([&](int ahead) {
      u32 i = ahead + threadIdx.x, head = i % kPack, column = i / kPack % 16, part = i / kPack / 16;
      int key = item.first_key + part * kKeys + first + column;
      if (part >= kParts || key >= params.call.keys) return;
      float total = 0;
#pragma unroll
      for (int token = 0; token < kTokens; ++token)
        total += shared.sums[(part * Config::kBlockQ + token * kPack + head) * kPitch + column];
      *item.batch.at<float>(params.weights, item.first_head + head, key, item.split) = total;
    });
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.item = item_at(params, blockIdx.x);
  __syncthreads();
  Sums sums = {};
  add_steps(params, shared, sums);
  if constexpr (Config::kWantsKeys) store(params, shared, sums);
}
