// What scores.cu leaves for select.cu: a rank for each key that a row's band holds.
//
// A tile is some tokens of one list. Each round takes `at_once` tiles, whose rows are those of the
// scratch. cuda/kernels/top/forward.py declares the struct `Rounds`.
#pragma once

#include "common/visibility.h"

namespace sdpa {

// Ranks are in the order of the scores, with NaN last. core/top.py makes the same.
constexpr u32 kHidden = 0, kSignBit = 0x80000000;

DEVICE u32 rank_of(float score) {
  u32 bits = __float_as_uint(score);
  return isnan(score) ? ~0u : bits > kSignBit ? ~bits : bits | kSignBit;
}

DEVICE float score_of(u32 rank) {
  return __uint_as_float(rank & kSignBit ? rank ^ kSignBit : ~rank);
}

// Its rows are those of the queries' array: in a ragged call, of any sequences.
template <int kTokens>
struct TopTile {
  int entry, key_head;
  Span rows;  // empty past the last tile

  // The nth of this round.
  static DEVICE TopTile at(const auto& params, u32 nth) {
    const auto& rounds = params.rounds;
    const int* round = static_cast<const int*>(params.round.data);
    u32 tile = (round ? __ldg(round) : 0) * rounds.at_once.value + nth;
    if (tile >= u32(rounds.tiles)) return {0, 0, {0, 0}};
    int list = tile / rounds.tiles_of_a_list, first = tile % rounds.tiles_of_a_list * kTokens;
    return {list / params.call.key_heads, list % params.call.key_heads,
            Span{first, first + kTokens}.within(params.call.queries)};
  }
};

}  // namespace sdpa
