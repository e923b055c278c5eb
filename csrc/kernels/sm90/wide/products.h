// The matmuls of the kernels for wide heads, whose sums are too large for one warpgroup.
//
// A CTA owns 64 rows. Its leader finds a block's 64 x 64 weights and hands them to its follower,
// and each multiplies them into its own columns of the sum. A whole block would not fit in shared
// memory beside the rows, so it streams through a ring in parts of its columns: first those that
// the weights come from, and then those of the sum. A latent block's parts lie side by side, and
// serve both.
#pragma once

#include "common/fragment.h"
#include "sm90/tiles.h"

namespace sdpa {

constexpr int kWideScores = 32;  // a thread's, of a block

// How a block is cut into parts. C has kStages, kLatent, kDelaysLastRun, kPartColumns and
// kSumColumns.
template <class C>
struct Parts {
  static_assert(C::kBlockQ == 64 && C::kBlockKV == 64);
  using Part = SharedTile<QElement, 64, C::kPartColumns>;

  static DEVICE constexpr int count(int columns) { return ceil_div(columns, C::kPartColumns); }

  // The sum goes in runs of 128 columns. The follower has the last ones, and more since it has no
  // scores.
  static constexpr int kSumRuns = C::kSumColumns > 128 ? ceil_div(C::kSumColumns, 128) : 2;
  static constexpr int kLeaderRuns = kSumRuns / 2, kFollowerRuns = kSumRuns - kLeaderRuns;

  // The column of the nth part that is streamed. Of the sum's, the follower's come first.
  template <bool kOfSum>
  static DEVICE int column(int nth) {
    return kOfSum ? 128 * ((nth + kLeaderRuns) % kSumRuns) : C::kPartColumns * nth;
  }
};

// What a leader's warp tells the follower's warp that has the same rows.
struct alignas(16) Note {
  u32 item;  // the sum's first part
  u8 is_first, is_last, rescales, stops;
};

// Factors of a thread's two rows: for the sum before the block is added, and for the finished sum.
struct alignas(16) Factors {
  float before[2], last[2];
};

template <class C>
struct Products {
  uint4 weights[kWideScores / 8][kWarpgroup];
  Factors factors[kWarpgroup / 4];
  Note notes[4];
  Pipeline<C::kStages> ring;
  Pipeline<1> hand_over;
  // With kDelaysLastRun, the follower's last run waits for the next block's scores, and then runs
  // beside the leader's softmax. The hand-over keeps the leader from getting a lap ahead.
  Pipeline<2> scored;

  DEVICE void init(int writers) {
    ring.init(C::kLatent ? 8 : 4, writers);
    hand_over.init(4, 4);
    scored.init(4, 4);
  }
};

// A warpgroup's columns of the sum.
template <class C, bool kIsLeader>
struct Sum {
  static constexpr int kRuns = kIsLeader ? Parts<C>::kLeaderRuns : Parts<C>::kFollowerRuns;
  static constexpr int kFirstColumn = kIsLeader ? 0 : 128 * Parts<C>::kLeaderRuns;
  // Three whole runs and the weights are more registers than wgmmas in flight may have.
  static constexpr int kLastCount =
      C::kSumColumns - kFirstColumn - 128 * (kRuns - 1) > 64 ? 64 : 32;

  float values[64 * (kRuns - 1) + kLastCount];

  // `await(item)` returns once that part has landed or, for a latent block, once the delayed run
  // may start.
  template <class Await>
  DEVICE void add(Products<C>& shared, const typename Parts<C>::Part* parts,
                  u32 (&weights)[kWideScores / 2], const Note& note, const Factors& factors,
                  Await await) {
    if (warp_any(note.rescales)) scale_rows(values, factors.before);
    u32 first = uniform(note.item) + (kIsLeader && !C::kLatent ? Parts<C>::kFollowerRuns : 0);
    bool accumulate = !warp_any(note.is_first);
    constexpr int kPrompt = kRuns - (C::kDelaysLastRun && !kIsLeader);
    constexpr int kEarlyParts =
        kPrompt < kRuns ? (kFirstColumn + 128 * kPrompt) / C::kPartColumns : 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run == kPrompt) {
        ptx::wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < kEarlyParts; ++i) shared.ring.release(first + i);
        await(0);
      }
      if (!C::kLatent) await(first + run);
      auto right = C::kLatent ? parts[first % C::kStages].columns_from(kFirstColumn + 128 * run)
                              : parts[(first + run) % C::kStages].columns_from(0);
      float* own = values + 64 * run;
      if (run < kRuns - 1) {
        start_matmul(*reinterpret_cast<float (*)[64]>(own), weights, right, accumulate);
      } else {
        start_matmul(*reinterpret_cast<float (*)[kLastCount]>(own), weights, right, accumulate);
      }
      if (!C::kLatent && run > 0) ptx::wgmma_wait<1>(), shared.ring.release(first + run - 1);
    }
    finish_matmuls<0>(values, weights);
    if (!C::kLatent) shared.ring.release(first + kRuns - 1);
