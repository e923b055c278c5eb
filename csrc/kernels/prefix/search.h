// Finds the sequences whose page tables begin alike. It runs at the start of the kernel that reads
// their shared pages, since a launch of its own would cost every step that shares nothing.
//
//   1. Every CTA looks at one entry of each table, and ends unless two are equal. In a ragged
//      call, common/work_list.cu has done that.
//   2. A warp for each sequence finds the earlier one that it has most in common with.
//   3. The first CTA turns those matches into work (prefix/planner.h), while the others wait.
//
// All CTAs fit the card at once, and only the first few have a part in 2 and 3.
#pragma once

#include "common/work_list.h"
#include "prefix/planner.h"

namespace sdpa {

// The keys that a sequence may share start with its first query's window, and end before any
// query's does. It has none unless the decode kernel takes it.
template <int kThreads>
DEVICE void read_sequences(const Call& call, const auto& layout, PrefixRecords& records) {
#pragma unroll 1
  for (int i = threadIdx.x; i < call.batch_size; i += kThreads) {
    Visibility view = Visibility::of(call, Batch(call, i));
    bool takes_part =
        view.queries > 0 && view.queries <= layout.most_queries && view.low <= view.high;
    int end = takes_part ? clamp(view.high + 1, 0, view.keys) : 0;
    records.keys[i] = {max(view.low, 0), int(end - end % layout.granule)};
    records.queries[i] = view.queries;
  }
  __syncthreads();
}

// A warp's search for one sequence's match. Entries behind its window may be anything. So that a
// match's table serves it too, the sequences are in the order of their windows' starts.
class MatchSearch {
 public:
  DEVICE MatchSearch(const Call& call, const PrefixRecords& records, int sequence)
      : call_(call), records_(records), sequence_(sequence), keys_(records.keys[sequence]) {}

  // Each round tries a sequence that agrees with this one where the best so far does not.
  DEVICE PrefixMatch best() const {
    PrefixMatch match = {0, sequence_, keys_.begin};
    while (match.depth < keys_.end) {
      int other = first_with_page_of(match.depth);
      int depth = other < 0 ? 0 : common_depth(other);
      if (depth <= match.depth) break;
      match = {0, other, depth};
    }
    if (match.parent == sequence_) match.depth = 0;
    return match;
  }

 private:
  DEVICE const int* table_of(int sequence) const {
    return Batch(call_, sequence).at<const int>(call_.page_table);
  }

  DEVICE int first_with_page_of(int key) const {
    constexpr int kAtOnce = 4;
    int column = key / call_.page_size, page = __ldg(table_of(sequence_) + column);
    for (int first = 0; first < call_.batch_size; first += 32 * kAtOnce) {
      u32 found = ~0u;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int other = min(first + 32 * i + lane_index(), call_.batch_size - 1);
        Span keys = records_.keys[other];
        bool is_earlier = keys.begin < keys_.begin + (other < sequence_);
        if ((__ldg(table_of(other) + column) == page) & is_earlier & (key < keys.end)) {
          found = min(found, u32(other));
        }
      }
      if (found = __reduce_min_sync(kAllLanes, found); found != ~0u) return found;
    }
    return -1;
  }

  DEVICE int common_depth(int other) const {
    constexpr int kAtOnce = 32;
    const int *ours = table_of(sequence_), *theirs = table_of(other);
    int end = min(keys_.end, records_.keys[other].end), last = (end - 1) / call_.page_size;
    for (int first = keys_.begin / call_.page_size; first <= last; first += 32 * kAtOnce) {
      int own = first + lane_index(), pages[2][kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (32 * i <= last - own)
          pages[0][i] = __ldg(ours + own + 32 * i), pages[1][i] = __ldg(theirs + own + 32 * i);
      }
      u32 differs = ~0u;
#pragma unroll
      for (int i = kAtOnce - 1; i >= 0; --i) {
        if (pages[0][i] != pages[1][i]) differs = own + 32 * i;
      }
      differs = __reduce_min_sync(kAllLanes, differs);
      if (differs != ~0u) return differs * call_.page_size.value;
    }
    return end;
  }

  const Call& call_;
  const PrefixRecords& records_;
  int sequence_;
  Span keys_;
};

// Every thread of the launch calls it, and if it says yes, the next. C has kThreads, kBlockQ and
// kBlockKV.
template <class C>
DEVICE bool may_have_shared_prefixes(const typename C::Params& params) {
  static_assert(sizeof(PrefixRecords) <= C::template SharedMemory<Nothing>::kBytes);
  const Call& call = params.call;
  PrefixPlan plan(params);
#pragma unroll 1
  for (int i = threadIdx.x; blockIdx.x == 0 && i < call.batch_size; i += C::kThreads)
    plan.cuts()[i] = {};
  if constexpr (kRagged) return warp_any(WorkList(call).may_share());
  return may_share<C::kThreads>(call, plan.layout(), ptx::shared_memory<PrefixRecords>().table);
}

template <class C>
DEVICE void find_shared_prefixes(const typename C::Params& params) {
  constexpr int kWarps = C::kThreads / 32, kMostSearchers = 32;
  const Call& call = params.call;
  PrefixPlan plan(params);
  PrefixRecords& records = ptx::shared_memory<PrefixRecords>();
  if (int searchers = min(int(gridDim.x), kMostSearchers); blockIdx.x < searchers) {
    read_sequences<C::kThreads>(call, plan.layout(), records);
    for (int i = warp_index() * searchers + blockIdx.x; i < call.batch_size;
         i += kWarps * searchers) {
      PrefixMatch found = MatchSearch(call, records, i).best();
      if (lane_index() == 0) {
        PrefixMatch& match = plan.matches()[i];
        match.parent = found.parent;
        match.depth = found.depth - found.depth % plan.layout().granule;
        ptx::store_release(&match.mark, plan.kReady);
      }
    }
  }
  if (blockIdx.x == 0) {
    PrefixPlanner<C>(params, records).run();
    __syncthreads();
    if (threadIdx.x == 0) ptx::store_release(plan.mark(), plan.kReady);
  } else if (threadIdx.x == 0) {
    spin_until([&] { return ptx::load_acquire(plan.mark()) == plan.kReady; });
  }
  __syncthreads();
}

}  // namespace sdpa
