// The forward pass on mma.sync (FlashAttention-2). A CTA takes one tile of queries, and each warp
// kStrips strips of it.
#include "common/partial.h"
#include "common/query_tile.h"
#include "sm80/bias.h"
#include "sm80/key_tiles.h"

namespace sdpa {

constexpr int kWarpRows = Config::kBlockQ / (Config::kThreads / 32 / Config::kColumnParts);
constexpr int kStrips = kWarpRows / 16;

// It is kept in shared memory, because the main loop has no registers to spare.
struct Work : QueryTile<Config> {
  Scores scores;
  KeySource key, value;

  DEVICE Work(const Call& call, const QueryTile& tile)
      : QueryTile(tile),
        scores(Scores::of(call, batch)),
        key(KeySource::of(call.key, batch, key_head)),
        value(KeySource::of(call.value, batch, key_head)) {
    // Blocks start where the band does, unless they must lie at fixed positions.
    if (kHasLookups || Config::kStagesBias || Config::kSplitsKeys || kBatchInvariant) {
      keys.begin = keys.begin / Config::kBlockKV * Config::kBlockKV;
    }
  }

  DEVICE Span tokens(int row, int rows) const { return {query(row), query(row + rows - 1) + 1}; }
  DEVICE int first_key(int block) const { return keys.begin + block * Config::kBlockKV; }

  // The tile's rows of the queries or the bias.
  template <class T>
  DEVICE auto rows_in(const Tensor& array, int column = 0) const {
    const T* start = batch.at<T>(array, first_head, row_of(queries.begin), column);
    int live = visibility.queries - queries.begin;
    if constexpr (Config::kPack == 1) {
      return strided_rows(start, array.row_stride, 0, live);
    } else {
      return [start, &array, pack = pack, live](u32 row) {
        u32 token = pack.token(row), head = pack.head(row);
        return RowSource<T>{start + token * array.row_stride + head * array.head_stride,
                            int(token) < live};
      };
    }
  }

  DEVICE auto key_rows(const Call& call, KeySource source, int first) const {
    Span live = visibility.live_keys();
    return source.rows(first, live.end, [&call, batch = batch, first, live](int row) {
      return PageSlot::of(call, batch, first + row).row(call, live.holds(first + row));
    });
  }

