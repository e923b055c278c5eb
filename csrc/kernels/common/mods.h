// Calls the user's score_mod and mask_mod. cuda/kernels/mods.py puts them in the prelude, with the
// places of their captures.
#pragma once

#include "common/call.h"
#include "common/fragment.h"
#include "mods/interval.h"

namespace sdpa {

struct ScoreCaptures;
struct MaskCaptures;

// The arrays that one function reads, as core/captures.py lays them out.
template <class Places>
struct Captures {
  const Call& call;
  Batch batch;

  template <class T>
  DEVICE const T* data(int n) const {
    constexpr bool kHasGradient = kSame<T, float> && kSame<Places, ScoreCaptures>;
    const Tensor& array = kSame<T, u8>   ? call.bool_captures
                          : kHasGradient ? call.float_captures
                                         : call.word_captures;
    return batch.at<const T>(array) + Places::start(n);
  }

  // Holds the elements from `first` to `last`. A short range is read, and a longer one rounded out
  // to cells.
  template <class T>
  DEVICE Interval<T> bounds(int n, int first, int last) const {
    if (Places::size(n) <= kCaptureCell || last - first < 8) {
      return hull<T>(first, last, [&](int i) { return exactly(__ldg(data<T>(n) + i)); });
    }
    bool is_wide = last - first >= 8 * kCaptureCell;
    const int* cells = batch.at<const int>(call.capture_bounds) + 2 * Places::first_cell(n);
    if (is_wide) cells += 2 * ceil_div(Places::size(n), kCaptureCell);
    u32 cell = is_wide ? kCaptureCell * kCaptureCell : kCaptureCell;
    if (last - first >= 32 * kCaptureCell * kCaptureCell) return anything<T>();
    return hull<T>(first / cell, last / cell, [&](int i) {
      return Interval<T>{from_word<T>(__ldg(cells + 2 * i)),
                         from_word<T>(__ldg(cells + 2 * i + 1))};
    });
  }

 private:
  template <class T, class Part>
  static DEVICE Interval<T> hull(int first, int last, Part part) {
    Interval<T> found = part(last);
#pragma unroll 1
    for (int i = first; i < last; ++i) found = mods::hull(found, part(i));
    return found;
  }

  template <class T>
  static DEVICE Interval<T> exactly(T x) {
    return kSame<T, float> ? mods::exactly(x) : Interval<T>{x, x};
  }

  template <class T>
  static DEVICE Interval<T> anything() {
    return kSame<T, u8> ? Interval<T>{0, 1} : mods::anything<T>();
  }

  template <class T>
  static DEVICE T from_word(int word) {
    return kSame<T, float> ? T(__int_as_float(word)) : T(word);
  }
};

// Turns a batch entry's own indices into those that the functions get.
struct ModIndices {
  const Call& call;
  Batch batch;

  DEVICE int b() const { return kBatchIds ? __ldg(batch.at<const int>(call.batch_ids)) : 0; }
  DEVICE int h(int head) const {
    return kHeadIds ? __ldg(batch.at<const int>(call.head_ids, head)) : 0;
  }
  DEVICE int q(int row) const {
    return kQueryOrigin ? u32(row) + __ldg(batch.at<const u32>(call.query_origin)) : row;
  }
  DEVICE int kv(int key) const {
    return kKeyOrigin ? key + __ldg(batch.at<const int>(call.key_origin)) : key;
  }

  // A range that wraps round holds anything.
  DEVICE Interval<int> q(Span rows) const { return mods::between(q(rows.begin), q(rows.end - 1)); }
  DEVICE Interval<int> kv(Span keys) const { return {kv(keys.begin), kv(keys.end - 1)}; }
};

// The functions' arguments for a thread's scores. Their results outside the sequences are never
// used, but their loads stay in range only for keys that are not negative.
template <bool kTransposed, int kAlignment>
class ModSite {
 public:
  DEVICE ModSite(const Call& call, const Batch& batch,
                 const Fragment<kTransposed, kAlignment>& fragment)
      : indices_{call, batch}, fragment_(fragment), b(indices_.b()) {
#pragma unroll
    for (int r = 0; r < 2; ++r) h[r] = indices_.h(fragment.head[r]);
  }

  DEVICE int q(int r, int slot) const {
    return indices_.q(kTransposed ? column(slot) : fragment_.row[r]);
  }

