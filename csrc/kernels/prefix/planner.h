// Turns the sequences' matches into stretches of shared keys, and those into tiles. One CTA runs
// it.
//
// The matches form a forest. A key's owner is the earliest sequence that holds it: the first on the
// way to the root whose match ends before that key. A stretch ends wherever a sequence leaves the
// table of an owner, so stretches nest as the branches of a trie do.
//
// Where a stretch's records lie depends on the order of atomics. No sum does.
#pragma once

#include "prefix/first_look.h"

namespace sdpa {

struct Stretch {
  int owner;  // the earliest member
  Span keys;
  int tokens, seen_from;
};

// The search's shared memory. It ends before its kernel needs any.
struct PrefixRecords {
  static constexpr int kMostStretches = kMostSharingSequences / 2;

  NumberTable table;
  // Of each sequence: the keys that it may share, and its match.
  Span keys[kMostSharingSequences];
  int depths[kMostSharingSequences];
  u16 parents[kMostSharingSequences], queries[kMostSharingSequences];
  Stretch stretches[kMostStretches];
  int stretch_count, rows, tokens, entries;

  // In the table's place, once the stretches are known.
  DEVICE PrefixCut& cut(int sequence) { return reinterpret_cast<PrefixCut*>(&table)[sequence]; }
};

// C has kThreads, kBlockQ and kBlockKV.
template <class C>
class PrefixPlanner {
 public:
  DEVICE PrefixPlanner(const typename C::Params& params, PrefixRecords& records)
      : call_(params.call), plan_(params), records_(records) {}

  DEVICE void run() {
    read_matches();
    // A stretch that ends within a bucket of keys after another is left to those that follow it.
    for (int bucket_bits = kLeastBucketBits; !find_stretches(bucket_bits);) ++bucket_bits;
    int part_blocks = choose_part_blocks();
    for_own(call_.batch_size, [&](int i) { records_.cut(i) = {}; });
    if (threadIdx.x == 0) records_.rows = records_.tokens = records_.entries = 0;
    __syncthreads();
    if (part_blocks) for_stretches([&](const Stretch& stretch) { list(stretch, part_blocks); });
    __syncthreads();
    for_own(call_.batch_size, [&](int i) { plan_.cuts()[i] = records_.cut(i); });
    if (threadIdx.x == 0) plan_.entry_count() = records_.entries;
  }

 private:
  static constexpr int kLeastBucketBits = 8, kMostNested = 32;

  template <class Visit>
  static DEVICE void for_own(int count, Visit visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += C::kThreads) visit(i);
  }

  // A warp visits each.
  template <class Visit>
  DEVICE void for_stretches(Visit visit) {
#pragma unroll 1
    for (int i = warp_index(); i < records_.stretch_count; i += C::kThreads / 32) {
      visit(records_.stretches[i]);
    }
  }

  DEVICE void read_matches() {
    for_own(call_.batch_size, [&](int i) {
      PrefixMatch& match = plan_.matches()[i];
      spin_until([&] { return ptx::load_acquire(&match.mark) == plan_.kReady; });
      match.mark = 0;
      records_.parents[i] = match.parent, records_.depths[i] = match.depth;
    });
  }

  // Of the last of a sequence's first `depth` keys.
  DEVICE int owner_of(int sequence, int depth) const {
    while (records_.depths[sequence] >= depth) sequence = records_.parents[sequence];
    return sequence;
  }

  DEVICE bool is_member(int sequence, const Stretch& stretch) const {
    return sequence < call_.batch_size && owner_of(sequence, stretch.keys.end) == stretch.owner;
  }

  // The warp's lanes share out the stretches that come before this one in its members' tables.
  template <class Visit>
  DEVICE void for_outer(const Stretch& stretch, Visit visit) const {
#pragma unroll 1
    for (int i = lane_index(); i < records_.stretch_count; i += 32) {
      const Stretch& other = records_.stretches[i];
      if (other.keys.end < stretch.keys.end && is_member(stretch.owner, other)) visit(other);
    }
  }

  DEVICE int rows_of(const Stretch& stretch) const {
    return stretch.tokens * plan_.layout().token_rows.value;
  }

