// With transposed scores a thread needs the stats of many queries, and shared memory answers slowly
// while matmuls run. So with kFoldsStats the matmuls for S and dP add the offset and subtract delta
// themselves, in one more step: a matrix of ones and zeros times the queries' StatTerms.
#pragma once

#include "common/gradients.h"
#include "sm90/tiles.h"

namespace sdpa {

// Of an operand whose rows are 16 bytes with no swizzle, so that a step's second eight terms are
// its first again. `pitch` is the bytes from eight rows to the next eight.
DEVICE u64 narrow_descriptor(const void* rows, u32 pitch) {
  return u64(pitch / 16) << 32 | ptx::shared_address(rows) / 16;
}

// A step's stats. Terms cannot stand for those of far rows, so a call that has any takes the plain
// ones.
template <int kQueries, bool kMayHaveTerms>
union StepStats {
  BlockStats<kQueries> plain;
  StatTerms terms[kMayHaveTerms ? kQueries : 1];
};

// The left operands, which pick the terms of kOffset or of kDelta. Every term comes twice, so they
// hold halves. This is word `lane` of eight rows, and what that lane has of them in a register.
DEVICE u32 picker_word(Stat which) { return lane_index() / 2 % 2 == which ? 0x3f003f00 : 0; }

// Where registers are short, the pickers lie in shared memory.
struct alignas(128) SharedPickers {
  u32 words[2][32];

  // One warp calls it, before the CTA's first barrier.
  DEVICE void init() {
    words[kOffset][lane_index()] = picker_word(kOffset);
    words[kDelta][lane_index()] = picker_word(kDelta);
    ptx::fence_async_shared();
  }
};

template <Stat kWhich, bool kHoldsPickers>
class StatAdder {
 public:
  DEVICE StatAdder() { words_[0] = words_[1] = words_[2] = words_[3] = picker_word(kWhich); }

  // Call it before the matmul starts.
  DEVICE void pin() {
    if constexpr (kHoldsPickers) ptx::pin(words_);
  }

  // Joins the matmul that has started on `result`.
  template <int kCount>
  DEVICE void add(float (&result)[kCount], const StatTerms (&terms)[2 * kCount],
                  const auto& pickers) {
    u64 right = narrow_descriptor(terms, 8 * sizeof(StatTerms));
    if constexpr (kHoldsPickers) {
      ptx::wgmma<bf16, false>(result, words_, right, true);
    } else {
      u64 left = narrow_descriptor(pickers.words[kWhich], 0);
      ptx::wgmma<bf16, false, false>(result, left, right, true);
    }
  }

 private:
  u32 words_[4];
};

}  // namespace sdpa
