// Makes the 16-bit copies of float32 vectors that wgmma multiplies. Padding becomes zeros.
#include "common/gradients.h"
#include "float32/parts.h"
#include "float32/rows.h"

namespace sdpa {

constexpr int kPasses = 16 / kRowsAtOnce;

// The squared norm of a scaled row. It is zero only for zeros, and infinite if the copy is.
template <int kColumns>
DEVICE float square_of(const RowShare<kColumns>& row, float scale) {
  float square = 0;
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < 4 * row.kFours; ++i) {
    square = fmaf(row.values[i] * scale, row.values[i] * scale, square);
    largest = max(largest, row.magnitude_bits(i));
  }
  if (largest) square = __uint_as_float(largest) * scale <= 65504 ? square + 1e-30f : infinity();
#pragma unroll
  for (int distance = 1; distance < kRowLanes; distance *= 2) {
    square += __shfl_xor_sync(kAllLanes, square, distance);
  }
  return square;
}

// What the copy's parts add up to. Below full precision that is the TF32 value, which all of a
// call's kernels must agree on.
DEVICE float kept_of(float x, float scale) {
  if constexpr (kScaledCopies) return kFullPrecision ? x * scale : without_ties(x * scale);
  return kFullPrecision ? x : __uint_as_float(ptx::round_to_tf32(x));
}

template <int kColumns>
DEVICE void write_row(MatmulElement* copy, const RowShare<kColumns>& row, float scale) {
  constexpr int kPitch = kFloatParts > 1 ? round_up(kColumns, 64) : kColumns;
#pragma unroll
  for (int i = 0; i < 4 * row.kFours; i += 4) {
    auto kept = [&](int j) { return kept_of(row.values[i + j], scale); };
    float2 first = make_float2(kept(0), kept(1)), second = make_float2(kept(2), kept(3));
#pragma unroll
    for (int part = 0; part < kFloatParts; ++part) {
      uint2 words = make_uint2(take_part(first), take_part(second));
      if (row.column(i) < kPitch)
        *reinterpret_cast<uint2*>(copy + part * kPitch + row.column(i)) = words;
    }
  }
}

template <Vector kVector>
DEVICE void narrow(const Call& call, const Tensor& array, const Tensor& copy) {
  using Own = Rows<kVector>;
  if (!copy.data) return;
  int strips = ceil_div(Own::tokens(call), 16), heads = call.key_heads * Own::group(call);
  for_each_strip<Config::kThreads>(call, strips, heads, [&](const StripItem& item) {
    Batch batch(call, item.batch);
    int live = Own::live(call, batch), first = 16 * item.strip + lane_index() / kRowLanes;
    // Unscaled queries have one copy for the batch entries that share them, whatever their lengths.
    if (kVector == kVectorQ && !kScaledCopies) live = call.queries;
    RowShare<Own::kColumns> rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      int token = first + pass * kRowsAtOnce;
      rows[pass].read(batch.at<const float>(array, item.head, token), token < live);
    }
    auto range = [&] { return &HeadRange::of(call, batch, item.head / Own::group(call)); };
    float scale = kScaledCopies ? __ldg(&range()->scales[kVector]) : 1;
    Extremes squares = Extremes::none();
    float reciprocals = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (int token = first + pass * kRowsAtOnce; token < Own::tokens(call)) {
        write_row(batch.at<MatmulElement>(copy, item.head, token), rows[pass], scale);
      }
      if constexpr (kScaledCopies) {
        float square = square_of(rows[pass], scale);
        // Beside a zero value, weights that float16 loses could be all of a row's output.
        bool counts = kVector == kVectorV && first + pass * kRowsAtOnce < live;
        squares.take(counts && square == 0 ? 1e-30f : square);
        if (square > 0) reciprocals += fminf(rsqrtf(square), 1 / kLeastSize);
      }
    }
    if constexpr (kScaledCopies) squares.merge_into(range()->squares[kVector]);
    if constexpr (kScaledCopies && kVector == kVectorV) {
      reciprocals += __shfl_xor_sync(kAllLanes, reciprocals, kRowLanes);
      reciprocals += __shfl_xor_sync(kAllLanes, reciprocals, 2 * kRowLanes);
      if (lane_index() == 0)
        atomicAdd(&range()->value_reciprocals, u64(reciprocals * kReciprocalUnit));
    }
  });
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const auto &arrays = params.arrays, &copies = params.copies;
  narrow<kVectorQ>(params.call, arrays.query, copies.query);
  narrow<kVectorK>(params.call, arrays.key, copies.key);
  narrow<kVectorV>(params.call, arrays.value, copies.value);
  narrow<kVectorO>(params.call, arrays.d_out, copies.d_out);
}
