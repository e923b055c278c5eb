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

// A bit for each of the thread's two rows that sees a key with no page.
template <int kCount, int kAlignment>
DEVICE u32 spoiled_rows(const Bits<kCount>& visible, const ScoreSite<false, kAlignment>& site) {
  u32 rows = 0;
  for_rolled<kCount / 2>([&](int slot) {
    if (PageSlot::of(site.call, site.batch, site.fragment.column(slot)).is_missing(site.call)) {
      for_both_rows([&](int r) { rows |= (visible.row[r] >> slot & 1) << r; });
    }
  });
  return rows;
}

template <int kCount>
DEVICE void spoil(float (&scores)[kCount], u32 rows) {
  for_both_rows([&](int r) {
    if (rows >> r & 1) scores[2 * r] = not_a_number();
  });
}

// Where a tile's rows are of many sequences (prefix/tile.h), each site has its own visibility.
template <int kCount>
DEVICE Bits<kCount> visible_at(const Visibility& visibility, const auto& site, Cover cover) {
  if constexpr (requires { site.own_view(visibility); }) {
    return site.own_view(visibility)
        .template visible<kCount>(site.call, site.batch, site.fragment, cover);
  } else {
    return visibility.visible<kCount>(site.call, site.batch, site.fragment, cover);
  }
}

// Masks a thread's scores in a block of the forward pass that is not full.
template <int kCount>
DEVICE void mask_scores(float (&scores)[kCount], const Visibility& visibility, const auto& site,
                        Cover cover) {
  auto visible = visible_at<kCount>(visibility, site, cover);
  visible.fill_unset(scores, -infinity());
  if (kPaged && warp_any(cover == Cover::kMissing)) spoil(scores, spoiled_rows(visible, site));
}

// The same in two steps, of which the first can run before the scores arrive.
template <int kCount>
struct ScoreMask {
  Bits<kCount> visible;
  u32 spoiled;

  DEVICE void prepare(const Visibility& visibility, const auto& site, Cover cover) {
    visible = visible_at<kCount>(visibility, site, cover);
    spoiled = kPaged && warp_any(cover == Cover::kMissing) ? spoiled_rows(visible, site) : 0;
  }

  DEVICE void apply(float (&scores)[kCount]) const {
    visible.fill_unset(scores, -infinity());
    if constexpr (kPaged) spoil(scores, spoiled);
  }
};

}  // namespace sdpa
