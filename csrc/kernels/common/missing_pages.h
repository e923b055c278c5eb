// A row that sees a key whose page is not in the pool becomes NaN, and no other row does.
//
// Whoever loads a block of keys reads its entries of the table anyway, and gives the block
// Cover::kMissing if one is bad. Only such a block costs anything more.
#pragma once

#include "common/key_source.h"
#include "common/scores.h"
#include "common/visibility.h"

namespace sdpa {

// The cover of the kKeys keys from `first` on, with their pages taken into account. The whole warp
// calls it.
template <int kKeys, class Item>
DEVICE Cover with_missing_pages(const Call& call, const Item& item, int first, Cover cover) {
  if constexpr (!kPaged) return cover;
  Span live = item.visibility.live_keys();
  bool is_missing = false;
#pragma unroll
  for (int ahead = 0; ahead < kKeys; ahead += 32) {
    int key = first + ahead + lane_index();
    bool is_live = key < first + kKeys && live.holds(key);
    is_missing |= is_live && PageSlot::of(call, item.batch, key).is_missing(call);
  }
  return warp_any(is_missing) ? Cover::kMissing : cover;
}

// The masking of a thread's scores in a block of the forward pass that is not full. It can be
// worked out before the scores arrive.
template <int kCount>
struct ScoreMask {
  Bits<kCount> visible;
  u32 spoiled_rows;  // a bit for each that sees a key with no page

  template <int kAlignment>
  static DEVICE ScoreMask of(const Visibility& visibility, const ScoreSite<false, kAlignment>& site,
                             Cover cover) {
    const Call& call = site.call;
    ScoreMask mask = {visibility.visible<kCount>(call, site.batch, site.fragment, cover), 0};
    if (kPaged && warp_any(cover == Cover::kMissing)) {
      for_rolled<kCount / 2>([&](int slot) {
        if (PageSlot::of(call, site.batch, site.fragment.column(slot)).is_missing(call)) {
          for_both_rows(
              [&](int r) { mask.spoiled_rows |= (mask.visible.row[r] >> slot & 1) << r; });
        }
      });
    }
    return mask;
  }

  DEVICE void apply(float (&scores)[kCount]) const {
    visible.fill_unset(scores, -infinity());
    for_both_rows([&](int r) {
      if (kPaged && spoiled_rows >> r & 1) scores[2 * r] = not_a_number();
    });
  }
};

}  // namespace sdpa
