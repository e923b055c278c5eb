// The bias's gradient, after any family's backward pass.
//
// A CTA takes one tile of the bias, and adds up the gradients of all the blocks of scores that it
// broadcasts to. Each part of a tile's terms is written apart, and the caller adds them.
#include "sm80/terms.h"

namespace sdpa {

DEVICE TiledAxes tiled_axes(const Params& params) {
  const Tensor& bias = params.d_bias;
  TiledAxes tiled = {bias.columns > 1, bias.rows > 1, params.call.bias.heads > 1, {}};
#pragma unroll
  for (int i = 0; i < kBatchAxes; ++i) tiled.batch[i] = bias.batch[i] > 1;
  return tiled;
}

using Shared = Config::SharedMemory<TermRecords>;
using Loop = TermLoop<Config, Stage>;
using Grid = Loop::Grid;
using Result = Config::Result;
constexpr int kCount = Grid::kWidth / 2;

template <class T>
DEVICE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    return T{u16(ptx::pack<T>(x, 0))};
  }
}

// Each thread has one column of the tile, and a share of its rows. It calls `write(row, read(row))`
// for each, with kAtOnce reads in flight.
template <int kAtOnce, class Read, class Write>
DEVICE void move_own_rows(Read read, Write write) {
  constexpr int kDown = Config::kThreads / Config::kBlockKV;
  constexpr int kRun = kAtOnce * kDown < Config::kBlockQ ? kAtOnce : Config::kBlockQ / kDown;
  static_assert(Config::kBlockQ % (kRun * kDown) == 0);
  int own = threadIdx.x % Config::kThreads / Config::kBlockKV;
  for_rolled<Config::kBlockQ, kRun * kDown>([&](int first) {
    decltype(read(0)) found[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) found[i] = read(first + i * kDown + own);
#pragma unroll
    for (int i = 0; i < kRun; ++i) write(first + i * kDown + own, found[i]);
  });
}

// Adds kTerms numbers, kStride apart, to the first of them.
template <int kTerms, int kStride>
DEVICE void add_up(float* terms) {
#pragma unroll
  for (int i = 1; i < kTerms; ++i) terms[0] += terms[i * kStride];
}

class BiasTile {
 public:
  DEVICE BiasTile(const Params& params) : params_(params), call_(params.call) {}

  DEVICE void run() {
    Loop(params_, tiled_axes(params_), shared_, shared_.loop.stages)
        .run([&] { load_bias(); }, [&](const Term& term, Stage& stage, Grid) { add(term, stage); });
    write();
  }

 private:
  DEVICE auto tile() const { return bias_block<true>(&shared_.loop.bias); }

  DEVICE void load_bias() {
    auto& [batch, block] = share_.site;
    const Tensor& bias = call_.bias;
    if constexpr (Config::kStagesBias) {
      auto* start = batch.at<BiasElement>(bias, block.head, 0, block.first_key);
      tile().load<Config::kThreads>(
          call_, block.first_key,
          strided_rows(start, bias.row_stride, block.first_query, call_.queries));
    } else {
      auto& tile = shared_.loop.bias;
      u32 j = threadIdx.x % Config::kBlockKV, bytes = j * sizeof(BiasElement);
      int key = min(block.first_key + int(j), call_.keys - 1);
      move_own_rows<16>(
          [&](int i) {
            int query = min(block.first_query + i, call_.queries - 1);
            return *batch.at<BiasElement>(bias, block.head, query, key);
          },
          [&](int i, BiasElement x) {
            tile.at<BiasElement>(tile.offset(i, bytes / 16) + bytes % 16) = x;
          });
    }
  }

  DEVICE void add(const Term& term, Stage& stage) {
    Derivatives<Wanted::kBias, false, Grid::kStrips, kCount> part(
        call_, term.site.batch, term.visibility, term.scores, term.site.block, stage, tile(),
        grid_.row(), grid_.column(), 1);
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums_[strip][i] += part.ds[strip][i];
    }
  }

  // Adds up the tile along the axes that the bias lacks, and writes it.
  DEVICE void write() {
    auto* sums = reinterpret_cast<float (*)[Config::kSumPitch]>(shared_.sums);
    const Tensor& d_bias = params_.d_bias;
    int thread = threadIdx.x;
    if (grid_.has_part()) {
#pragma unroll
      for (int strip = 0; strip < Grid::kStrips; ++strip) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          int key = grid_.row() + 16 * strip + strip_row(row_of(i));
          sums[grid_.column() + strip_column(slot_of(i))][key] = sums_[strip][i];
        }
      }
    }
    __syncthreads();
    if (d_bias.rows == 1) {
      if (thread < Config::kBlockKV) add_up<Config::kBlockQ, Config::kSumPitch>(&sums[0][thread]);
      __syncthreads();
    }
    if (d_bias.columns == 1) {
      if (thread < Config::kBlockQ) add_up<Config::kBlockKV, 1>(&sums[thread][0]);
      __syncthreads();
    }
    auto& [batch, block] = share_.site;
    int j = thread % Config::kBlockKV;
    if (block.first_key + j >= d_bias.columns) return;
    Result* column = batch.at<Result>(d_bias, share_.part * call_.bias.heads + block.head,
                                      block.first_query, block.first_key + j);
    int rows = min(Config::kBlockQ, d_bias.rows - block.first_query);
    move_own_rows<8>([&](int i) { return from_float<Result>(sums[i][j]); },
                     [&](int i, Result x) {
                       if (i < rows) column[i * d_bias.row_stride] = x;
                     });
  }

  Shared& shared_ = shared_memory<Shared>();
  const Params& params_;
  const Call& call_;
  const Share& share_ = shared_.share;
  Grid grid_{u32(warp_index())};
  Grid::Part sums_ = {};
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  sdpa::BiasTile(params).run();
}
