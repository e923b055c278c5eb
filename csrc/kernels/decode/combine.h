// Joins the parts of a tile's keys into its output and logsumexp, within the launch that made them.
//
// The blocks of a tile form a tree whose root has the last part. A block takes its children's
// partial results through global memory, and waits only for blocks with lower ranks. Those have
// started or have room to start. The order of every sum is fixed, so each run gives the same bits.
//
// Nothing hides the time that this takes, so it is written for a short chain of instructions.
#pragma once

#include "common/softmax.h"
#include "decode/schedule.h"
#include "ptx/barrier.h"

namespace sdpa {

// One row's attention over some keys, not yet normalised. A partial result is a tile's rows.
struct alignas(16) PartialRow {
  float values[kValueDim];
  float2 stats;     // the logit of Softmax's peak, and its sum
  float unused[6];  // spreads the rows of a fragment over the banks
};

// Puts a warp's strip of 16 rows in a partial result, as far as the tile has rows.
template <int kCount>
DEVICE void write_strip(PartialRow* strip, int rows, const float (&values)[kCount],
                        const Softmax& softmax, float unit) {
  float sums[2] = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (strip_row(r) >= rows) continue;
    PartialRow& row = strip[strip_row(r)];
    store_row(row.values, values, r, 1, kValueDim);
    if (lane_index() % 4 == 0) row.stats = make_float2(softmax.peak_logit(r, unit), sums[r]);
  }
}

// All that finishing a row needs, worked out while the first keys are on their way.
struct alignas(16) Destination {
  Element* out;
  float* lse;
  float* lse_error;
  float sink;
  bool is_live;

  static DEVICE Destination of(const Call& call, const Piece& piece, int row) {
    const Batch& batch = piece.batch;
    int query = piece.rows.query(row), head = piece.rows.head(row);
    bool is_live = query < piece.visibility.queries;
    return {batch.at<Element>(call.out, head, query), batch.at<float>(call.lse, head, query),
            call.lse_error.data ? batch.at<float>(call.lse_error, head, query) : nullptr,
            is_live ? sink_of(call, batch, head) : -infinity(), is_live};
  }
};

// A lane's columns of a row that kLanes lanes merge.
template <int kLanes>
class MergedRow {
 public:
  static constexpr int kFours = ceil_div(kValueDim, 4 * kLanes);

  // Adds the first `count` of kMost rows, `stride` apart.
  template <int kMost>
  DEVICE void absorb(const PartialRow* rows, int stride, int count) {
    float2 stats[kMost];
    float highest = peak_;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      stats[i] = i < count ? rows[i * stride].stats : make_float2(-infinity(), 0);
      highest = fmaxf(highest, stats[i].x);
    }
    float origin = highest == -infinity() ? 0 : highest;
    float kept = ptx::exp2((peak_ - origin) * kLog2E);
    peak_ = highest;
    sum_ *= kept;
    for_each_four([&](float4& own, int) { own = times(own, kept); });
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      float weight = ptx::exp2((stats[i].x - origin) * kLog2E);
      sum_ = fmaf(weight, stats[i].y, sum_);
      for_each_four([&](float4& own, int column) {
        float4 x = {};
        if (i < count) x = *reinterpret_cast<const float4*>(rows[i * stride].values + column);
        own = make_float4(fmaf(weight, x.x, own.x), fmaf(weight, x.y, own.y),
                          fmaf(weight, x.z, own.z), fmaf(weight, x.w, own.w));
      });
    }
  }

  DEVICE void write(PartialRow& row) {
    for_each_four(
        [&](float4& x, int column) { *reinterpret_cast<float4*>(row.values + column) = x; });
    if (lane() == 0) row.stats = make_float2(peak_, sum_);
  }

  // `gain` multiplies the output.
  DEVICE void finish(const Destination& to, float gain) {
    RowTotal total = total_of(peak_, to.is_live ? sum_ : 0, to.sink);
    for_each_four([&](float4& x, int column) {
      // A row that saw nothing is zero, whatever the values that it passed over held.
      store(to.out + column, total.factor == 0 ? float4{} : times(x, total.factor * gain));
    });
    if (lane() == 0) *to.lse = total.lse;
    if (to.lse_error && lane() == 0) *to.lse_error = total.lse_error;
  }

 private:
  static DEVICE int lane() { return threadIdx.x % kLanes; }

  static DEVICE float4 times(float4 x, float y) {
    return make_float4(x.x * y, x.y * y, x.z * y, x.w * y);
  }

  template <class T>
  static DEVICE void store(T* target, float4 x) {
    if constexpr (kSame<T, float>) {
      *reinterpret_cast<float4*>(target) = x;
    } else {
      *reinterpret_cast<uint2*>(target) =
          make_uint2(ptx::pack<T>(x.x, x.y), ptx::pack<T>(x.z, x.w));
    }
  }

  template <class Visit>
  DEVICE void for_each_four(Visit&& visit) {
#pragma unroll
    for (int j = 0; j < kFours; ++j) {
      int column = 4 * (j * kLanes + lane());
      if (4 * (j + 1) * kLanes <= kValueDim || column < kValueDim) visit(values_[j], column);
    }
  }

  float peak_ = -infinity(), sum_ = 0;
  float4 values_[kFours] = {};
};

