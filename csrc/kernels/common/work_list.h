// The tiles of a ragged call, as work_list.cu has listed them for the forward kernels.
#pragma once

#include "common/work_item.h"

namespace sdpa {

// A tile of one sequence's rows, or a part of its keys. Every pack of heads runs each entry.
struct alignas(16) ListEntry {
  int sequence, tile;
  u16 before, after;  // as in Split
  int stride;         // in entries, from one part of the tile to the next

  // With a negative stride, of minus the sequence's tiles, its tickets go through all tiles of one
  // pack of heads before the next. Tiles that do not run in step then still meet their keys in L2.
  DEVICE void order_by_heads(u32& member, u32 head_packs) {
    if (stride >= 0) return;
    u32 tiles = -stride, nth = (tiles - 1 - tile) * head_packs + member;
    member = nth / tiles, tile = tiles - 1 - nth % tiles;
  }
};

constexpr int kWorkLists = 12;  // as in cuda/kernels/ragged.py

// What a way to split would cost, in blocks of keys for one pack of heads.
struct Estimate {
  float work, parts;
  float long_work, long_items;  // of those that are over half as long as any
};

// Entries lie in kWorkLists lists. The first has all parts. The others have whole tiles, by the
// power of two of their length, longest first. A finer order would take a sequence's tiles apart,
// which share their keys in L2. Where short sequences are among them, the others are by the time
// at which a tile should start.
class WorkList {
 public:
  DEVICE explicit WorkList(const Call& call) : scratch_(call.work_list) {}

  // How many entries there are up to the end of each list.
  DEVICE int* ends() const { return static_cast<int*>(scratch_.data); }

  // The most queries of a sequence that the decode kernel takes, or 0 if it takes none.
  DEVICE int& few_queries() const { return ends()[kWorkLists]; }

  // Whether those may share their prefixes (prefix/first_look.h).
  DEVICE int& may_share() const { return ends()[kWorkLists + 1]; }

  // It starts at 0, for sm90/ragged_merge.h.
  DEVICE u32* attendance() const { return reinterpret_cast<u32*>(ends() + kWorkLists + 2); }

  // How many entries are parts of split tiles. They come first.
  DEVICE int parts() const { return ends()[0]; }

  DEVICE ListEntry& at(int list, int index) const {
    constexpr int kHeader = ceil_div(kWorkLists + 3, 4);
    int capacity = u32(scratch_.rows - kHeader) / kWorkLists;
    return static_cast<ListEntry*>(scratch_.data)[kHeader + list * capacity + index];
  }

  DEVICE ListEntry operator[](int number) const {
    int list = 0, before = 0;
#pragma unroll
    for (int i = 0; i < kWorkLists - 1; ++i) {
      if (int end = ends()[i]; end <= number) list = i + 1, before = end;
    }
    return at(list, number - before);
  }

 private:
  const Tensor& scratch_;
};

}  // namespace sdpa
