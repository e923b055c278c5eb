// A row that sees a key whose page is not in the pool becomes NaN, and no other row does.
//
// Whoever loads a block of keys reads its entries of the table anyway, and gives the block
// Cover::kMissing if one is bad. Only such a block costs anything more.
#pragma once

#include "common/key_source.h"
#include "common/scores.h"

namespace sdpa {

// The cover of the kKeys keys from `first` on, with their pages taken into account. The whole warp
// calls it. Each kRun keys lie in one page.
template <int kKeys, int kRun = 1, class Item>
DEVICE Cover with_missing_pages(const Call& call, const Item& item, int first, Cover cover) {
  if constexpr (!kPaged) return cover;
  Span live = item.visibility.live_keys();
  bool is_missing = false;
#pragma unroll
  for (int ahead = 0; ahead < kKeys; ahead += 32 * kRun) {
    int key = first + ahead + kRun * lane_index();
    bool is_live = key < min(first + kKeys, live.end) && key + kRun > live.begin;
    is_missing |= is_live && PageSlot::of(call, item.batch, key).is_missing(call);
  }
  return warp_any(is_missing) ? Cover::kMissing : cover;
}

// Masks a thread's scores in a block of the forward pass that is not full.
template <int kCount, int kAlignment>
DEVICE void mask_scores(float (&scores)[kCount], const Bits<kCount>& visible,
                        const ScoreSite<false, kAlignment>& site, Cover cover) {
  visible.fill_unset(scores, -infinity());
  if (!kPaged || !warp_any(cover == Cover::kMissing)) return;
  for_rolled<kCount / 2>([&](int slot) {
    if (PageSlot::of(site.call, site.batch, site.fragment.column(slot)).is_missing(site.call)) {
      for_both_rows([&](int r) {
        if (visible.row[r] >> slot & 1) scores[2 * r] = not_a_number();
      });
    }
  });
}

}  // namespace sdpa
