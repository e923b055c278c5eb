// The loop of the kernels that gather. A CTA holds one side of its scores, rows or keys, and the
// other streams past in steps.
#pragma once

#include "common/selection.h"
#include "sparse/products.h"

namespace sdpa {

// A step has one of these lists, which says what to load, and one of two stages for the loads.
constexpr int kStepLists = 3;

// A row of a tile. One that is not live has the query `call.queries`.
struct ListedRow {
  int query, head;
  int part;  // where a forward pass puts its result, or -1
};

template <int kRows>
struct alignas(16) RowList {
  int queries[kRows], heads[kRows], parts[kRows];

  DEVICE void put(int i, ListedRow row) {
    queries[i] = row.query, heads[i] = row.head, parts[i] = row.part;
  }

  DEVICE Fragment<false, kListed> fragment(int strip, const int* positions) const {
    int upper = strip + strip_row(0), lower = strip + strip_row(1);
    return {{queries[upper], queries[lower]}, {heads[upper], heads[lower]}, positions};
  }

  // The `source` of `gather`. `first_row` is that of the sequence.
  template <class T>
  DEVICE auto in(const Call& call, const Tensor& array, const Batch& batch,
                 int first_row = 0) const {
    const T* start = batch.at<const T>(array, 0, first_row);
    return [this, start, &array, end = call.queries](int row) {
      u32 query = queries[row], head = heads[row];
      return RowSource<T>{start + query * array.row_stride + head * array.head_stride,
                          int(query) < end};
    };
  }
};

// The same for the keys or the values of an item's key head.
template <int kKeys>
DEVICE auto rows_in(const KeyList<kKeys>& keys, const Tensor& array, const auto& item) {
  return [&keys, source = KeySource::of(array, item.batch, item.key_head)](int i) {
    return RowSource<KVElement>{source.at(keys.rows[i]), keys.rows[i] != kNoRow};
  };
}

// Lists the rows of a QueryTile.
template <int kRows>
DEVICE void list_rows(RowList<kRows>& rows, const Call& call, const auto& tile) {
  if (int row = threadIdx.x; row < kRows) {
    int query = tile.query(row);
    rows.put(row, {query < tile.visibility.queries ? query : call.queries, tile.head(row)});
  }
}

// The whole CTA calls it, with at least one step, and may have started copies of what it holds.
//
// - `describe(step, i)` gives place i of a step's list. Its loads overlap the work two steps
// before.
// - `load(list, stage)` starts the copies.
// - `landed(stage, is_first)` runs in each thread between its copies and the barrier.
// - `work(list, stage)` may take a third argument, which it calls once to start the next step's
// loads.
template <int kLength, class StepList>
DEVICE void stream(StepList (&lists)[kStepLists], int steps, auto describe, auto load, auto landed,
                   auto work) {
  bool has_place = threadIdx.x < kLength;
  if (has_place) {
    auto first = describe(0, threadIdx.x), second = describe(1, threadIdx.x);
    lists[0].put(threadIdx.x, first), lists[1].put(threadIdx.x, second);
  }
  __syncthreads();
  load(lists[0], 0);
  ptx::commit_copies();
  steps = uniform(steps);
  for (int step = 0, own = 0; step < steps; ++step) {
    int next = own + 1 == kStepLists ? 0 : own + 1;
    ptx::wait_copies<0>();
    landed(step % 2, step == 0);
    __syncthreads();
    decltype(describe(0, 0)) later;
    auto prefetch = [&] {
      if (step + 1 < steps) load(lists[next], (step + 1) % 2);
      ptx::commit_copies();
      later = describe(step + 2, min(threadIdx.x, kLength - 1));
    };
    if constexpr (requires { work(lists[own], 0, prefetch); }) {
      work(lists[own], step % 2, prefetch);
    } else {
      prefetch();
      work(lists[own], step % 2);
    }
    if (has_place) lists[kStepLists - own - next].put(threadIdx.x, later);
    own = next;
  }
}

// The same over the keys that a QueryTile's list names.
template <int kKeys>
DEVICE void stream_keys(KeyList<kKeys> (&lists)[kStepLists], const Call& call, const auto& tile,
                        auto... rest) {
  auto describe = [&](int step, int i) {
    return ListedKey::of(call, tile, tile.listed_key(call, tile.keys.begin + step * kKeys + i));
  };
  stream<kKeys>(lists, ceil_div(tile.keys.size(), kKeys), describe, rest...);
}

}  // namespace sdpa
