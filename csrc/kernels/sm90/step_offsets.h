// The RowOffsets of a step's queries in sm90/weights.cu. Spare warps find them while earlier steps
// run, so no launch has to prepare them.
#pragma once

#include "common/row_offset.h"

namespace sdpa {

template <int kQueries>
struct alignas(16) StepOffsets {
  // Of each 16 queries, a thread's four lie together, so that one load brings them.
  float offsets[kQueries], shifts[kQueries];

  // One warp calls it. Tells whether any row is shifted.
  DEVICE bool fill(const Call& call, const Batch& batch, int head, int first_query, int live) {
    constexpr int kRounds = kQueries / 32;
    int first = first_query + lane_index();
    const float* source = batch.at<const float>(call.residual, head, first);
    float lse[kRounds];
    bool is_shifted = false;
#pragma unroll
    for (int i = 0; i < kRounds; ++i, source += 32 * call.residual.row_stride)
      lse[i] = u32(first + 32 * i) < u32(live) ? __ldg(source) : -infinity();
#pragma unroll
    for (float x : lse) is_shifted |= RowOffset::of(x, 0).is_shifted;
    is_shifted = warp_any(is_shifted);
    u32 lane = lane_index(),
        place = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
    // These warps queue behind the consumers for every instruction, so the usual case has few.
    if (!is_shifted) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) offsets[32 * i + place] = RowOffset::of(lse[i], 0).offset;
      return false;
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      bool has_error = lse[i] != -infinity();
      float error = has_error ? batch.value_or(call.residual_error, 0.f, head, first + 32 * i) : 0;
      RowOffset row = RowOffset::of(lse[i], error);
      offsets[32 * i + place] = row.offset, shifts[32 * i + place] = row.shift;
    }
    return true;
  }

  // That of one of the thread's columns.
  DEVICE float of_slot(Stat which, int slot) const {
    auto fours = reinterpret_cast<const float4*>(which == kShift ? shifts : offsets);
    float4 four = fours[slot / 4 * 4 + lane_index() % 4];
    return slot % 4 == 0 ? four.x : slot % 4 == 1 ? four.y : slot % 4 == 2 ? four.z : four.w;
  }
};

}  // namespace sdpa