  DEVICE int kv(int r, int slot) const {
    int key = kTransposed ? fragment_.row[r] : column(slot);
    return indices_.kv(!kTransposed && kAlignment > 1 ? key : max(key, 0));
  }

  DEVICE ModSite moved_right(int columns) const {
    ModSite moved = *this;
    moved.fragment_.move_right(columns);
    return moved;
  }

  // Whether the score_mod treats the first kSlots columns of each row alike, in the whole warp.
  template <int kSlots, class Captures>
  DEVICE bool is_flat(const Captures& captures) const {
    auto test = [&](int upper, int lower) {
      return score_mod_is_flat(captures, b, h[upper],
                               mods::between(q(upper, 0), q(lower, kSlots - 1)),
                               Interval<int>{kv(upper, 0), kv(lower, kSlots - 1)});
    };
    if constexpr (kTransposed || !kScoreModFlatnessUsesHead) return !warp_any(!test(0, 1));
    return !warp_any(!test(0, 0) || !test(1, 1));
  }

 private:
  DEVICE int column(int slot) const {
    if constexpr (kAlignment == kListed) return fragment_.column(slot);
    // In this order only a constant differs from slot to slot.
    return fragment_.column(0) + columns_ahead(slot);
  }

  ModIndices indices_;
  Fragment<kTransposed, kAlignment> fragment_;

 public:
  int b, h[2];
};

// Calls `visit(slot_at)`, where `slot_at(i)` is the slot whose position stands for value i's.
template <int kCount, bool kTransposed, int kAlignment, class Captures, class Visit>
DEVICE void with_flat_blocks(const ModSite<kTransposed, kAlignment>& site, const Captures& captures,
                             Visit visit) {
  if constexpr (kScoreModMayBeFlat && kAlignment != kListed) {
    if (site.template is_flat<kCount / 2>(captures)) {
      visit([](int) { return 0; });
      // Or NVRTC 13.5 joins the two branches' loads, and passes each one's address in registers.
      return __syncwarp();
    }
  }
  visit([](int i) { return slot_of(i); });
}

// Whether the mask_mod is true everywhere in a block (`low`), and whether anywhere (`high`).
template <class Places = MaskCaptures>
DEVICE Interval<bool> judge_by_mask_mod(const Call& call, const Batch& batch, Span heads, Span rows,
                                        Span keys) {
  ModIndices indices = {call, batch};
  auto judge = [&](int head) {
    return mask_mod_bounds(Captures<Places>{call, batch}, indices.b(), indices.h(head),
                           indices.q(rows), indices.kv(keys));
  };
  if constexpr (!kMaskModUsesHead) return judge(heads.begin);
  Interval<bool> found = {true, false};
#pragma unroll 1
  for (int head = heads.begin; head < heads.end; ++head) found = mods::hull(found, judge(head));
  return found;
}

template <int kCount, bool kTransposed, int kAlignment, class Places = MaskCaptures>
DEVICE void keep_by_mask_mod(Bits<kCount>& bits, const Call& call, const Batch& batch,
                             const Fragment<kTransposed, kAlignment>& fragment) {
  using Word = typename Bits<kCount>::Word;
  ModSite site(call, batch, fragment);
  Captures<Places> captures = {call, batch};
  constexpr int kSlots = kCount / 2, kEvenShare = kSlots & -kSlots;
  constexpr int kGroup = kSlots <= kMaskModUnrolling      ? kSlots
                         : kEvenShare < kMaskModUnrolling ? kEvenShare
                                                          : kMaskModUnrolling;
  for_rolled<kSlots, kGroup>([&](int first) {
    ModSite group = site.moved_right(4 * first);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        mods::Position q = group.q(r, i), kv = group.kv(r, i);
        if constexpr (kAlignment > 1 && !(kTransposed ? kQueryOrigin : kKeyOrigin)) {
          int ahead = 4 * first | columns_ahead(i);
          mods::Position& column = kTransposed ? q : kv;
          column.base = fragment.first_column + (ahead & -kAlignment);
          column.rest = (ahead & (kAlignment - 1)) | strip_column(0);
        }
        if (!mask_mod(captures, site.b, site.h[r], q, kv)) bits.row[r] &= ~(Word(1) << i << first);
      }
    }
  });
}

}  // namespace sdpa
