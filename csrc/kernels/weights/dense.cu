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
  float residuals[2][2][Config::kBlockQ];  // of each stage, and then their errors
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
  int live_queries = item.visibility.queries;
  auto query_at = [&](Block step, u32 i) {
    return i < kTokens * kPack ? start + step.index * stride + int(i / kPack) : call.queries;
  };
  // In bytes and 32 bits, an address is one instruction. Plans keep a token's heads under 2^24.
  const u8* queries = reinterpret_cast<const u8*>(
      item.batch.at<const QElement>(call.query, item.first_head, item.first_row));
  u32 pitch = call.query.row_stride * sizeof(QElement);
  u32 own_row = threadIdx.x % Config::kBlockQ, is_error = threadIdx.x / Config::kBlockQ % 2;
  auto own_of = [&](const Tensor& array) {
    return item.batch.at<const float>(array, item.first_head + own_row % kPack, item.first_row);
  };
  const float* own_residuals = is_error ? own_of(call.residual_error) : own_of(call.residual);
  i64 residual_stride = is_error ? call.residual_error.row_stride : call.residual.row_stride;
  auto load = [&](Block step, int stage) {
    gather<Config::kThreads>(shared.queries[stage], [&](u32 i) {
      int query = query_at(step, i);
      const u8* head = queries + i % kPack * kHeadDim * sizeof(QElement);
      return RowSource<QElement>{reinterpret_cast<const QElement*>(head + u64(u32(query)) * pitch),
                                 query < live_queries};
    });
    if (int query = query_at(step, own_row); threadIdx.x < 2 * Config::kBlockQ) {
      ptx::copy_word_async(ptx::shared_address(&shared.residuals[stage][is_error][own_row]),
                           own_residuals + u32(query) * residual_stride, query < live_queries);
    }
    ptx::commit_copies();
  };

  Block step = walk.next(), next;
  if (!warp_any(step.exists())) return;
  load_keys(call, shared);
  load(step, 0);
  ptx::wait_copies<0>();
#pragma unroll
  for (auto& stage : shared.stages) make_stage_ready<Config>(stage);
  for (int stage = 0; warp_any(step.exists()); step = next, stage ^= 1) {
    ptx::wait_copies<0>();
    make_ready<Config::kThreads>(shared.queries[stage]);
    __syncthreads();
    u32 rows[2] = {u32(row + strip_row(0)), u32(row + strip_row(1))};
    ScoreSite<false, kKeys> site = {
        call,
        item.batch,
        {{query_at(step, rows[0]), query_at(step, rows[1])},
         {item.first_head + int(rows[0] % kPack), item.first_head + int(rows[1] % kPack)},
         keys.begin + part * kKeys}};
    auto meanwhile = [&] {
      next = walk.next();
      if (warp_any(next.exists())) load(next, stage ^ 1);
      Residuals found;
      for_both_rows([&](int r) {
        float logsumexp = shared.residuals[stage][0][rows[r]];
        found.logsumexp[r] = site.fragment.row[r] < live_queries ? logsumexp : -infinity();
        found.error[r] = shared.residuals[stage][1][rows[r]];
      });
      return found;
    };
    find_weights<Config>(item, site, step.cover, shared.queries[stage], row, shared.stages[part],
                         meanwhile, [&](const float (&weights)[kCount]) {
                           if constexpr (Config::kWantsAll) {
                             scatter_weights<Config>(params.weights, site, weights, item.first_row);
                           } else {
#pragma unroll
                             for (int i = 0; i < kCount; ++i)
                               sums[row_of(i) % kSumRows][slot_of(i)] += weights[i];
                           }
                         });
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