#pragma unroll
    for (int i = kEarlyParts; i < Parts<C>::count(kHeadDim) * C::kLatent; ++i)
      shared.ring.release(first + i);
  }
};

template <class C>
class Leader {
 public:
  Sum<C, true> sum;

  DEVICE Leader(Products<C>& shared, const typename Parts<C>::Part* parts)
      : shared_(shared), parts_(parts) {}

  // The dot products of the CTA's rows with those of the next parts. `meanwhile` runs beside the
  // first matmul.
  template <int kTerms, class Rows, class Meanwhile>
  DEVICE void multiply(float (&result)[kWideScores], const Rows& rows, Meanwhile meanwhile) {
    constexpr int kLast = Parts<C>::count(kTerms) - 1;
#pragma unroll
    for (int i = 0; i <= kLast; ++i) {
      shared_.ring.wait(item_ + i);
      auto own = rows.rows_from(0, C::kPartColumns * i);
      auto theirs = parts_[(item_ + i) % C::kStages].rows_from(0);
      if (i < kLast) {
        start_matmul<C::kPartColumns>(result, own, theirs, i > 0);
      } else {
        start_matmul<kTerms - C::kPartColumns * kLast>(result, own, theirs, i > 0);
      }
      if (i == 0) meanwhile();
      if (!C::kLatent && i > 0) ptx::wgmma_wait<1>(), shared_.ring.release(item_ + i - 1);
    }
    finish_matmuls<0>(result);
    if constexpr (!C::kLatent) shared_.ring.release(item_ + kLast), item_ += kLast + 1;
    // Where stages come round again, the compiler would hold their descriptors in registers.
    if constexpr (C::kStages <= kLast + 1) item_ = uniform(item_);
  }

  // Call it for each block but a tile's first.
  DEVICE void begin_softmax() {
    if constexpr (C::kDelaysLastRun) shared_.scored.hand_in(scored_++);
  }

  // Adds the weights' product with the next parts to both halves of the sum.
  DEVICE void add(u32 (&weights)[kWideScores / 2], bool is_first, bool is_last,
                  bool rescales = false, const Factors& factors = {}) {
    Note note = {item_, is_first, is_last, rescales, false};
    shared_.hand_over.wait_until_free(count_);
#pragma unroll
    for (int i = 0; i < kWideScores / 8; ++i) {
      shared_.weights[i][own_thread()] =
          make_uint4(weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]);
    }
    if ((rescales || is_last) && lane_index() % 4 == 0) shared_.factors[own_thread() / 4] = factors;
    // Only a warp that waits for every part can tell a barrier's phases apart.
#pragma unroll
    for (int run = 0; run < Parts<C>::kFollowerRuns * !C::kLatent; ++run)
      shared_.ring.wait(item_ + run);
    tell(note);
    sum.add(shared_, parts_, weights, note, factors, [&](u32 item) { shared_.ring.wait(item); });
    item_ += C::kLatent ? Parts<C>::count(kHeadDim) : Parts<C>::kSumRuns;
  }

  DEVICE void close() {
    shared_.hand_over.wait_until_free(count_);
    tell({.stops = true});
  }

 private:
  DEVICE void tell(const Note& note) {
    if (ptx::elect_one()) shared_.notes[own_thread() / 32] = note;
    shared_.hand_over.hand_in(count_++);
  }

  Products<C>& shared_;
  const typename Parts<C>::Part* parts_;
  u32 item_ = 0, count_ = 0, scored_ = 0;
};

// The whole work of the follower. `store(nth tile, sum, factors)` finishes a tile.
template <class C, class Store>
DEVICE void follow(Products<C>& shared, const typename Parts<C>::Part* parts, Store store) {
  Sum<C, false> sum;
  for (u32 count = 0, tile = 0;; ++count) {
    shared.hand_over.wait(count);
    Note note = shared.notes[own_thread() / 32];
    if (warp_any(note.stops)) return;
    u32 weights[kWideScores / 2];
#pragma unroll
    for (int i = 0; i < kWideScores / 8; ++i) {
      uint4 x = shared.weights[i][own_thread()];
      weights[4 * i] = x.x, weights[4 * i + 1] = x.y;
      weights[4 * i + 2] = x.z, weights[4 * i + 3] = x.w;
    }
    Factors factors = shared.factors[own_thread() / 4];
    shared.hand_over.release(count);
    sum.add(shared, parts, weights, note, factors, [&](u32) {
      if (C::kDelaysLastRun && !warp_any(note.is_last)) shared.scored.wait(count - tile);
    });
    if (warp_any(note.is_last)) store(tile++, sum, factors.last);
  }
}

}  // namespace sdpa
