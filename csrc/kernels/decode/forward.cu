// The forward pass for calls with few tiles: blocks share out the keys and join their results.
//
// Within a block, crews of warps share out the keys again. A crew has a warp for each 16 rows, and
// takes every kCrews-th slice of kSlice keys through a ring of its own, so crews never wait for
// each other before the end.
#include "common/scheduler.h"
#include "common/scores.h"
#include "decode/combine.h"
#include "decode/schedule.h"
#include "sm80/tiles.h"

namespace sdpa {

struct Params {
  Tensor partials, tile_queue;
  Call call;
  Schedule schedule;
  Divisor page_size;
  Tree tree;
};

constexpr int kCrewThreads = 2 * kBlockQ;
constexpr int kCrews = kThreads / kCrewThreads;
constexpr int kScores = kSlice / 2;

struct Stage {
  Tile<Element, kSlice, kHeadDim> keys;
  Tile<Element, kSlice, kValueDim> values;
};

struct Shared {
  Destination destinations[kBlockQ];
  union {
    struct {
      Tile<Element, kBlockQ, kHeadDim> queries;
      Stage rings[kCrews][kStages];
    } tiles;
    PartialRow parts[(kSharedBytes - sizeof(destinations)) / sizeof(PartialRow)];
  };
};

constexpr int kOutputs = decltype(Stage::values)::kWidth / 2;

// This thread's place in the block.
struct Seat {
  int crew, strip, thread;

  DEVICE void meet_crew() const {
    if constexpr (kCrewThreads == 32) {
      __syncwarp();
    } else {
      ptx::barrier_sync(1 + crew, kCrewThreads);
    }
  }
};

// Copies a crew's slices that are not empty. It looks one slice ahead, so that the page table's
// entries have arrived when they are needed.
template <class Walk>
class Loader {
 public:
  DEVICE Loader(const Params& params, const Piece& piece, int first_key, int thread, Walk walk)
      : call_(params.call),
        page_size_(params.page_size),
        piece_(piece),
        first_key_(first_key),
        thread_(thread),
        walk_(walk) {
    look_ahead();
  }

  // Starts to copy the next slice, if there is one.
  DEVICE Block fill(Stage& stage) {
    Block slice = next_;
    if (slice.exists()) {
      stage.keys.template load<kCrewThreads>(thread_, rows_of(call_.key));
      stage.values.template load<kCrewThreads>(thread_, rows_of(call_.value));
      look_ahead();
    }
    return slice;
  }

  DEVICE int key_of(Block slice) const { return first_key_ + slice.index * (kCrews * kSlice); }

 private:
  static constexpr int kSteps = kSlice / kStep;

  DEVICE void look_ahead() {
    next_ = walk_.next();
    if constexpr (kPaged) {
      const int* table = piece_.batch.at<const int>(call_.page_table);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        u32 key = key_of(next_) + step * kStep;
        pages_[step] = __ldg(table + min(key / page_size_, call_.page_table.rows - 1u));
        places_[step] = key % page_size_;
      }
    }
  }

  DEVICE auto rows_of(const Tensor& tensor) const {
    const Element* head = piece_.batch.at<const Element>(tensor, piece_.key_head);
    int first = key_of(next_), live = piece_.keys.end;
    if constexpr (kPaged) {
      return [=, this, &tensor](int row) {
        int page = pages_[0], place = places_[0];
#pragma unroll
        for (int step = 1; step < kSteps; ++step) {
          if (row >= step * kStep) page = pages_[step], place = places_[step];
        }
        constexpr int kAxis = kMaxBatchAxes - 1;
        i64 offset = clamp(page, 0, tensor.batch[kAxis] - 1) * tensor.batch_stride[kAxis] +
                     (place + row % kStep) * tensor.row_stride;
        return RowSource<Element>{head + offset, first + row < live};
      };
    } else {
      return strided_rows(head, tensor.row_stride, first, live);
    }
  }

  const Call& call_;
  const Divisor& page_size_;
  const Piece& piece_;
  int first_key_, thread_;
  Walk walk_;
  Block next_;
  int pages_[kSteps], places_[kSteps];
};

// A warp's attention over the slices that it has seen.
struct Attention {
  const Call& call;
  const Piece& piece;
  Scores rules;
  Fragment<false> fragment;
  Softmax softmax;
  float out[1][kOutputs];

