// Widens eight-bit keys and values into scratch, once, for the sequences whose many tiles of
// queries would each do so again. They get their rows of it in order, as far as there is room.
//
// A sequence has whole blocks there, with zeros for keys that are not live.
#include "common/bytes.h"
#include "common/scales.h"
#include "common/visibility.h"

namespace sdpa {

constexpr int kKeysAtOnce = 8;
constexpr int kNotWidened = -(1 << 30);  // negative, whichever key is added

// The keys to widen.
DEVICE Span keys_of(const Params& params, int sequence) {
  const Call& call = params.call;
  if (sequence >= call.batch_size) return {};
  Visibility visibility = Visibility::of(call, Batch(call, sequence));
  Span keys = visibility.keys_seen_by({0, visibility.queries});
  if (visibility.queries < params.least_queries || keys.empty()) return {};
  return {keys.begin - keys.begin % Config::kBlockKV, round_up(keys.end, Config::kBlockKV)};
}

// A warp widens all heads of the kKeysAtOnce keys from `first` on, into the rows from `row` on.
template <bool kOfValues, class Stored = KVElement>
DEVICE void widen(const Params& params, const Batch& batch, Span live, int first, int row) {
  const Call& call = params.call;
  const Tensor& scratch = kOfValues ? params.values : params.keys;
  using Format = ScaleFormat<kOfValues>;
  constexpr int kChunks = (kOfValues ? kValueDim : kHeadDim) / 8;
  constexpr int kAtOnce = 4;
  int key = first + lane_index() % kKeysAtOnce, count = kKeysAtOnce * call.key_heads * kChunks;
  u32 own_row = PageSlot::of(call, batch, key).row(call, live.holds(key));
  uint4* target = static_cast<uint4*>(scratch.data) + i64(row) * call.key_heads * kChunks;
#pragma unroll 1
  for (int start = 0; start < count; start += 32 * kAtOnce) {
    uint2 stored[kAtOnce] = {};
    float scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      u32 chunk = min(start + 32 * i + lane_index(), count - 1), vector = chunk / kChunks;
      int head = vector % params.key_heads, column = chunk % kChunks * 8;
      u32 found = __shfl_sync(kAllLanes, own_row, vector / params.key_heads);
      const KVElement* source =
          KeySource::of(kOfValues ? call.value : call.key, batch, head).at(found);
      if (found != kNoRow) stored[i] = __ldcs(reinterpret_cast<const uint2*>(source + column));
      scales[i] = Format::read(call, batch, head, found, column);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (int chunk = start + 32 * i + lane_index(); chunk < count) {
        target[chunk] = widen_eight<Stored, QElement, Format::kExists>(stored[i], scales[i]);
      }
    }
  }
}

// The launch's warps take turns with the rows of the scratch. This sequence's start at `row`.
DEVICE void widen_sequence(const Params& params, int sequence, Span keys, int row) {
  constexpr int kArrays = Config::kWithValues ? 2 : 1;
  const Call& call = params.call;
  Batch batch(call, sequence);
  Span live = Visibility::of(call, batch).live_keys();
  int warps = gridDim.x * (Config::kThreads / 32),
      warp = blockIdx.x * (Config::kThreads / 32) + warp_index();
  int unit = warp - row / kKeysAtOnce * kArrays % warps;
#pragma unroll 1
  for (unit += unit < 0 ? warps : 0; unit < keys.size() / kKeysAtOnce * kArrays; unit += warps) {
    int ahead = unit / kArrays * kKeysAtOnce;
    if (unit % kArrays) {
      widen<true>(params, batch, live, keys.begin + ahead, row + ahead);
    } else {
      widen<false>(params, batch, live, keys.begin + ahead, row + ahead);
    }
  }
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads, 4)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
#pragma unroll 1
  for (int first = 0, used = 0; first < call.batch_size; first += 32) {
    Span own = keys_of(params, first + lane_index());
    int own_offset = kNotWidened;
    for (u32 left = __ballot_sync(kAllLanes, !own.empty()); left; left &= left - 1) {
      int lane = __ffs(left) - 1;
      Span keys = {__shfl_sync(kAllLanes, own.begin, lane), __shfl_sync(kAllLanes, own.end, lane)};
      if (keys.size() > params.keys.rows - used) continue;
      if (lane == lane_index()) own_offset = used - keys.begin;
      widen_sequence(params, first + lane, keys, used);
      used += keys.size();
    }
    if (int sequence = first + threadIdx.x;
        blockIdx.x == 0 && threadIdx.x < 32 && sequence < call.batch_size) {
      *Batch(call, sequence).at<int>(params.widened_rows) = own_offset;
    }
  }
}