// The way partial results pass between blocks: a record of scratch for each block of the launch.
//
// Scratch starts as garbage, and clearing it would cost a launch. So a ready result is marked by a
// value that garbage does not hold, and its reader wipes the mark.
class Exchange {
 public:
  DEVICE Exchange(const Tensor& scratch, int rank) : scratch_(scratch), rank_(rank) {}

  DEVICE PartialRow* own_result() const { return result_of(rank_); }

  // One thread calls it, after a barrier with all that wrote the result.
  DEVICE void hand_on() const { ptx::store_release(flag_of(rank_), kReady); }

  // Copies the results of the `count` blocks before this one that lie `stride` apart. They are
  // dealt out to kWarps warps, which start each copy as soon as they can.
  template <int kWarps>
  DEVICE void fetch(PartialRow* target, int rows, int count, int stride, int warp) const {
    auto child_of = [&](int lane) { return warp + kWarps * lane; };
    auto block_of = [&](int lane) { return rank_ - (child_of(lane) + 1) * stride; };
    bool is_awaited = child_of(lane_index()) < count;
    spin_until([&] {
      u64* flag = flag_of(block_of(lane_index()));
      bool is_ready = is_awaited && ptx::load_acquire(flag) == kReady;
      if (is_ready) *flag = 0, is_awaited = false;
      __syncwarp();
      for (u32 ready = __ballot_sync(kAllLanes, is_ready); ready; ready &= ready - 1) {
        int lane = __ffs(ready) - 1;
        const u8* source = reinterpret_cast<const u8*>(result_of(block_of(lane)));
        u32 address = ptx::shared_address(target + child_of(lane) * rows);
#pragma unroll 1
        for (int i = 16 * lane_index(); i < rows * int(sizeof(PartialRow)); i += 4 * 512) {
#pragma unroll
          for (int j = 0; j < 4 * 512; j += 512) {
            if (i + j < rows * int(sizeof(PartialRow))) {
              ptx::copy_async(address + i + j, source + i + j, true);
            }
          }
        }
      }
      return !agreed(is_awaited);
    });
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  static constexpr u64 kReady = 0xc6a4e1d35b7f2908;
  static constexpr int kFlagBytes = 128;

  DEVICE u64* flag_of(int block) const {
    return reinterpret_cast<u64*>(static_cast<u8*>(scratch_.data) + block * scratch_.row_stride);
  }

  DEVICE PartialRow* result_of(int block) const {
    return reinterpret_cast<PartialRow*>(flag_of(block) + kFlagBytes / sizeof(u64));
  }

  const Tensor& scratch_;
  int rank_;
};

// The shape of the tree. The blocks of neighbouring parts lie `stride` apart.
struct Tree {
  u32 stride;
  Divisor fan_in;
};

// Finishes a piece from the kOwn partial results that the callers have just written in `parts`:
// shared memory with room for `fan_in` - 1 more. kWorkers threads call it, in whole warps that meet
// at the named barrier kBarrier; `fan_in` is at most kWorkers. kLanes of them share a row.
template <int kWorkers, int kBarrier, int kOwn, int kLanes>
DEVICE void combine(const Piece& piece, const Destination* destinations, PartialRow* parts,
                    const Exchange& exchange, const Tree& tree, float gain, int worker) {
  constexpr int kAtOnce = MergedRow<kLanes>::kFours <= 2 ? 8 : 2;
  int rows = piece.rows.count();
  bool is_root = piece.split.after == 0;
  // On each level of the tree: the parts that are left, and the blocks between them.
  u32 before = piece.split.before, after = piece.split.after, stride = tree.stride;
  auto is_parent = [&] { return before > 0 && after % tree.fan_in == 0; };
  for (int own = kOwn;; own = 1, stride *= tree.fan_in.value) {
    int children = is_parent() ? min(before, tree.fan_in.value - 1) : 0;
    before = children ? before / tree.fan_in : 0, after = after / tree.fan_in;
    bool goes_on = is_parent();
    PartialRow* theirs = parts + kOwn * rows;
    if (children) exchange.fetch<kWorkers / 32>(theirs, rows, children, stride, worker / 32);
    ptx::barrier_sync(kBarrier, kWorkers);

#pragma unroll 1
    for (int first = worker / 32 * (32 / kLanes); first < rows; first += kWorkers / kLanes) {
      int row = min(first + lane_index() / kLanes, rows - 1);
      MergedRow<kLanes> merged;
      merged.template absorb<kOwn>(parts + row, rows, own);
#pragma unroll 1
      for (int i = 0; i < children; i += kAtOnce) {
        merged.template absorb<kAtOnce>(theirs + i * rows + row, rows, children - i);
      }
      __syncwarp();  // the row may be written in place
      if (first + lane_index() / kLanes >= rows) continue;
      if (is_root && !goes_on) {
        merged.finish(destinations[row], gain);
      } else {
        merged.write((goes_on ? parts : exchange.own_result())[row]);
      }
    }
    ptx::barrier_sync(kBarrier, kWorkers);
    if (!goes_on) break;
  }
  if (!is_root && worker == 0) exchange.hand_on();
}

}  // namespace sdpa
