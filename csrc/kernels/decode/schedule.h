// How the CTAs of a split-KV launch share out the keys. cuda/kernels/decode/launch.py declares
// `SplitSchedule`.
//
// A task is a batch entry's tile of queries. A split is run by one CTA for each pack of query
// heads: they read the same tokens at the same time, which lie together in memory. A pool is a run
// of tasks that some splits share, as in Stream-K. Without kStreamK each task is its own pool, cut
// in equal parts. Cuts fall on multiples of kStep keys. A part of a shared prefix counts as a step.
#pragma once

#include "common/work_list.h"
#include "prefix/plan.h"

namespace sdpa {

// Its visibility ends with its keys, and its queries with the call's.
struct SplitItem : WorkItem<LaunchPack> {
  Span parts;  // of its sequence's shared prefixes, which stand for the keys before its own

  DEVICE int rows() const { return (queries.end - queries.begin) * pack.heads(); }

  // Rows past its last repeat that one.
  DEVICE ScoreSite<false> site(const Call& call, int strip, int first_key) const {
    auto row = [&](int r) { return min(strip + strip_row(r), rows() - 1); };
    return {call, batch, fragment(row(0), row(1), first_key)};
  }
};

// C has kStreamK, kStep and kAddsPrefixes.
template <class C>
class SplitScheduler {
 public:
  using SplitSchedule = decltype(C::Params::schedule);

  DEVICE SplitScheduler(const typename C::Params& params, u32 cta)
      : params_(params), call_(params.call), plan_(params.schedule), cta_(cta) {}

  // Calls `run(item)` for each item of this CTA. Its every thread takes part.
  template <class Run>
  DEVICE void for_each_item(Run&& run) const {
    if (kRagged && WorkList(call_).few_queries() == 0) return;
    const Divisor& splits = plan_.pool_splits;
    u32 split = cta_ / plan_.head_packs % splits, pool = cta_ / plan_.head_packs / splits;
    if constexpr (C::kStreamK) {
      share_pool(pool * plan_.pool_size, split, run);
    } else {
      SplitItem item = whole(pool);
      if (!is_ours(item)) return;
      int each = (steps_of(item) + splits.value - 1) / splits;
      run(cut(item, {int(split) * each, int(split + 1) * each},
              {int(split), int(splits.value - 1 - split)}));
    }
  }

 private:
  // Later queries come first: under a causal mask they have the most keys.
  DEVICE SplitItem whole(u32 task) const {
    int query = (plan_.query_tiles.value - 1 - task % plan_.query_tiles) * plan_.tile_queries;
    Span queries = {query, min(query + int(plan_.tile_queries), call_.queries)};
    u32 member = cta_ % plan_.head_packs, key_head = member / plan_.packs, pack = plan_.pack.value;
    // Where packs do not divide the group, the last overlaps: both write the same bits.
    int head = key_head * call_.group + min(member % plan_.packs * pack, call_.group - pack);
    SplitItem item = {
        SplitItem::whole(call_, task / plan_.query_tiles, queries, head, key_head, {plan_.pack})};
    item.keys.begin &= -C::kStep;
    if constexpr (C::kAddsPrefixes) {
      PrefixCut cut = PrefixPlan(params_).cuts()[task / plan_.query_tiles];
      item.keys.begin = min(max(item.keys.begin, cut.keys), item.keys.end);
      item.parts = {0, cut.parts};
    }
    if (kRagged) item.queries = queries.within(item.visibility.queries);
    return item;
  }

  // A ragged call's other sequences are left to other launches.
  DEVICE bool is_ours(const SplitItem& item) const {
    return !kRagged ||
           Span{plan_.least_queries, int(plan_.tile_queries) + 1}.holds(item.visibility.queries);
  }

  static DEVICE u32 key_steps_of(const SplitItem& item) {
    return u32(item.keys.end - item.keys.begin + C::kStep - 1) / C::kStep;
  }

