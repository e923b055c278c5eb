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
    with_flat_blocks<kCount>(site, captures, [&](auto slot_at) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        // Row by row, which keeps an index that depends on the key the same for longest.
        int r = n / (kCount / 2), slot = n % (kCount / 2), i = slot / 2 * 4 + 2 * r + slot % 2;
        score_mod_capture_gradients(captures, input(i), site.b, site.h[r], site.q(r, slot_at(i)),
                                    site.kv(r, slot_at(i)), cotangents[i],
                                    [&](int load, int capture, int index, float change) {
                                      int element = Places::start(capture) + index;
                                      if (element != elements_[load])
                                        flush(sums, batch, gain, load);
                                      elements_[load] = element;
                                      // The function may have no derivative where a key is hidden.
                                      runs_[load] += cotangents[i] == 0 ? 0 : change;
                                    });
      }
    });
  }

  // Call it before the batch entry or the gain changes, and at the end.
  DEVICE void flush(const Tensor& sums, const Batch& batch, float gain) {
#pragma unroll
    for (int load = 0; load < C::kCaptureSites; ++load) flush(sums, batch, gain, load);
  }

 private:
  DEVICE void flush(const Tensor& sums, const Batch& batch, float gain, int load) {
    float run = without_gain(runs_[load], gain);
    if (run != 0) {
      if constexpr (C::kExactSums) {
        reinterpret_cast<ExactSum*>(batch.at<u32>(sums))[elements_[load]].add(run);
      } else {
        atomicAdd(batch.at<float>(sums, blockIdx.x & (sums.heads - 1)) + elements_[load], run);
      }
    }
    runs_[load] = 0;
  }

  int elements_[C::kCaptureSites] = {};
  float runs_[C::kCaptureSites] = {};
};

}  // namespace sdpa
