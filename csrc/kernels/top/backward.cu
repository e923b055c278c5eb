// The gradient of the chosen keys' scores. A CTA holds the heads of one list of one token, and
// gathers its keys.
//
// A head's slope for a key is the score's cotangent, or 0 where the ReLU is off. With u the sum of
// a head's slopes times their keys, dQ is u times the head's weight, and the weight's gradient is q
// . u.
#include "common/row_sums.h"
#include "sparse/stream.h"

namespace sdpa {

constexpr int kThreads = Config::kThreads, kWarps = kThreads / 32, kKeys = Config::kBlockKV;
constexpr int kHeads = Config::kBlockQ, kWidth = round_up(kHeadDim, 16 * kWarps);
constexpr int kOwnColumns = kWidth / kWarps;

struct Pick {
  u32 row;  // or kNoRow
  float cotangent;
};

struct alignas(16) Picks {
  u32 rows[kKeys];
  float cotangents[kKeys];

  DEVICE void put(int i, Pick pick) { rows[i] = pick.row, cotangents[i] = pick.cotangent; }
};

struct Records {
  Picks picks[kStepLists];
  float largest[2][kWarps];
};
using Shared = Config::SharedMemory<Records>;

// float16 has too little range for slopes and weights, so each is divided by its list's largest.
// The whole CTA calls it.
DEVICE float unit_of(float (&largest)[kWarps], int count, auto value) {
  if constexpr (!kSame<QElement, f16>) return 1;
  u32 own = __float_as_uint(0x1p-126f);
  for (int i = threadIdx.x; i < count; i += kThreads)
    own = max(own, __float_as_uint(fabsf(value(i))));
  own = __reduce_max_sync(kAllLanes, own);
  if (lane_index() == 0) largest[threadIdx.x / 32] = __uint_as_float(own);
  __syncthreads();
  float found = 0;
#pragma unroll
  for (float x : largest) found = fmaxf(found, x);
  return found;
}

// Adds the warp's 16 keys' gradients to their sums, and leaves their slopes in shared memory.
DEVICE void of_keys(Shared& shared, const Picks& picks, auto& keys, float* sums, const Tensor& sum,
                    float gain) {
  int row = 16 * warp_index();
  float slopes[1][kHeads / 2] = {};
  if constexpr (Config::kRelu) multiply(slopes, rows_of(keys, row), rows_of(shared.queries));
#pragma unroll
  for (int i = 0; i < kHeads / 2; ++i) {
    float cotangent = picks.cotangents[row + strip_row(row_of(i))];
    slopes[0][i] = !Config::kRelu || slopes[0][i] > 0 ? cotangent : 0;
  }
  shared.slopes.store(row, 0, slopes[0]);
#pragma unroll
  for (int i = 0; i < kHeads / 2; ++i) slopes[0][i] *= shared.weights[strip_column(slot_of(i))];
  auto weighted = from_values<QElement>(slopes);
#pragma unroll
  for (int first = 0; first < kWidth; first += 64) {
    float gradient[1][32] = {};
    multiply(gradient, weighted, columns_of(shared.queries, first));
    if constexpr (kSame<QElement, f16>) scale_rows(gradient[0], {gain, gain});
    for_both_rows([&](int r) {
      add_row_to_sum(sums + first, sum, picks.rows[row + strip_row(r)], gradient[0], r);
    });
  }
}

// `u` has the warp's columns of every head.
DEVICE void store(const Params& params, Shared& shared, const Batch& batch, int first_head,
                  int token, const float (&u)[kHeads / 16][kOwnColumns / 2], float unit) {
  const Call& call = params.call;
  int column = kOwnColumns * warp_index();
#pragma unroll
  for (int strip = 0; strip < kHeads / 16; ++strip) {
    for_both_rows([&](int r) {
      int own = 16 * strip + strip_row(r), head = first_head + min(own, call.group - 1);
      const QElement* query = batch.at<const QElement>(call.query, head, token, column);
      float dot = 0;
#pragma unroll
      for (int slot = 0; slot < kOwnColumns / 4; ++slot) {
        float x = u[strip][slot / 2 * 4 + 2 * r + slot % 2];
        // A row that chose nothing may be padding, and hold anything.
        if (column + strip_column(slot) < kHeadDim && x != 0)
          dot = fmaf(x, ptx::to_float(query[strip_column(slot)]), dot);
      }
      dot = quad_sum(dot);
      if (lane_index() % 4 == 0) shared.weight_sums[threadIdx.x / 32 * kHeads + own] = dot;
      float weight = unit == 0 ? 0 : *batch.at<const float>(call.head_weights, head, token);
      QElement* target = batch.at<QElement>(params.d_query, head, token, column);
      store_row(own < call.group ? target : nullptr, u[strip], r, weight * unit, kHeadDim - column);
    });
  }
  __syncthreads();
  for (int own = threadIdx.x; own < call.group; own += kThreads) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.weight_sums[warp * kHeads + own];
    *batch.at<float>(params.d_head_weights, first_head + own, token) = sum * unit;
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  Shared& shared = shared_memory<Shared>();
  int token = blockIdx.x % call.queries, list = blockIdx.x / call.queries;
  int key_head = list % call.key_heads, first_head = key_head * call.group;
  Batch batch(call, list / call.key_heads);
  const int* chosen = batch.at<const int>(call.selection, key_head, token);
  const float* cotangents = batch.at<const float>(params.d_top_scores, key_head, token);
  int k = call.selection.columns;
  auto pick_at = [&](int i) {
    if (i >= k) return Pick{kNoRow, 0};
    Pick pick = {u32(__ldg(chosen + i)), __ldg(cotangents + i)};
    return pick.row < u32(call.keys) ? pick : Pick{kNoRow, 0};
  };
  auto weight_at = [&](int i) {
    return i < call.group ? *batch.at<const float>(call.head_weights, first_head + i, token) : 0;
  };
  float unit = unit_of(shared.largest[0], k, [&](int i) { return pick_at(i).cotangent; });
  float weight_unit = unit_of(shared.largest[1], kHeads, weight_at);
  for (int i = threadIdx.x; i < kHeads; i += kThreads)
    shared.weights[i] = weight_at(i) / weight_unit;
  gather<kThreads>(shared.queries, [&](int i) {
    return RowSource<QElement>{batch.at<const QElement>(call.query, first_head + i, token),
                               i < call.group};
  });

  KeySource source = KeySource::of(call.key, batch, key_head);
  Tensor sum = params.d_key;
  sum.columns = 16 * call.key_heads * kWidth;  // as `pitch_of` counts them
  float* sums = row_of_sum(sum, batch, key_head, 0);
  float u[kHeads / 16][kOwnColumns / 2] = {};
  bool chose_any = false;
  stream<kKeys>(
      shared.picks, ceil_div(k, kKeys),
      [&](int step, int i) {
        Pick pick = pick_at(step * kKeys + i);
        return Pick{pick.row, pick.cotangent / unit};
      },
      [&](const Picks& picks, int stage) {
        gather<kThreads>(shared.stages[stage], [&](int i) {
          return RowSource<QElement>{source.at(picks.rows[i]), picks.rows[i] != kNoRow};
        });
      },
      [&](int stage, bool is_first) {
        if (is_first) make_ready<kThreads>(shared.queries);
        make_ready<kThreads>(shared.stages[stage]);
      },
      [&](const Picks& picks, int stage) {
        if (!warp_any((picks.rows[lane_index()] & picks.rows[32 + lane_index()]) != kNoRow)) return;
        chose_any = true;
        of_keys(shared, picks, shared.stages[stage], sums, sum, unit * weight_unit);
        __syncthreads();
        multiply(u, columns_of(shared.slopes),
                 columns_of(shared.stages[stage], kOwnColumns * warp_index()));
      });
  store(params, shared, batch, first_head, token, u, chose_any ? unit : 0);
}
