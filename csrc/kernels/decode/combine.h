// Joins the parts of a tile's keys into its output and logsumexp, within the launch that made them.
//
// The CTAs of a tile form a tree whose root has the last part. A CTA takes its children's
// partial results through global memory, and waits only for CTAs that come before it. Those have
// started or have room to start. The order of every sum is fixed, so each run gives the same bits.
//
// Nothing hides the time that this takes, so it is written for a short chain of instructions.
#pragma once

#include "common/partial.h"
#include "decode/schedule.h"
#include "ptx/barrier.h"

namespace sdpa {

// The way partial results pass between CTAs: a record of scratch for each CTA of the launch.
//
// Scratch starts as garbage, and clearing it would cost a launch. So a ready result is marked by a
// value that garbage does not hold, and its reader wipes the mark.
template <int kFlagBytes>
class Exchange {
 public:
  DEVICE Exchange(const Tensor& scratch, int cta) : scratch_(scratch), cta_(cta) {}

  DEVICE PartialRow* own_result() const { return result_of(cta_); }

  // One thread calls it, after a barrier with all that wrote the result.
  DEVICE void hand_on() const { ptx::store_release(flag_of(cta_), kReady); }

  // Copies the results of the `count` CTAs before this one that lie `stride` apart. They are
  // dealt out to kWarps warps, which start each copy as soon as they can.
  template <int kWarps>
  DEVICE void fetch(PartialRow* target, int rows, int count, int stride, int warp) const {
    auto child_of = [&](int lane) { return warp + kWarps * lane; };
    auto cta_of = [&](int lane) { return cta_ - (child_of(lane) + 1) * stride; };
    bool is_awaited = child_of(lane_index()) < count;
    spin_until([&] {
      u64* flag = flag_of(cta_of(lane_index()));
      bool is_ready = is_awaited && ptx::load_acquire(flag) == kReady;
      if (is_ready) *flag = 0, is_awaited = false;
      __syncwarp();
      for (u32 ready = __ballot_sync(kAllLanes, is_ready); ready; ready &= ready - 1) {
        int lane = __ffs(ready) - 1;
        const u8* source = reinterpret_cast<const u8*>(result_of(cta_of(lane)));
        u32 address = ptx::shared_address(target + child_of(lane) * rows);
#pragma unroll 1
        for (int i = 16 * lane_index(); i < rows * int(sizeof(PartialRow)); i += 4 * 512) {
#pragma unroll
          for (int j = 0; j < 4 * 512; j += 512) {
            if (i + j < rows * int(sizeof(PartialRow))) {
              ptx::copy_async(address + i + j, source + i + j, true);
            }
          }
        }
      }
      return !warp_any(is_awaited);
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  static constexpr u64 kReady = 0xc6a4e1d35b7f2908;

  DEVICE u64* flag_of(int cta) const {
    return reinterpret_cast<u64*>(static_cast<u8*>(scratch_.data) + cta * scratch_.row_stride);
  }

  DEVICE PartialRow* result_of(int cta) const {
    return reinterpret_cast<PartialRow*>(flag_of(cta) + kFlagBytes / sizeof(u64));
  }

  const Tensor& scratch_;
  int cta_;
};

// Finishes an item from the kOwn partial results that the callers have just written in `parts`:
// shared memory with room for `fan_in` - 1 more. kWorkers threads call it, in whole warps that meet
// at the named barrier kBarrier; `fan_in` is at most kWorkers. kLanes of them share a row.
// `add_more(merged, row)` adds what else the item has of a row.
template <int kWorkers, int kBarrier, int kOwn, int kLanes>
DEVICE void combine(const Call& call, int rows, const Split& split, const Target* targets,
                    PartialRow* parts, const auto& exchange, const auto& tree, int worker,
                    const auto& add_more) {
  bool is_root = split.after == 0;
  // On each level of the tree: the parts that are left, and the CTAs between them.
  u32 before = split.before, after = split.after, stride = tree.stride;
  auto is_parent = [&] { return before > 0 && after % tree.fan_in == 0; };
  for (int own = kOwn;; own = 1, stride *= tree.fan_in.value) {
    int children = is_parent() ? min(before, tree.fan_in.value - 1) : 0;
    before = children ? before / tree.fan_in : 0, after = after / tree.fan_in;
    bool goes_on = is_parent();
    PartialRow* theirs = parts + kOwn * rows;
    if (children)
      exchange.template fetch<kWorkers / 32>(theirs, rows, children, stride, worker / 32);
    ptx::barrier_sync(kBarrier, kWorkers);

#pragma unroll 1
    for (int first = worker / 32 * (32 / kLanes); first < rows; first += kWorkers / kLanes) {
      int row = min(first + lane_index() / kLanes, rows - 1);
      MergedRow<kLanes> merged;
      if (stride == tree.stride) add_more(merged, row);
      merged.template absorb<kOwn>(parts + row, rows, own);
      merged.absorb_all(theirs + row, rows, children);
      __syncwarp();  // the row may be written in place
      if (first + lane_index() / kLanes >= rows) continue;
      if (is_root && !goes_on) {
        merged.finish(call, targets[row]);
      } else {
        merged.write((goes_on ? parts : exchange.own_result())[row]);
      }
    }
    ptx::barrier_sync(kBarrier, kWorkers);
    if (!goes_on) break;
  }
  if (!is_root && worker == 0) exchange.hand_on();
}

}  // namespace sdpa