  DEVICE Attention(const Call& call, const Piece& piece, int strip)
      : call(call), piece(piece), rules(Scores::of(call, piece.batch)), out{} {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = min(16 * strip + strip_row(r), piece.rows.count() - 1);
      fragment.row[r] = piece.rows.query(row);
      fragment.head[r] = piece.rows.head(row);
    }
    softmax.reset();
  }

  template <class Queries>
  DEVICE void add(const Queries& queries, Stage& stage, int first_key, Cover cover) {
    const Batch& batch = piece.batch;
    fragment.first_column = first_key;
    float scores[1][kScores] = {};
    multiply(scores, queries, rows_of(stage.keys));
    rules.transform(scores[0], BiasReader<false>(call, batch, piece.visibility, fragment));
    if (cover != Cover::kFull) {
      piece.visibility.visible<kScores>(call, batch, fragment, cover)
          .fill_unset(scores[0], -infinity());
    }
    float factor[2];
    if (softmax.update(scores[0], rules.unit, factor)) scale_rows(out[0], factor);
    if constexpr (kDropout) {
      kept_by_dropout<kScores>(call, batch, fragment).fill_unset(scores[0], 0);
    }
    multiply(out, from_values<Element>(scores), columns_of(stage.values));
  }
};

template <class Queries>
DEVICE auto hold_if_small(const Queries& queries) {
  if constexpr (4 * Queries::kSteps + kOutputs + kScores <= 128) {
    return hold<1>(queries);
  } else {
    return queries;
  }
}

DEVICE void attend(const Params& params, const Piece& piece, const Seat& seat, int rank) {
  const Call& call = params.call;
  const Rows& rows = piece.rows;
  Shared& shared = ptx::shared_memory<Shared>();
  Stage* ring = shared.tiles.rings[seat.crew];

  int first_key = piece.keys.begin + seat.crew * kSlice;
  BlockWalk walk(ceil_div(piece.keys.size(), kCrews * kSlice), [&](int index) {
    int key = first_key + index * (kCrews * kSlice);
    return piece.visibility.cover(call, piece.batch, rows.heads(), rows.queries,
                                  {key, key + kSlice});
  });
  Loader loader(params, piece, first_key, seat.thread, walk);
  Block queue[kStages] = {};  // the slices in the ring, oldest first
  auto refill = [&](int stage) {
#pragma unroll
    for (int i = 1; i < kStages; ++i) queue[i - 1] = queue[i];
    queue[kStages - 1] = loader.fill(ring[stage]);
  };
  // Keys come first: the sooner memory is busy, the sooner the call ends.
  refill(0);
  shared.tiles.queries.load<kThreads>(threadIdx.x, [&](int row) {
    int query = rows.query(row);
    return RowSource<Element>{piece.batch.at<const Element>(call.query, rows.head(row), query),
                              row < rows.count() && query < piece.visibility.queries};
  });
  ptx::commit_copies();
#pragma unroll 1
  for (int stage = 1; stage < kStages; ++stage) {
    refill(stage);
    ptx::commit_copies();
  }
  if (int row = threadIdx.x; row < rows.count()) {
    shared.destinations[row] = Destination::of(call, piece, row);
  }

  Attention attention(call, piece, seat.strip);
  ptx::wait_copies<kStages - 1>();
  shared.tiles.queries.round<kThreads>(threadIdx.x);
  __syncthreads();
  auto queries = hold_if_small(rows_of(shared.tiles.queries, 16 * seat.strip));

  for (int stage = 0; queue[0].exists(); stage = stage + 1 == kStages ? 0 : stage + 1) {
    ptx::wait_copies<kStages - 1>();
    ring[stage].keys.round<kCrewThreads>(seat.thread);
    ring[stage].values.round<kCrewThreads>(seat.thread);
    seat.meet_crew();
    attention.add(queries, ring[stage], loader.key_of(queue[0]), queue[0].cover);
    seat.meet_crew();
    refill(stage);
    ptx::commit_copies();
  }

  __syncthreads();  // the partial results take the tiles' place
  write_strip(shared.parts + seat.crew * rows.count() + 16 * seat.strip,
              rows.count() - 16 * seat.strip, attention.out[0], attention.softmax,
              attention.rules.unit);
  combine<kThreads, 0, kCrews, kRowLanes>(piece, shared.destinations, shared.parts,
                                          Exchange(params.partials, rank), params.tree,
                                          kDropout ? call.dropout_gain : 1, threadIdx.x);
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  static_assert(sizeof(Shared) <= kSharedBytes);
  int warp = warp_index();
  Seat seat = {warp / (kBlockQ / 16), warp % (kBlockQ / 16), int(threadIdx.x % kCrewThreads)};
  int rank = blockIdx.x;
  if constexpr (kDrawsTickets) {
    int& drawn = ptx::shared_memory<int>();
    if (warp == 0) rank = start_rank(params.tile_queue);
    if (threadIdx.x == 0) drawn = rank;
    __syncthreads();
    rank = drawn;
    __syncthreads();
  }
  params.schedule.for_each_piece(params.call, rank,
                                 [&](const Piece& piece) { attend(params, piece, seat, rank); });
}
