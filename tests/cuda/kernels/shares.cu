// Walks the split kernel's schedule, and records each block's keys and pieces in place of
// attending.
#include "decode/combine.h"

namespace sdpa {

struct Params {
  Tensor shares, tile_queue;
  Call call;
  Schedule schedule;
  Divisor page_size;
  Tree tree;
};

}  // namespace sdpa

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  int keys = 0, pieces = 0;
  params.schedule.for_each_piece(params.call, blockIdx.x, [&](const sdpa::Piece& piece) {
    keys += piece.keys.size();
    ++pieces;
  });
  int* record = static_cast<int*>(params.shares.data) + 2 * blockIdx.x;
  if (threadIdx.x == 0) record[0] = keys, record[1] = pieces;
}
