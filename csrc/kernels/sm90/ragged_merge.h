// Only the device knows whether a ragged step has split tiles, and most have none. So the forward
// kernel's consumers merge the parts at their end, which spares every step a launch.
//
// They must first wait for all other CTAs. One that has not started might need the very room that
// the waiting ones hold, so a CTA stays for the merge only if all have started. The last to start
// always does.
#pragma once

#include "common/merge_parts.h"
#include "sm90/pipeline.h"

namespace sdpa {

template <class C>
class RaggedMerge {
 public:
  DEVICE explicit RaggedMerge(const typename C::Params& params)
      : params_(params), list_(params.call) {}

  // Each CTA that has a tile calls it, before its first barrier.
  DEVICE void announce() const {
    if (threadIdx.x == 0 && list_.parts() > 0) atomicAdd(list_.attendance(), kStarted);
  }

  // Its kThreads consumers call it after their last tile. They share `word`.
  template <int kThreads>
  DEVICE void run(u32& word) const {
    constexpr int kBarrier = 4, kRowLanes = kValueDim <= 128 ? 8 : kValueDim <= 256 ? 16 : 32;
    if (!warp_any(list_.parts() > 0)) return;
    ptx::barrier_sync(kBarrier, kThreads);
    if (threadIdx.x == kWarpgroup) word = finish_and_wait();
    ptx::barrier_sync(kBarrier, kThreads);
    if (word == 0) return;
    merge_parts<C, kThreads, kRowLanes, 4>(params_, threadIdx.x - kWarpgroup,
                                           count(word, kFinished), count(word, kStaying));
  }

 private:
  // The attendance has three counts of CTAs, in these units.
  static constexpr u32 kLimit = 1024, kFinished = 1, kStaying = kLimit, kStarted = kLimit * kLimit;

  static DEVICE u32 count(u32 word, u32 unit) { return word / unit % kLimit; }

  // Gives how many CTAs stay, and as kFinished how many stayed before this one. 0 if it leaves.
  DEVICE u32 finish_and_wait() const {
    u32* attendance = list_.attendance();
    u32 ctas = min(int(gridDim.x), ticket_count(params_.call, params_.schedule));
    bool stays = count(ptx::load_acquire(attendance), kStarted) == ctas;
    __threadfence();
    u32 before = atomicAdd(attendance, kFinished + stays * kStaying), last;
    if (!stays) return 0;
    spin_until([&] { return count(last = ptx::load_acquire(attendance), kFinished) == ctas; });
    return count(last, kStaying) * kStaying + count(before, kStaying);
  }

  const typename C::Params& params_;
  WorkList list_;
};

}  // namespace sdpa
