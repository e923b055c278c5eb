// What the search for shared prefixes leaves in scratch, for the kernel that reads them and for the
// decode kernel. cuda/kernels/decode/sharing.py declares `PrefixLayout`.
//
// A stretch is a range of keys whose pages some sequences share, its members. Its rows are each
// member's tokens in turn, times the query heads of one key head. Its keys are cut into parts, and
// each part leaves a PartialRow for each row.
#pragma once

#include "common/call.h"

namespace sdpa {

// As in cuda/kernels/decode/sharing.py.
constexpr int kMostSharingSequences = 2048, kMostPrefixParts = 176;

// A sequence's first `keys` are shared, and are in so many parts.
struct alignas(8) PrefixCut {
  int keys, parts;
};

// An earlier sequence whose table a sequence's agrees with, up to key `depth`.
struct alignas(16) PrefixMatch {
  u64 mark;
  int parent, depth;
};

struct alignas(8) PrefixToken {
  int sequence, query;
};

// A tile of a stretch's rows, and a part of its keys. Every key head runs each entry.
struct alignas(16) PrefixEntry {
  int owner;  // the member whose table is read
  Span keys;
  int seen_from;  // every row's window holds the keys from here on
  int first_token, first_row, rows;
  int part_row;  // where the result of row 0 of the stretch goes
};

// A thread has rows r and r + 8 of a strip. They are neighbours in a stretch's order, so that both
// can be of one sequence.
DEVICE u32 row_in_strips(u32 row) { return (row & ~15u) | row % 16 / 2 | row % 2 * 8; }
DEVICE u32 row_in_stretch(u32 row) { return (row & ~15u) | row % 8 * 2 | row / 8 % 2; }

// Whether a query may miss its sequence's first keys.
DEVICE bool has_window(const Call& call) { return kBand || call.band_low > -(1 << 30); }

template <class Params>
class PrefixPlan {
 public:
  // Scratch starts as garbage, which does not hold this value. Each mark is wiped after its use.
  static constexpr u64 kReady = 0xb51f0c7d29e3a864;

  DEVICE explicit PrefixPlan(const Params& params) : params_(params) {}

  DEVICE u64* mark() const { return at<u64>(0); }
  DEVICE int& entry_count() const { return *at<int>(2); }
  DEVICE PrefixMatch* matches() const { return at<PrefixMatch>(4); }
  DEVICE PrefixEntry* entries() const { return at<PrefixEntry>(layout().entries); }
  DEVICE PrefixCut* cuts() const { return at<PrefixCut>(layout().cuts); }
  DEVICE PrefixToken* tokens() const { return at<PrefixToken>(layout().tokens); }

  // For each of a sequence's parts, in the order of their keys: the first of its rows.
  DEVICE int* part_rows(int sequence) const {
    return at<int>(layout().part_rows + sequence * kMostPrefixParts);
  }

  DEVICE const auto& layout() const { return params_.prefix_layout; }

 private:
  template <class T>
  DEVICE T* at(u32 word) const {
    return reinterpret_cast<T*>(static_cast<int*>(params_.prefix_plan.data) + word);
  }

  const Params& params_;
};

}  // namespace sdpa