  static DEVICE u32 steps_of(const SplitItem& item) { return key_steps_of(item) + item.parts.end; }

  static DEVICE SplitItem cut(SplitItem item, Span steps, Split split) {
    int first = item.keys.begin, key_steps = key_steps_of(item);
    item.parts = Span{steps.begin - key_steps, steps.end - key_steps}.within(item.parts.end);
    item.keys =
        Span{first + steps.begin * C::kStep, first + steps.end * C::kStep}.within(item.keys.end);
    item.visibility.keys = item.keys.end;
    item.split = split;
    return item;
  }

  // Lays the pool's tasks end to end, each as its fixed cost and then its steps, and gives every
  // split an equal stretch. A split goes through its stretch backwards, so the one item that it
  // hands on is done first, and the one that must wait for other splits last.
  template <class Run>
  DEVICE void share_pool(u32 first_task, u32 split, Run&& run) const {
    u32 task_cost = plan_.task_cost;
    int count = min(plan_.pool_size, plan_.tasks - first_task);
    // A task with no keys takes a step too, so that some split writes its zeros.
    auto cost = [&](int i) {
      if (i >= count) return 0;
      SplitItem item = whole(first_task + i);
      return is_ours(item) ? int(task_cost + max(steps_of(item), 1u)) : 0;
    };
    int own = 0, total = 0, tasks = kRagged ? 0 : count;
#pragma unroll 1
    for (int first = 0; first < count; first += 32) {
      total += own = cost(first + lane_index());
      if (kRagged) tasks += __popc(__ballot_sync(kAllLanes, own));
    }
    if (tasks == 0) return;
    total = __reduce_add_sync(kAllLanes, total);

    u32 busy = plan_.pool_splits.value, least = tasks * (task_cost + 1);
    // Equal tasks get splits of their own. Only for a ragged call can the planner not count them.
    if (kRagged && 8 * (busy % tasks) <= busy) busy -= busy % tasks;
    // Many short tasks, as after a shared prefix, are likely to be equal, and then none need be
    // cut.
    if (C::kAddsPrefixes && tasks > busy && total <= 8 * tasks * task_cost) {
      u32 each = (tasks - 1) / busy + 1, fewer = tasks / each;
      if (fewer * each == tasks && 8 * fewer >= 7 * busy) busy = fewer;
    }
    // With little work, fewer splits: no stretch is empty, and equal tasks are cut alike.
    if (total < busy * (task_cost + 1) + least) busy = min(busy, total / least * tasks);
    if (split >= busy) return;
    Span stretch = {int(split * total / busy), int((split + 1) * total / busy)};
    auto split_at = [&](int step) { return int(((step + 1) * busy - 1) / total); };

    int last = (count - 1) & -32;
    for (int first = last, end = total; end > stretch.begin; first -= 32) {
      if (first != last) own = cost(first + lane_index());
      int onward = own;  // the cost of this lane's task and of the later lanes'
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        int later = __shfl_down_sync(kAllLanes, onward, distance);
        if (lane_index() + distance < 32) onward += later;
      }
      Span place = {end - onward + int(task_cost), end - onward + own};
      end -= uniform(onward);
      u32 ours =
          __ballot_sync(kAllLanes, own && place.begin < stretch.end && place.end > stretch.begin);
      while (ours) {
        int lane = 31 - __clz(ours);
        ours ^= 1u << lane;
        int begin = __shfl_sync(kAllLanes, place.begin, lane);
        int stop = __shfl_sync(kAllLanes, place.end, lane);
        run(cut(whole(first_task + first + lane),
                {max(stretch.begin - begin, 0), min(stretch.end, stop) - begin},
                {int(split) - split_at(begin), split_at(stop - 1) - int(split)}));
      }
    }
  }

  const typename C::Params& params_;
  const Call& call_;
  const SplitSchedule& plan_;
  u32 cta_;
};

}  // namespace sdpa
