// Which keys a query sees: the band (causal, window), lengths, segment ids, the mask and the
// mask_mod.
#pragma once

#include "common/mods.h"
#include "common/summary.h"

namespace sdpa {

// How much of a block is visible. Masking needs more than the band only from kLookup on. A block
// of kMissing has a key whose page is not in the pool (common/missing_pages.h).
enum class Cover : int { kEmpty, kFull, kEdge, kLookup, kMissing };

constexpr bool kHasLookups = kSegments || kMask || kMaskMod;
// Whether it pays to judge 32 blocks as one before judging each.
constexpr bool kSkipsStretches = (kMaskMod || kLongSegments) && !kSelection;

// Where the rows of a ragged call's sequence start, or those of a later one.
DEVICE int first_row_of(const Call& call, const Batch& batch, int later = 0) {
  return kRagged ? static_cast<const int*>(call.row_starts.data)[batch.index[0] + later] : 0;
}

// The sequence of a ragged call that owns a row, or -1.
DEVICE int sequence_of(const Call& call, int row) {
  const int* starts = static_cast<const int*>(call.row_starts.data);
  int low = 0, high = call.batch_size + 1;
  while (low < high) {
    int middle = (low + high) / 2;
    if (__ldg(starts + middle) <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low > call.batch_size ? -1 : low - 1;
}

// The view of one batch entry. Positions stay below 2^29, so sums of them fit an int.
struct alignas(16) Visibility {
  int queries, keys;  // the live lengths
  int low, high;      // query i sees key j when low <= j - i <= high

  static DEVICE Visibility of(const Call& call, const Batch& batch) {
    return of(call, batch, batch.value_or(call.key_lengths, call.keys));
  }

  // `length` is that of the keys, as the caller gave it.
  static DEVICE Visibility of(const Call& call, const Batch& batch, int length) {
    constexpr i64 kFar = 1 << 29;
    auto bound = [&](i64 x) { return int(x < -kFar ? -kFar : x > kFar ? kFar : x); };
    int queries = clamp(batch.value_or(call.query_lengths, call.queries), 0, call.queries);
    if constexpr (kRagged) queries = first_row_of(call, batch, 1) - first_row_of(call, batch);
    int keys = clamp(length, 0, call.keys);
    i64 offset = kPaged ? max(length, 0) - queries : batch.value_or(call.query_offset, 0);
    Visibility view = {queries, keys, bound(call.band_low + offset),
                       bound(call.band_high + offset)};
    if constexpr (kBand) {
      const int* band = batch.at<const int>(call.band);
      view.low = max(view.low, bound(__ldg(band)));
      view.high = min(view.high, bound(__ldg(band + 1)));
    }
    return view;
  }

  // The keys that may be read. The pages behind the first query's window may have been freed.
  DEVICE Span live_keys() const { return {kPaged ? max(low, 0) : 0, keys}; }

  // No key outside the result is visible to these queries.
  DEVICE Span keys_seen_by(Span rows) const {
    rows = rows.within(queries);
    if (rows.empty() || low > high) return {0, 0};
    return Span{rows.begin + low, rows.end + high}.within(keys);
  }

  DEVICE Span queries_seeing(Span columns) const {
    columns = columns.within(keys);
    if (columns.empty() || low > high) return {0, 0};
    return Span{columns.begin - high, columns.end - low}.within(queries);
  }

  // Judges a block of queries and keys for some query heads. Keys outside the live length make it
  // partial. Queries outside it do not: kernels discard those rows or give them no weight.
  // But a score_mod may give NaN there, which no weight clears.
  template <class Places = MaskCaptures>
  DEVICE Cover cover(const Call& call, const Batch& batch, Span heads, Span rows,
                     Span columns) const {
    bool inside = columns.begin >= 0 && columns.end <= keys;
    if constexpr (kScoreMod) inside &= rows.begin >= 0 && rows.end <= queries;
    rows = rows.within(queries);
    columns = columns.within(keys);
    int least = columns.begin - (rows.end - 1), greatest = columns.end - 1 - rows.begin;
    if (rows.empty() || columns.empty() || greatest < low || least > high) return Cover::kEmpty;
    bool mixed = false;
    if constexpr (kSegments) {
      IdSet ours = ids_in(call.query_summary, call.queries, batch, rows);
      IdSet theirs = ids_in(call.key_summary, call.keys, batch, columns);
      if (!ours.may_meet(theirs)) return Cover::kEmpty;
      mixed = !ours.is_single() || !theirs.is_single();
    }
    if constexpr (kMaskMod) {
      Interval<bool> found = judge_by_mask_mod<Places>(call, batch, heads, rows, columns);
      if (!found.high) return Cover::kEmpty;
      mixed |= !found.low;
    }
    if constexpr (kMask) {
      if (kSkipsStretches && max(rows.size(), columns.size()) > kWidestBlock) return Cover::kLookup;
      u8 found = mask_in(call.mask_summary, batch, heads, rows, columns);
      if (!(found & kSomeVisible)) return Cover::kEmpty;
      mixed |= (found & kSomeHidden) != 0;
    }
    if (mixed) return Cover::kLookup;
    return inside && least >= low && greatest <= high ? Cover::kFull : Cover::kEdge;
  }

  // Which of a thread's scores in a partial block are visible. Hide the others with
  // `fill_unset(scores, -infinity())`.
  template <int kCount, bool kTransposed, int kAlignment>
  DEVICE Bits<kCount> visible(const Call& call, const Batch& batch,
                              const Fragment<kTransposed, kAlignment>& fragment,
                              Cover cover) const {
    Bits<kCount> bits;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = fragment.row[r];
      Span seen = kTransposed ? Span{row - high, row - low + 1}
                              : Span{row + low, row + high + 1}.within(keys);
      if (kTransposed && kScoreMod) seen = seen.within(queries);
      bits.row[r] = Bits<kCount>::before(seen.end - fragment.first_column) &
                    ~Bits<kCount>::before(seen.begin - fragment.first_column);
      if (kTransposed && (row < 0 || row >= keys)) bits.row[r] = 0;
    }
    if (kHasLookups && (cover == Cover::kLookup || (kPaged && cover == Cover::kMissing))) {
      if constexpr (kSegments) keep_same_segment(bits, call, batch, fragment);
      if constexpr (kMask) keep_unmasked(bits, call, batch, fragment);
      if constexpr (kMaskMod) keep_by_mask_mod(bits, call, batch, fragment);
    }
    return bits;
  }

  // Of one score, by all but the mask_mod. A row past the live queries sees no key.
  DEVICE bool sees(const Call& call, const Batch& batch, int head, int row, int key) const {
    bool found = row < queries && key < keys && low <= key - row && key - row <= high;
    if (kSegments && found) {
      found = __ldg(batch.at<const int>(call.query_segments, 0, row)) ==
              __ldg(batch.at<const int>(call.key_segments, 0, key));
    }
    if (kMask && found) found = __ldg(batch.at<const u8>(call.mask, head, row, key));
    return found;
  }

  // `visible` for gathered keys, score by score.
  template <int kCount>
  DEVICE Bits<kCount> visible(const Call& call, const Batch& batch,
                              const Fragment<false, kListed>& fragment, Cover) const {
    using Word = typename Bits<kCount>::Word;
    Bits<kCount> bits = {};
    for_rolled<kCount / 2>([&](int slot) {
      int key = fragment.column(slot);
      for_both_rows([&](int r) {
        bits.row[r] |= Word(sees(call, batch, fragment.head[r], fragment.row[r], key)) << slot;
      });
    });
    if constexpr (kMaskMod) keep_by_mask_mod(bits, call, batch, fragment);
    return bits;
  }

 private:
  static constexpr int kWidestBlock = 256;

  static DEVICE IdSet ids_in(const Tensor& summary, int length, const Batch& batch, Span tokens) {
    const IdSet* cells = reinterpret_cast<const IdSet*>(batch.at<int>(summary));
    if (kLongSegments && tokens.size() > kWidestBlock) {
      cells += ceil_div(length, kSegmentCell);
      tokens = {tokens.begin / kSegmentCell, ceil_div(tokens.end, kSegmentCell)};
    }
    int last = (tokens.end - 1) / kSegmentCell;
    IdSet ids = cells[last];
#pragma unroll 1
    for (int cell = tokens.begin / kSegmentCell; cell < last; ++cell) ids.add(cells[cell]);
    return ids;
  }

  static DEVICE u8 mask_in(const Tensor& summary, const Batch& batch, Span heads, Span rows,
                           Span columns) {
    u8 found = 0;
    if (summary.heads == 1) heads = {0, 1};
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
      for (int i = rows.begin / kMaskCell; i * kMaskCell < rows.end; ++i) {
#pragma unroll 1
        for (int j = columns.begin / kMaskCell; j * kMaskCell < columns.end; ++j) {
          found |= *batch.at<const u8>(summary, head, i, j);
        }
      }
    }
    return found;
  }

  template <int kCount, bool kTransposed, int kAlignment>
  static DEVICE void keep_same_segment(Bits<kCount>& bits, const Call& call, const Batch& batch,
                                       const Fragment<kTransposed, kAlignment>& fragment) {
    using Word = typename Bits<kCount>::Word;
    const Tensor& rows = kTransposed ? call.key_segments : call.query_segments;
    const Tensor& columns = kTransposed ? call.query_segments : call.key_segments;
    const int* row_ids = batch.at<const int>(rows);
    const int* column_ids = batch.at<const int>(columns);
    int own[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) own[r] = __ldg(row_ids + clamp(fragment.row[r], 0, rows.rows - 1));
    // The lanes fetch 32 ids at a time and pass them round, which costs fewer registers and loads.
    int fetched[ceil_div(kCount, 16)];
#pragma unroll
    for (int j = 0; j < ceil_div(kCount, 16); ++j) {
      int column = fragment.first_column + 32 * j + lane_index();
      fetched[j] = __ldg(column_ids + clamp(column, 0, columns.rows - 1));
    }
#pragma unroll
    for (int slot = 0; slot < kCount / 2; ++slot) {
      int id = __shfl_sync(kAllLanes, fetched[slot / 8], strip_column(slot % 8));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (id != own[r]) bits.row[r] &= ~(Word(1) << slot);
      }
    }
  }

