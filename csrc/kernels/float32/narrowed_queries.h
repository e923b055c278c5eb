// A forward pass reads each query once, so a copy of them would only double that traffic. Where a
// consumer has the registers, it narrows its float32 rows itself and holds them as an operand.
//
// No row can be too small: what float16 drops of it would not change a weight.
#pragma once

#include "common/fragment.h"
#include "float32/ranges.h"
#include "sm90/tiles.h"

namespace sdpa {

struct NarrowedQueries {
  static constexpr int kWords = ceil_div(kHeadDim, 16) * 4;
  u32 words[kWords];

  // Leaves the tile's head out if a live row overflows.
  DEVICE void narrow(const Call& call, const auto& tile, const auto& queries, float scale) {
    float largest[2] = {};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      u32 offset =
          queries.offset(consumer_strip() + strip_row(word % 2), strip_column(word / 2 * 2));
      float2 pair = *reinterpret_cast<const float2*>(queries.bytes + offset + lane_index() % 2 * 8);
      largest[word % 2] = fmaxf(largest[word % 2], fmaxf(fabsf(pair.x), fabsf(pair.y)));
      words[word] = ptx::pack<f16>(without_ties(pair.x * scale), without_ties(pair.y * scale));
    }
    auto overflows = [&](int r) {
      return largest[r] * scale > 65504 &&
             tile.query(consumer_strip() + strip_row(r)) < tile.visibility.queries;
    };
    if (warp_any(overflows(0) || overflows(1)))
      HeadRange::of(call, tile.batch, tile.key_head).leave_out(call);
  }

  // As in HeldColumns, whose place it takes. `narrow` has read them already.
  DEVICE void read(const auto&) const {}
};

template <int kTerms, int kCount, int kSlabBytes, class B>
DEVICE void start_matmul(float (&result)[kCount], NarrowedQueries& held,
                         Operand<float, false, kSlabBytes>, B b) {
  start_matmul(result, held.words, b);
}

}  // namespace sdpa
