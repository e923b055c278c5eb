// Adds the gradients of a score_mod's captures to global memory.
#pragma once

#include "common/exact_sum.h"
#include "common/gradients.h"

namespace sdpa {

// A thread adds up what goes to one element of a capture for as long as that stays the same. `sums`
// holds an ExactSum for each element with kExactSums, and otherwise some copies of floats.
template <class C>
class CaptureSums {
 public:
  // Takes the cotangents of a thread's results of the score_mod, times `gain`, and what it got.
  template <int kCount, bool kTransposed, int kAlignment, class Inputs,
            class Places = ScoreCaptures>
  DEVICE void add(const Call& call, const Tensor& sums, const Batch& batch,
                  const Fragment<kTransposed, kAlignment>& fragment,
                  const float (&cotangents)[kCount], Inputs input, float gain) {
    ModSite site(call, batch, fragment);
    Captures<Places> captures = {call, batch};
    auto add_score = [&](const Score& x) {
      score_mod_capture_gradients(captures, x.input, site.b, x.h, x.q, x.kv, x.cotangent,
                                  [&](int load, int capture, int index, float change) {
                                    // The function may have no derivative where a key is hidden.
                                    add(sums, batch, gain, load, Places::start(capture) + index,
                                        x.cotangent == 0 ? 0 : change);
                                  });
    };
    with_flat_blocks<kCount>(site, captures, [&](auto slot_at) {
      auto score = [&](int n) -> Score {
        // Row by row, which keeps an index that depends on the key the same for longest.
        int r = n / (kCount / 2), slot = n % (kCount / 2), i = slot / 2 * 4 + 2 * r + slot % 2;
        return {input(i), cotangents[i], site.h[r], site.q(r, slot_at(i)), site.kv(r, slot_at(i))};
      };
      if constexpr (kIsRolled) {
        for_rolled<kCount>([&](int wanted) {
          // An index that is not a constant would move the arrays to local memory.
          Score found = score(0);
#pragma unroll
          for (int n = 1; n < kCount; ++n) found = n == wanted ? score(n) : found;
          add_score(found);
        });
      } else {
#pragma unroll
        for (int n = 0; n < kCount; ++n) add_score(score(n));
      }
    });
  }

  // Adds to one element, by way of one of the kCaptureSites loads.
  DEVICE void add(const Tensor& sums, const Batch& batch, float gain, int load, int element,
                  float change) {
    int run = kIsRolled ? 0 : load;
    if (element != elements_[run]) flush(sums, batch, gain, run);
    elements_[run] = element;
    runs_[run] += change;
  }

  // Call it before the batch entry or the gain changes, and at the end.
  DEVICE void flush(const Tensor& sums, const Batch& batch, float gain) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) flush(sums, batch, gain, run);
  }

 private:
  // With many loads, a copy of the function for each score takes minutes to compile, and a sum for
  // each load takes too many registers.
  static constexpr bool kIsRolled = C::kCaptureSites > 16;
  static constexpr int kRuns = kIsRolled ? 1 : C::kCaptureSites;

  struct Score {
    float input, cotangent;
    int h, q, kv;
  };

  DEVICE void flush(const Tensor& sums, const Batch& batch, float gain, int run) {
    float total = without_gain(runs_[run], gain);
    if (total != 0) {
      if constexpr (C::kExactSums) {
        reinterpret_cast<ExactSum*>(batch.at<u32>(sums))[elements_[run]].add(total);
      } else {
        atomicAdd(batch.at<float>(sums, blockIdx.x & (sums.heads - 1)) + elements_[run], total);
      }
    }
    runs_[run] = 0;
  }

  int elements_[kRuns] = {};
  float runs_[kRuns] = {};
};

}  // namespace sdpa