  // mask_bits has a bit for each column, in the orientation of the fragment.
  template <int kCount, bool kTransposed, int kAlignment>
  static DEVICE void keep_unmasked(Bits<kCount>& bits, const Call& call, const Batch& batch,
                                   const Fragment<kTransposed, kAlignment>& fragment) {
    using Word = typename Bits<kCount>::Word;
    const Tensor& mask = call.mask_bits;
    int first = fragment.column(0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32* words =
          batch.at<const u32>(mask, fragment.head[r], clamp(fragment.row[r], 0, mask.rows - 1));
      auto word = [&](int j) {
        return __ldg(words + clamp((first >> 5) + j, 0, mask.columns - 1));
      };
      Word kept = 0;
      u32 current = word(0);
#pragma unroll
      for (int j = 0; j < ceil_div(kCount, 16); ++j) {
        u32 following = word(j + 1);
        u32 ours = u32((u64(following) << 32 | current) >> (first & 31)) & 0x03030303;
        // The product gathers the low two bits of each byte in its top byte.
        kept |= Word(ours * 0x01041040 >> 24) << 8 * j;
        current = following;
      }
      bits.row[r] &= kept;
    }
  }
};

struct Block {
  int index;
  Cover cover;

  DEVICE bool exists() const { return cover != Cover::kEmpty; }
};

