// How the blocks of a split-KV launch share out the keys.
//
// A task is a batch entry's tile of queries. A team is one block for each pack of query heads: its
// blocks read the same tokens at the same time, which lie together in memory. A pool is a run of
// tasks that some teams share. Without kBalanced each task is its own pool, cut in equal parts.
#pragma once

#include "common/divisor.h"
#include "common/visibility.h"

namespace sdpa {

// Cuts fall on multiples of this many keys, which divides every page size.
constexpr int kStep = 16;

// Which part of a tile's keys a block has: how many parts come before and after it.
struct Split {
  int before, after;
};

// The rows of a tile: every one of its heads for each of its queries in turn.
struct Rows {
  Span queries;
  int first_head;
  Divisor pack;

  DEVICE Span heads() const { return {first_head, first_head + int(pack.value)}; }
  DEVICE int count() const { return (queries.end - queries.begin) * pack.value; }
  DEVICE int query(int row) const { return queries.begin + row / pack; }
  DEVICE int head(int row) const { return first_head + row % pack; }
};

// What one block does of one task.
struct Piece {
  Batch batch;
  Visibility visibility;  // its keys end with the piece's
  Rows rows;
  int key_head;
  Span keys;
  Split split;
};

// cuda/decode.py fills it.
struct Schedule {
  Divisor pack;         // query heads in a tile
  Divisor packs;        // for each key head
  Divisor team_size;    // blocks
  Divisor teams;        // for each pool
  Divisor query_tiles;  // for each batch entry
  u32 tile_queries, group;
  u32 tasks;
  u32 pool_size;  // so few that a pool's cost times its teams stays below 2^31
  u32 task_cost;  // in steps: what starting and finishing a task costs

  // Calls `run(piece)` for each piece of the block of this rank. Its every thread takes part.
  template <class Run>
  DEVICE void for_each_piece(const Call& call, u32 rank, Run&& run) const {
    u32 team = rank / team_size % teams, pool = rank / team_size / teams, member = rank % team_size;
    if constexpr (kBalanced) {
      share_pool(call, pool * pool_size, team, member, run);
    } else {
      Piece piece = whole(call, pool, member);
      int each = (steps_of(piece) + teams.value - 1) / teams;
      run(cut(piece, {int(team) * each, int(team + 1) * each},
              {int(team), int(teams.value - 1 - team)}));
    }
  }

 private:
  // Later queries come first: under a causal mask they have the most keys.
  DEVICE Piece whole(const Call& call, u32 task, u32 member) const {
    Batch batch(call, task / query_tiles);
    Visibility visibility = Visibility::of(call, batch);
    int query = (query_tiles.value - 1 - task % query_tiles) * tile_queries;
    Span queries = {query, min(query + int(tile_queries), call.queries())};
    u32 key_head = member / packs;
    // Where packs do not divide the group, the last overlaps: both write the same bits.
    int head = key_head * group + min(member % packs * pack.value, group - pack.value);
    Span keys = visibility.keys_seen_by(queries);
    keys = keys.empty() ? Span{0, 0} : Span{keys.begin & -kStep, keys.end};
    return {batch, visibility, {queries, head, pack}, int(key_head), keys, {0, 0}};
  }

  static DEVICE u32 steps_of(const Piece& piece) {
    return u32(piece.keys.end - piece.keys.begin + kStep - 1) / kStep;
  }

  static DEVICE Piece cut(Piece piece, Span steps, Split split) {
    int first = piece.keys.begin;
    piece.keys =
        Span{first + steps.begin * kStep, first + steps.end * kStep}.within(piece.keys.end);
    piece.visibility.keys = piece.keys.end;
    piece.split = split;
    return piece;
  }

  // Lays the pool's tasks end to end, each as its fixed cost and then its steps, and gives every
  // team an equal stretch. A team goes through its stretch backwards, so the one piece that it
  // hands on is done first, and the one that must wait for other teams last.
  template <class Run>
  DEVICE void share_pool(const Call& call, u32 first_task, u32 team, u32 member, Run&& run) const {
    int count = min(pool_size, tasks - first_task);
    // A task with no keys takes a step too, so that some team writes its zeros.
    auto cost = [&](int i) {
      return i < count ? int(task_cost + max(steps_of(whole(call, first_task + i, member)), 1u))
                       : 0;
    };
    int own = 0, total = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += 32) total += own = cost(first + lane_index());
    total = __reduce_add_sync(kAllLanes, total);

    // With little work, fewer teams: no stretch is empty, and equal tasks are cut alike.
    u32 busy = teams.value, least = count * (task_cost + 1);
    if (total < busy * (task_cost + 1) + least) busy = min(busy, total / least * count);
    if (team >= busy) return;
    Span stretch = {int(team * total / busy), int((team + 1) * total / busy)};
    auto team_at = [&](int step) { return int(((step + 1) * busy - 1) / total); };

    int last = (count - 1) & -32;
    for (int first = last, end = total; end > stretch.begin; first -= 32) {
      if (first != last) own = cost(first + lane_index());
      int onward = own;  // the cost of this lane's task and of the later lanes'
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        int later = __shfl_down_sync(kAllLanes, onward, distance);
        if (lane_index() + distance < 32) onward += later;
      }
      Span place = {end - onward + int(task_cost), end - onward + own};
      end -= uniform(onward);
      u32 ours =
          __ballot_sync(kAllLanes, own && place.begin < stretch.end && place.end > stretch.begin);
      while (ours) {
        int lane = 31 - __clz(ours);
        ours ^= 1u << lane;
        int begin = __shfl_sync(kAllLanes, place.begin, lane);
        int stop = __shfl_sync(kAllLanes, place.end, lane);
        run(cut(whole(call, first_task + first + lane, member),
                {max(stretch.begin - begin, 0), min(stretch.end, stop) - begin},
                {int(team) - team_at(begin), team_at(stop - 1) - int(team)}));
      }
    }
  }
};

}  // namespace sdpa
