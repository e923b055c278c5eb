// How the blocks of a split-KV launch share out the keys.
//
// A task is a batch entry's tile of queries. A team is one block for each pack of query heads: its
// blocks read the same tokens at the same time, which lie together in memory. A pool is a run of
// tasks that some teams share. Without kBalanced each task is its own pool, cut in equal parts.
#pragma once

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
  Span queries, heads;

  DEVICE int count() const { return queries.size() * heads.size(); }
  DEVICE int query(int row) const { return queries.begin + u32(row) / heads.size(); }
  DEVICE int head(int row) const { return heads.begin + u32(row) % heads.size(); }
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
  u32 tile_queries, query_tiles;  // in a tile, and in a batch entry
  u32 group, pack, packs;         // query heads of a key head, in a tile, and their ratio
  u32 team_size;
  u32 teams, pool_size;  // of a pool
  u32 tasks;
  u32 task_cost;  // in steps: what starting and finishing a task costs

  // Calls `run(piece)` for each of the block's pieces. Every thread of the block takes part.
  template <class Run>
  DEVICE void for_each_piece(const Call& call, Run&& run) const {
    u32 team = blockIdx.x / team_size % teams, pool = blockIdx.x / (team_size * teams);
    if constexpr (kBalanced) {
      share_pool(call, pool * pool_size, team, run);
    } else {
      Piece piece = whole(call, pool);
      int each = (steps_of(piece) + teams - 1) / teams;
      run(cut(piece, {int(team) * each, int(team + 1) * each}, {int(team), int(teams - 1 - team)}));
    }
  }

 private:
  // Later queries come first: under a causal mask they have the most keys.
  DEVICE Piece whole(const Call& call, u32 task) const {
    Batch batch(call, task / query_tiles);
    Visibility visibility = Visibility::of(call, batch);
    int query = (query_tiles - 1 - task % query_tiles) * tile_queries;
    Span queries = {query, min(query + int(tile_queries), call.queries())};
    u32 member = blockIdx.x % team_size, key_head = member / packs, first = member % packs * pack;
    Span heads = {int(key_head * group + first), int(key_head * group + min(first + pack, group))};
    Span keys = visibility.keys_seen_by(queries);
    keys = keys.empty() ? Span{0, 0} : Span{keys.begin & -kStep, keys.end};
    return {batch, visibility, {queries, heads}, int(key_head), keys, {0, 0}};
  }

  static DEVICE u32 steps_of(const Piece& piece) { return ceil_div(piece.keys.size(), kStep); }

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
  DEVICE void share_pool(const Call& call, u32 first_task, u32 team, Run&& run) const {
    int count = min(pool_size, tasks - first_task);
    // A task with no keys takes a step too, so that some team writes its zeros.
    auto cost = [&](int i) {
      return i < count ? int(task_cost + max(steps_of(whole(call, first_task + i)), 1u)) : 0;
    };
    int own = 0, total = 0;
    for (int first = 0; first < count; first += 32) total += own = cost(first + lane_index());
    total = __reduce_add_sync(kAllLanes, total);

    // With little work, fewer teams: no stretch is empty, and equal tasks are cut alike.
    u32 busy = min(teams, count * max(total / (count * (task_cost + 1)), 1u));
    if (team >= busy) return;
    Span stretch = {int(u64(team) * total / busy), int(u64(team + 1) * total / busy)};
    auto team_at = [&](int step) { return int((u64(step + 1) * busy - 1) / total); };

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
        run(cut(whole(call, first_task + first + lane),
                {max(stretch.begin - begin, 0), min(stretch.end, stop) - begin},
                {int(team) - team_at(begin), team_at(stop - 1) - int(team)}));
      }
    }
  }
};

}  // namespace sdpa
