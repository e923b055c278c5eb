// A selection's lists, inverted: the rows that chose each tile of keys.
// cuda/kernels/sparse/inverted.py sorts the entries, and declares the struct `Inverted`.
#pragma once

#include "common/visibility.h"

namespace sdpa {

// An entry of a list, for one pack of heads.
struct Entry {
  int first_query, first_head;
  u32 number;      // among all entries, before they were sorted
  bool is_repeat;  // of the one before it in its bucket

  // The `nth` in sorted order, whose bucket starts at `first` and is of this key head.
  template <int kPack>
  static DEVICE Entry at(const Call& call, const auto& inverted, int key_head, int first, int nth) {
    const u32* numbers = static_cast<const u32*>(call.entries.data);
    u32 number = __ldg(numbers + nth), before = __ldg(numbers + max(nth - 1, first));
    u32 pack = number / inverted.slots;
    return {int(pack / inverted.packs % inverted.lists) * kSelectionRows,
            int(key_head * call.group + pack % inverted.packs * kPack), number,
            nth > first && before / inverted.slots == pack};
  }
};

}  // namespace sdpa
