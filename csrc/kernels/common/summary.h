// What summarize.cu records about segment ids and masks, so that a block is judged in a few loads.
#pragma once

#include "common/basics.h"

namespace sdpa {

// A record covers kSegmentCell tokens, or kMaskCell queries by as many keys. With kLongSegments,
// those of tokens are followed by one for every kSegmentCell of them.
static_assert(kSegmentCell == 32 && kMaskCell % 32 == 0, "a lane reads each token");

// The bits of a mask cell's byte.
constexpr u8 kSomeVisible = 1;
constexpr u8 kSomeHidden = 2;

// A superset of the segment ids of some tokens. The range tells sorted ids apart, the residues
// most unsorted ones.
struct alignas(16) IdSet {
  int least, greatest;
  u64 residues;  // bit i: some id is i modulo 64

  DEVICE void add(const IdSet& other) {
    least = min(least, other.least);
    greatest = max(greatest, other.greatest);
    residues |= other.residues;
  }

  DEVICE bool may_meet(const IdSet& other) const {
    return least <= other.greatest && other.least <= greatest && (residues & other.residues);
  }

  DEVICE bool is_single() const { return least == greatest; }
};

}  // namespace sdpa
