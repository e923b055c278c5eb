// A selection's lists as sparse/lists.cu leaves them, and the keys of one step of a gather.
//
// An entry names kSelectionBlock keys. kSelectionRows rows and kListHeads heads share a list.
#pragma once

#include "common/key_source.h"
#include "common/visibility.h"

namespace sdpa {

// Blocks in rising order, each once, and none that the band or the lengths hide wholly.
class List {
 public:
  enum Word { kCount, kSequence, kFirstEntry };

  DEVICE List(const Call& call, const Batch& batch, u32 head, u32 row)
      : words_(batch.at<const int>(call.lists, head / kListHeads, row / kSelectionRows)) {}

  DEVICE int keys() const { return __ldg(words_ + kCount) * kSelectionBlock; }

  // In a ragged call: the one that owns the row, or -1.
  DEVICE int sequence() const { return __ldg(words_ + kSequence); }

  DEVICE int key_at(u32 nth) const {
    return __ldg(words_ + kFirstEntry + nth / kSelectionBlock) * kSelectionBlock +
           nth % kSelectionBlock;
  }

 private:
  const int* words_;
};

// A key's position, and its row of the keys or of their pool, or kNoRow if it is not to be read.
struct ListedKey {
  int position;
  u32 row;

  static DEVICE ListedKey of(const Call& call, const auto& item, int position) {
    bool is_live = item.visibility.live_keys().holds(position);
    return {position, PageSlot::of(call, item.batch, position).row(call, is_live)};
  }
};

// The keys of a step, in rising order. Unused places come last, at position `call.keys`.
template <int kKeys>
struct alignas(16) KeyList {
  int positions[kKeys];
  u32 rows[kKeys];

  DEVICE void put(int i, ListedKey key) { positions[i] = key.position, rows[i] = key.row; }

  // For the queries from `first` to `last`, which may differ from lane to lane. The warp agrees.
  DEVICE Cover cover(const Visibility& visibility, int first, int last) const {
    bool is_missing = false;
#pragma unroll
    for (int ahead = 0; ahead < kKeys * kPaged; ahead += 32) {
      int i = min(ahead + lane_index(), kKeys - 1);
      is_missing |= rows[i] == kNoRow && visibility.live_keys().holds(positions[i]);
    }
    if (kPaged && warp_any(is_missing)) return Cover::kMissing;
    int least = positions[0], greatest = positions[kKeys - 1];
    bool is_full = last < visibility.queries && greatest < visibility.keys &&
                   least - last >= visibility.low && greatest - first <= visibility.high;
    return kHasLookups || warp_any(!is_full) ? Cover::kLookup : Cover::kFull;
  }
};

}  // namespace sdpa