// Some of the 32 blocks from `first` on, a bit for each.
struct alignas(16) BlockBatch {
  int first;
  u32 left, full, edge;

  DEVICE Block pop() {
    int lane = __ffs(left) - 1;
    left &= left - 1;
    return {first + lane, full >> lane & 1   ? Cover::kFull
                          : edge >> lane & 1 ? Cover::kEdge
                                             : Cover::kLookup};
  }
};

// Walks the blocks 0 to count - 1 that are not empty, where `judge(first, last)` gives the Cover of
// those blocks as one. A whole warp calls `next`: its lanes judge 32 blocks at a time and, with
// kSkips, 32 stretches of as many before that.
template <bool kSkips, class Judge>
class BlockWalk {
 public:
  DEVICE BlockWalk(int count, Judge judge) : count_(count), judge_(judge) {}

  DEVICE Block next() {
    if (!advance()) return {count_, Cover::kEmpty};
    int lane = __ffs(waiting_) - 1;
    waiting_ &= waiting_ - 1;
    return {first_ + lane, Cover(__shfl_sync(kAllLanes, int(cover_), lane))};
  }

  // The next blocks, up to 32 at once. At the end it has none.
  DEVICE BlockBatch next_batch() {
    if (!advance()) return {};
    BlockBatch batch = {first_, waiting_, __ballot_sync(kAllLanes, cover_ == Cover::kFull),
                        __ballot_sync(kAllLanes, cover_ == Cover::kEdge)};
    waiting_ = 0;
    return batch;
  }

 private:
  // Tells whether any block is left.
  DEVICE bool advance() {
    while (!waiting_) {
      bool is_coarse = false;
      if (kSkips && count_ > 64) {
        is_coarse = !stretches_;
        first_ = (first_ & -1024) + (is_coarse ? 1024 : 32 * (__ffs(stretches_) - 1));
        stretches_ &= stretches_ - 1;
      } else {
        first_ += 32;
      }
      if (first_ >= count_) return false;
      int index = first_ + (is_coarse ? 32 : 1) * lane_index();
      int last = is_coarse ? min(index + 31, count_ - 1) : index;
      cover_ = index < count_ ? judge_(index, last) : Cover::kEmpty;
      u32 found = __ballot_sync(kAllLanes, cover_ != Cover::kEmpty);
      if (is_coarse) stretches_ = found;
      if (!is_coarse) waiting_ = found;
    }
    return true;
  }

  int count_;
  Judge judge_;
  int first_ = -32;
  u32 waiting_ = 0, stretches_ = 0;
  Cover cover_ = Cover::kEmpty;
};

template <bool kSkips = kSkipsStretches, class Judge>
DEVICE BlockWalk<kSkips, Judge> walk_blocks(int count, Judge judge) {
  return {count, judge};
}

}  // namespace sdpa