  static DEVICE u32 blocks_of(const Stretch& stretch) {
    return u32(stretch.keys.size() + C::kBlockKV - 1) / C::kBlockKV;
  }

  static DEVICE u32 parts_of(const Stretch& stretch, u32 part_blocks) {
    return (blocks_of(stretch) + part_blocks - 1) / part_blocks;
  }

  // Tells whether they fit the scratch. One bucket's always do.
  DEVICE bool find_stretches(int bucket_bits) {
    constexpr int kBucketBits = 28 - kLeastBucketBits;
    NumberTable& table = records_.table;
    int slots = 4 << (31 - __clz(call_.batch_size - 1));  // at most half are taken
    for_own(slots, [&](int i) { table.numbers[i] = table.kFree, table.values[i] = 1 << 30; });
    if (threadIdx.x == 0) records_.stretch_count = records_.rows = 0;
    __syncthreads();
    for_own(call_.batch_size, [&](int i) {
      int depth = records_.depths[i], slot;
      int owner = depth ? owner_of(i, depth) : i;
      if (depth >> bucket_bits <= records_.depths[owner] >> bucket_bits) return;
      table.insert(owner << kBucketBits | ((depth >> bucket_bits) - 1), slots, slot);
      atomicMin(table.values + slot, depth);
    });
    __syncthreads();
    bool overflows = false;
    for_own(slots, [&](int i) {
      if (table.numbers[i] == table.kFree) return;
      int index = atomicAdd(&records_.stretch_count, 1);
      overflows |= index >= records_.kMostStretches;
      if (!overflows)
        records_.stretches[index] = {table.numbers[i] >> kBucketBits, {0, table.values[i]}};
    });
    if (__syncthreads_or(overflows)) return false;
    for_stretches([&](Stretch& stretch) { overflows |= !measure(stretch); });
    return !__syncthreads_or(overflows);
  }

  // Fills in all but its owner and its end, and tells whether it fits.
  DEVICE bool measure(Stretch& stretch) {
    int begin = records_.keys[stretch.owner].begin, nested = 0, tokens = 0, seen_from = 0;
    begin -= begin % plan_.layout().granule;
    for_outer(stretch, [&](const Stretch& outer) { begin = max(begin, outer.keys.end), ++nested; });
#pragma unroll 1
    for (int i = lane_index(); i < call_.batch_size; i += 32) {
      if (!is_member(i, stretch)) continue;
      tokens += records_.queries[i];
      seen_from = max(seen_from, records_.keys[i].begin + records_.queries[i] - 1);
    }
    begin = __reduce_max_sync(kAllLanes, begin), nested = __reduce_add_sync(kAllLanes, nested);
    tokens = __reduce_add_sync(kAllLanes, tokens),
    seen_from = __reduce_max_sync(kAllLanes, seen_from);
    if (lane_index() != 0) return true;
    stretch.keys.begin = begin, stretch.tokens = tokens, stretch.seen_from = seen_from;
    int rows = round_up(rows_of(stretch), 16);
    return nested < kMostNested &&
           atomicAdd(&records_.rows, rows) + rows <= plan_.layout().most_rows;
  }

