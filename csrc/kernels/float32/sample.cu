// Chooses the scales of one key head's vectors (float32/ranges.h) from a sample of their rows.
// Finding their true maxima would take another pass over memory.
#include "float32/rows.h"

namespace sdpa {

constexpr int kWarps = 4, kPasses = 4;  // for each vector
constexpr int kSample = kWarps * kPasses * kRowsAtOnce;
constexpr int kSampled = Config::kThreads / 32 / kWarps;
constexpr int kWidest = kHeadDim > kValueDim ? kHeadDim : kValueDim;
constexpr int kAtOnce = kWidest <= 128 ? kPasses : 2;  // the passes whose rows fit the registers

// The exponent that the largest sampled value or cotangent gets.
constexpr int kTarget = 8;

// The largest magnitudes in the sample, as bits.
struct Records {
  u32 of_column[kVectorKinds][kWidest];
  u32 of_all[kVectorKinds];
};
using Shared = Config::SharedMemory<Records>;

// A warp that finds only zeros, as in a cotangent of a few tokens, goes through its share of all
// the rows until it finds something.
template <Vector kVector>
DEVICE void measure(const Call& call, const Tensor& array, const Batch& batch, int key_head) {
  using Share = RowShare<Rows<kVector>::kColumns>;
  Shared& shared = shared_memory<Shared>();
  int group = Rows<kVector>::group(call), live = Rows<kVector>::live(call, batch);
  u32 columns[4 * Share::kFours] = {}, largest = 0;
  auto visit = [&](auto token_of, auto head_of) {
    for_rolled<kPasses, kAtOnce>([&](int first) {
      Share rows[kAtOnce];
#pragma unroll
      for (int pass = 0; pass < kAtOnce; ++pass) {
        int nth = ((first + pass) * kRowsAtOnce + lane_index() / kRowLanes) * kWarps +
                  warp_index() % kWarps;
        int token = token_of(nth), head = key_head * group + head_of(nth);
        rows[pass].read(batch.at<const float>(array, head, token), token < live);
      }
#pragma unroll
      for (int i = 0; i < 4 * Share::kFours; ++i) {
#pragma unroll
        for (const Share& row : rows) columns[i] = max(columns[i], row.magnitude_bits(i));
        largest = max(largest, columns[i]);
      }
    });
    largest = __reduce_max_sync(kAllLanes, largest);
  };
  visit([&](int nth) { return int(i64(max(live - 1, 0)) * nth / (kSample - 1)); },
        [&](int nth) { return nth * group / kSample; });
  for (int head = 0, first = 0; head < group && !largest;) {
    visit([&](int nth) { return first + nth; }, [&](int) { return head; });
    if ((first += kSample) >= live) first = 0, ++head;
  }
#pragma unroll
  for (int i = 0; i < 4 * Share::kFours; ++i) {
    if (columns[i]) atomicMax(&shared.of_column[kVector][Share::column(i)], columns[i]);
  }
  if (lane_index() == 0) atomicMax(&shared.of_all[kVector], largest);
}

// The exponent of a vector's scale. Those of the queries and the keys have a fixed sum, which the
// planner has taken out of the call's scale, and leave the two alike in size.
DEVICE int scale_exponent(const Params& params, int vector) {
  const u32* largest = shared_memory<Shared>().of_all;
  auto exponent = [&](int of) { return largest[of] ? int(largest[of] >> 23) - 127 : 0; };
  if (vector > kVectorK) return clamp(kTarget - exponent(vector), -126, 126);
  int sum = params.product_exponent;
  int of_queries = (sum + exponent(kVectorK) - exponent(kVectorQ)) >> 1;
  of_queries = clamp(of_queries, max(sum, 0) - 126, min(sum, 0) + 126);
  return vector == kVectorQ ? of_queries : sum - of_queries;
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 1)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  static_assert(sizeof(HeadRange) == Config::kRangeBytes);
  const Call& call = params.call;
  Shared& shared = shared_memory<Shared>();
  int vector = warp_index() / kWarps, thread = threadIdx.x % (32 * kWarps);
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<int*>(call.has_redo.data) = params.has_redo;
  for (int item = blockIdx.x; item < call.batch_size * call.key_heads; item += gridDim.x) {
    Batch batch(call, item / call.key_heads);
    int key_head = item % call.key_heads;
    for_rolled<kWidest, 32 * kWarps>([&](int first) {
      if (first + thread < kWidest) shared.of_column[vector][first + thread] = 0;
    });
    if (thread == 0) shared.of_all[vector] = 0;
    __syncthreads();
    if (vector == kVectorQ) measure<kVectorQ>(call, call.query, batch, key_head);
    if (vector == kVectorK) measure<kVectorK>(call, call.key, batch, key_head);
    if (vector == kVectorV) measure<kVectorV>(call, call.value, batch, key_head);
    if (kSampled > kVectorO && vector == kVectorO)
      measure<kVectorO>(call, params.d_out, batch, key_head);
    __syncthreads();

    // A column that is small throughout may be all that another's large one meets.
    float scale = __int_as_float((127 + scale_exponent(params, vector)) << 23);
    bool has_small_column = false;
    for_rolled<kWidest, 32 * kWarps>([&](int first) {
      u32 bits = first + thread < kWidest ? shared.of_column[vector][first + thread] : 0;
      has_small_column |= bits && __uint_as_float(bits) * scale < 2 * kLeastSize;
    });
    has_small_column = __syncthreads_or(has_small_column);
    HeadRange& range = HeadRange::of(call, batch, key_head);
    if (thread == 0) range.scales[vector] = scale, range.squares[vector] = Extremes::none();
    if (threadIdx.x == 0) {
      range.deltas = range.bare_deltas = Extremes::none();
      range.value_reciprocals = 0;
      range.is_left_out = has_small_column;
    }
  }
}
