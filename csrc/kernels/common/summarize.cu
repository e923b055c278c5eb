// Runs before a pass that has segment ids or a mask, and writes what common/summary.h describes.
// It also packs the mask into bits, along queries if kTransposed and else along keys.
#include "common/call.h"
#include "common/summary.h"

namespace sdpa {

// The batch entry that a flat index over the tensor's own batch axes names.
DEVICE Batch own_batch(const Call& call, const Tensor& tensor, i64 flat) {
  Batch batch(call, 0);
#pragma unroll
  for (int axis = kBatchAxes - 1; axis >= 0; --axis) {
    batch.index[axis] = flat % tensor.batch[axis];
    flat /= tensor.batch[axis];
  }
  return batch;
}

DEVICE i64 cells_in(const Tensor& summary) {
  i64 cells = i64(summary.heads) * summary.rows;
#pragma unroll
  for (int axis = 0; axis < kBatchAxes; ++axis) cells *= summary.batch[axis];
  return cells;
}

DEVICE void summarize_ids(const Call& call, const Tensor& ids, const Tensor& summary, i64 item) {
  Batch batch = own_batch(call, summary, item / summary.rows);
  int cell = item % summary.rows;
  int coarse = kLongSegments ? cell - ceil_div(ids.rows, kSegmentCell) : -1;
  auto id_in = [&](int fine) {
    int id = *batch.at<const int>(ids, 0, min(fine * kSegmentCell + lane_index(), ids.rows - 1));
    return IdSet{id, id, u64(1) << (id & 63)};
  };
  IdSet own = id_in(coarse < 0 ? cell : coarse * kSegmentCell);
  if (coarse >= 0) {
#pragma unroll
    for (int i = 1; i < kSegmentCell; ++i) own.add(id_in(coarse * kSegmentCell + i));
  }
  IdSet set = {__reduce_min_sync(kAllLanes, own.least), __reduce_max_sync(kAllLanes, own.greatest),
               u64(__reduce_or_sync(kAllLanes, u32(own.residues >> 32))) << 32 |
                   __reduce_or_sync(kAllLanes, u32(own.residues))};
  if (lane_index() == 0) *reinterpret_cast<IdSet*>(batch.at<int>(summary, 0, cell)) = set;
}

// Positions past an axis repeat its last one, which is also how an axis of size 1 broadcasts.
DEVICE void summarize_mask(const Call& call, const Tensor& mask, i64 item) {
  const Tensor& summary = call.mask_summary;
  const Tensor& bits = call.mask_bits;
  int j = item % summary.columns;
  item /= summary.columns;
  int i = item % summary.rows;
  item /= summary.rows;
  int head = item % summary.heads;
  Batch batch = own_batch(call, summary, item / summary.heads);

  u8 found = 0;
  for_rolled<kMaskCell, 32>([&](int down) {
    int first_query = i * kMaskCell + down;
#pragma unroll
    for (int first_key = j * kMaskCell; first_key < (j + 1) * kMaskCell; first_key += 32) {
      const u8* column =
          batch.at<const u8>(mask, head, 0, min(first_key + lane_index(), mask.columns - 1));
      u32 word = 0;
#pragma unroll
      for (int k = 0; k < 32; ++k) {
        word |= u32(__ldg(column + min(first_query + k, mask.rows - 1) * mask.row_stride) != 0)
                << k;
      }
      found |= (word != 0 ? kSomeVisible : 0) | (~word != 0 ? kSomeHidden : 0);
      if constexpr (!Config::kTransposed) {
        u32 along_queries = word;
#pragma unroll
        for (int k = 0; k < 32; ++k) {
          u32 along_keys = __ballot_sync(kAllLanes, along_queries >> k & 1);
          if (k == lane_index()) word = along_keys;
        }
      }
      int row = (Config::kTransposed ? first_key : first_query) + lane_index();
      int place = (Config::kTransposed ? first_query : first_key) / 32;
      if (row < bits.rows && place < bits.columns) *batch.at<u32>(bits, head, row, place) = word;
    }
  });
  found = __reduce_or_sync(kAllLanes, u32(found));
  if (lane_index() == 0) *batch.at<u8>(summary, head, i, j) = found;
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  i64 first = blockIdx.x * (Config::kThreads / 32) + warp_index();
  i64 warps = gridDim.x * (Config::kThreads / 32);
  if constexpr (kSegments) {
    i64 for_queries = cells_in(call.query_summary);
    for (i64 item = first; item < for_queries + cells_in(call.key_summary); item += warps) {
      if (item < for_queries) {
        summarize_ids(call, call.query_segments, call.query_summary, item);
      } else {
        summarize_ids(call, call.key_segments, call.key_summary, item - for_queries);
      }
    }
  }
  if constexpr (kMask) {
    i64 cells = cells_in(call.mask_summary) * call.mask_summary.columns;
    for (i64 item = first; item < cells; item += warps) summarize_mask(call, call.mask, item);
  }
}