  // The most blocks in a part, so that the CTAs finish soonest, or 0 if sharing would not pay. Each
  // lane tries one value.
  DEVICE int choose_part_blocks() const {
    constexpr int kEndsCost = 2;  // in blocks
    const auto& layout = plan_.layout();
    int count = records_.stretch_count, lane = lane_index();
    u32 longest = 0, deepest = 0, saved = 0;
#pragma unroll 1
    for (int i = lane; i < count; i += 32) {
      const Stretch& stretch = records_.stretches[i];
      longest = max(longest, blocks_of(stretch)), deepest = max(deepest, u32(stretch.keys.end));
      u32 others = stretch.tokens / records_.queries[stretch.owner] - 1;
      saved += min(u64(stretch.keys.size()) * max(others, 1u), u64(layout.least_saved));
    }
    if (__reduce_add_sync(kAllLanes, saved) < layout.least_saved) return 0;
    longest = __reduce_max_sync(kAllLanes, longest),
    deepest = __reduce_max_sync(kAllLanes, deepest);

    u32 splits = lane < 16 ? lane + 1 : max(int(layout.slots) / (lane - 15), 1);
    u32 part_blocks = max((longest + splits - 1) / splits,
                          deepest / (C::kBlockKV * (kMostPrefixParts - 2 * kMostNested)) + 1);
    u64 work = 0, long_work = 0, long_items = 0, rows = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Stretch& stretch = records_.stretches[i];
      u32 tiles = ceil_div(rows_of(stretch), C::kBlockQ), parts = parts_of(stretch, part_blocks);
      u64 own = u64(tiles) * (blocks_of(stretch) + parts * kEndsCost);
      work += own, rows += parts * round_up(rows_of(stretch), 16);
      if (2 * blocks_of(stretch) > part_blocks) long_work += own, long_items += tiles * parts;
    }
    float share = ptx::reciprocal(layout.slots), waves = ceilf(long_items * share - 1e-3f);
    float time = fmaxf(work * share, fmaxf(waves * long_work * ptx::reciprocal(long_items),
                                           part_blocks + kEndsCost));
    if (lane > 0 && rows > layout.most_rows) time = infinity();
    u32 best = __reduce_min_sync(kAllLanes, (__float_as_uint(time) & ~31u) | lane);
    return __shfl_sync(kAllLanes, part_blocks, best % 32);
  }

  // Writes the stretch's tokens and entries, and adds its parts to its members' lists.
  DEVICE void list(const Stretch& stretch, int part_blocks) {
    int parts = parts_of(stretch, part_blocks), before = 0, lane = lane_index();
    if (parts == 0) return;
    for_outer(stretch, [&](const Stretch& outer) { before += parts_of(outer, part_blocks); });
    before = __reduce_add_sync(kAllLanes, before);
    int rows = rows_of(stretch), part_rows = round_up(rows, 16), tiles = ceil_div(rows, C::kBlockQ);
    auto take = [&](int& used, int count) { return uniform(lane ? 0 : atomicAdd(&used, count)); };
    int first_row = take(records_.rows, parts * part_rows);
    int first_token = take(records_.tokens, stretch.tokens);
    int first_entry = take(records_.entries, parts * tiles);

#pragma unroll 1
    for (int first = 0, tokens = 0; first < call_.batch_size; first += 32) {
      int sequence = first + lane;
      int own = is_member(sequence, stretch) ? records_.queries[sequence] : 0, through = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        int earlier = __shfl_up_sync(kAllLanes, through, distance);
        if (lane >= distance) through += earlier;
      }
      int place = tokens + through - own;
      tokens += __shfl_sync(kAllLanes, through, 31);
      if (own == 0) continue;
#pragma unroll 1
      for (int i = 0; i < own; ++i) plan_.tokens()[first_token + place + i] = {sequence, i};
      int* own_rows = plan_.part_rows(sequence) + before;
#pragma unroll 1
      for (int i = 0; i < parts; ++i) {
        own_rows[i] = first_row + i * part_rows + place * plan_.layout().token_rows.value;
      }
      atomicMax(&records_.cut(sequence).keys, stretch.keys.end);
      atomicMax(&records_.cut(sequence).parts, before + parts);
    }

    // The tiles of a part are neighbours, so that they meet its keys in L2.
    int part_keys = ceil_div(blocks_of(stretch), parts) * C::kBlockKV;
#pragma unroll 1
    for (int i = lane; i < parts * tiles; i += 32) {
      int part = i / tiles, begin = stretch.keys.begin + part * part_keys;
      plan_.entries()[first_entry + i] = {stretch.owner,
                                          {begin, min(begin + part_keys, stretch.keys.end)},
                                          stretch.seen_from,
                                          first_token,
                                          i % tiles * C::kBlockQ,
                                          rows,
                                          first_row + part * part_rows};
    }
  }

  const Call& call_;
  PrefixPlan<typename C::Params> plan_;
  PrefixRecords& records_;
};

}  // namespace sdpa