  template <class Target>
  DEVICE void load_scales(const Call& call, Target& scales, int first) const {
    if (int row = threadIdx.x; row < Config::kBlockKV) {
      scales.load(call, *this, first, row, PageSlot::of(call, batch, first + row));
    }
  }
};

struct Records {
  Work tile;
};
using Shared = Config::SharedMemory<Records>;

// A warp's rows of the tile.
class Rows {
 public:
  DEVICE Rows(const Call& call) : call_(call) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) softmax_[strip].reset();
  }

  DEVICE void attend() {
    auto walk =
        walk_blocks(ceil_div(tile_.keys.size(), Config::kBlockKV), [&](int first, int last) {
          return tile_.cover(call_, {tile_.first_key(first), tile_.first_key(last + 1)});
        });
    Block block = walk.next();
    if (!block.exists()) return;
    shared_.queries.load<Config::kThreads>(threadIdx.x, tile_.rows_in<QElement>(call_.query));
    load_keys(block);
    ptx::wait_copies<0>();
    shared_.queries.round<Config::kThreads>(threadIdx.x);

    // Each barrier publishes one tile and frees the other, which then loads behind a matmul.
    do {
      await(shared_.keys);
      load_values(block);
      float values[kStrips][Config::kBlockKV / 2] = {};
      find_scores(values, rows_of(shared_.queries, row_), shared_.keys, shared_.key_scales,
                  head_scale<false>(call_, tile_));
      await(shared_.values);
      Block next = walk.next();
      if (next.exists()) load_keys(next);
      // The shuffle keeps what follows from the row from holding registers throughout.
      if (int row = uniform(row_); sees(block, row)) {
        softmax_step(values, block, row);
        add_values<QElement>(out_, values, shared_.values, shared_.value_scales, column_);
      }
      block = next;
    } while (block.exists());
  }

  DEVICE void store(const Tensor& partials) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      finish_values(out_[strip], head_scale<true>(call_, tile_));
      if (tile_.is_part()) {
        write_strip(partial_rows(partials, tile_) + row_ + 16 * strip, 16, out_[strip],
                    softmax_[strip], tile_.scores.unit, column_);
        continue;
      }
      Epilogue epilogue =
          Epilogue::of(call_, tile_, row_ + 16 * strip, softmax_[strip], tile_.scores.unit);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (epilogue.factor[r] == 0) clear_row(out_[strip], r);
        store_out(call_, epilogue.out[r], out_[strip], r, epilogue.factor[r], column_);
      }
    }
  }

 private:
  DEVICE auto bias() const { return bias_block<Config::kStagesBias>(shared_.bias); }

  DEVICE void load_keys(Block& block) {
    int first = tile_.first_key(block.index);
    shared_.keys.load<Config::kThreads>(threadIdx.x, tile_.key_rows(call_, tile_.key, first));
    if (kTokenKeyScale) tile_.load_scales(call_, *shared_.key_scales, first);
    ptx::commit_copies();
    block.cover = with_missing_pages<Config::kBlockKV>(call_, tile_, first, block.cover);
  }

  DEVICE void load_values(Block block) {
    int first = tile_.first_key(block.index);
    shared_.values.load<Config::kThreads>(threadIdx.x, tile_.key_rows(call_, tile_.value, first));
    if (kTokenValueScale) tile_.load_scales(call_, *shared_.value_scales, first);
    bias().load<Config::kThreads>(call_, first, tile_.rows_in<BiasElement>(call_.bias, first));
    ptx::commit_copies();
  }

  template <class Loaded>
  static DEVICE void await(Loaded& loaded) {
    ptx::wait_copies<0>();
    loaded.template round<Config::kThreads>(threadIdx.x);
    __syncthreads();
  }

  DEVICE bool sees(Block block, int row) const {
    if (block.cover == Cover::kFull) return tile_.query(row) < tile_.visibility.queries;
    Span seen = tile_.visibility.keys_seen_by(tile_.tokens(row, kWarpRows));
    return tile_.first_key(block.index) < seen.end && tile_.first_key(block.index + 1) > seen.begin;
  }

  // Turns a block's dot products into weights.
  template <int kCount>
  DEVICE void softmax_step(float (&values)[kStrips][kCount], Block block, int first_row) {
    const Visibility& visibility = tile_.visibility;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      int row = first_row + 16 * strip;
      auto site = [&] { return tile_.site(call_, row, tile_.first_key(block.index)); };
      tile_.scores.apply(values[strip], site(), bias().strip<kCount>(site(), visibility, row, 0));
      if (block.cover != Cover::kFull) {
        mask_scores(values[strip], visibility, site(), block.cover);
      }
      float factor[2];
      if (softmax_[strip].update(call_, values[strip], factor)) {
        scale_rows(out_[strip], factor);
      }
      if constexpr (kDropout) {
        kept_by_dropout<kCount>(site()).fill_unset(values[strip], 0);
      }
    }
  }

  Shared& shared_ = shared_memory<Shared>();
  const Work& tile_ = shared_.tile;
  const Call& call_;
  int row_ = warp_index() / Config::kColumnParts * kWarpRows;
  int column_ = warp_index() % Config::kColumnParts * Config::kOwnColumns;
  Softmax<LazyRowMax<false>> softmax_[kStrips];
  float out_[kStrips][Config::kOwnColumns / 2] = {};
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  if (kRagged && blockIdx.x >= ticket_count(call, params.schedule)) return;
  if (passes_over_all(call)) return;
  if (threadIdx.x == 0) {
    shared_memory<Shared>().tile =
        Work(call, QueryTile<Config>::at(call, params.schedule, blockIdx.x));
  }
  __syncthreads();
  const Work& tile = shared_memory<Shared>().tile;
  if (is_passed_over(call, tile.batch, tile.key_head)) return;
  Rows rows(call);
  rows.attend();
  rows.store(params.partials);
}
