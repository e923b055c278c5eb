// The bias's gradient, after any family's backward pass.
//
// A CTA takes one tile of the bias, and adds up the gradients of all the blocks of scores that it
// broadcasts to. Each part of a tile's terms is written apart, and the caller adds them.
#include "operand_gradients/terms.h"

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

// Each thread has one column of the tile, and of its first `rows` a share, kAtOnce at a time.
template <int kAtOnce, class Visit>
DEVICE void for_own_rows(int rows, Visit visit) {
  constexpr int kDown = Config::kThreads / Config::kBlockKV;
  for_rolled<Config::kBlockQ, kAtOnce * kDown>([&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (int row = first + i * kDown + threadIdx.x % Config::kThreads / Config::kBlockKV;
          row < rows)
        visit(row);
    }
  });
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
      for_own_rows<16>(Config::kBlockQ, [&](int i) {
        int query = min(block.first_query + i, call_.queries - 1);
        tile.at<BiasElement>(tile.offset(i, bytes / 16) + bytes % 16) =
            *batch.at<BiasElement>(bias, block.head, query, key);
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
      if (thread < Config::kBlockKV)
        for_rolled<Config::kBlockQ - 1>([&](int i) { sums[0][thread] += sums[i + 1][thread]; });
      __syncthreads();
    }
    if (d_bias.columns == 1) {
      if (thread < Config::kBlockQ)
        for_rolled<Config::kBlockKV - 1>([&](int j) { sums[thread][0] += sums[thread][j + 1]; });
      __syncthreads();
    }
    auto& [batch, block] = share_.site;
    int j = thread % Config::kBlockKV;
    if (block.first_key + j >= d_bias.columns) return;
    Result* column = batch.at<Result>(d_bias, share_.part * call_.bias.heads + block.head,
                                      block.first_query, block.first_key + j);
    int rows = min(Config::kBlockQ, d_bias.rows - block.first_query);
    for_own_rows<8>(rows,
                    [&](int i) { column[i * d_bias.row_stride] = from_float<Result>(sums[i][j]); });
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
