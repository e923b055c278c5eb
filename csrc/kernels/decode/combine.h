// Joins the parts of a tile's keys into its output and logsumexp, within the launch that made them.
//
// The blocks of a tile form a tree whose root has the last part. A block takes its children's
// partial results through global memory, and waits only for blocks with lower indices, which start
// no later than it does. The order of every sum is fixed, so each run gives the same bits.
#pragma once

#include "common/softmax.h"
#include "decode/schedule.h"
#include "ptx/barrier.h"

namespace sdpa {

// One row's attention over some keys, not yet normalised. A partial result is a tile's rows.
struct alignas(16) PartialRow {
  float values[kValueDim];
  float peak, sum;  // as in Softmax
  float weight;     // while merging: this row's share
  float factor;     // while merging: what normalises the merged row
  float unused[4];  // spreads the rows of a fragment over the banks
};

// Puts a warp's strip of 16 rows in a partial result, as far as the tile has rows.
template <int kCount>
DEVICE void write_strip(PartialRow* strip, int rows, const float (&values)[kCount],
                        const Softmax& softmax) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float sum = quad_sum(softmax.sum[r]);
    if (strip_row(r) >= rows) continue;
    PartialRow& row = strip[strip_row(r)];
    store_row(row.values, values, r, 1, kValueDim);
    if (lane_index() % 4 == 0) row.peak = softmax.peak[r], row.sum = sum;
  }
}

// Used by kWorkers threads, in whole warps, which meet at the named barrier kBarrier.
template <int kWorkers, int kBarrier>
class Combiner {
 public:
  // `scratch` has a row for each block of the launch, and `stride` blocks lie between one part and
  // the next. `parts` is shared memory with room for `fan_in` - 1 partial results beyond the
  // block's own; `fan_in` is at most kWorkers. A logit is `unit` times a peak.
  DEVICE Combiner(const Call& call, const Piece& piece, const Tensor& scratch, int stride,
                  PartialRow* parts, int fan_in, float unit, int worker)
      : call_(call),
        piece_(piece),
        scratch_(scratch),
        stride_(stride),
        parts_(parts),
        rows_(piece.rows.count()),
        fan_in_(fan_in),
        unit_(unit),
        worker_(worker) {}

  // Starts from the `count` partial results that these threads have just written in `parts`.
  DEVICE void run(int count) {
    // On each level of the tree, the parts that are left and the blocks between them.
    u32 before = piece_.split.before, after = piece_.split.after;
    for (int stride = stride_;; stride *= fan_in_, count = 1) {
      bool is_parent = before > 0 && after % fan_in_ == 0;
      if (is_parent) {
        int children = min(before, fan_in_ - 1);
        fetch(parts_ + count * rows_, children, stride);
        count += children;
        before /= fan_in_, after /= fan_in_;
      }
      bool goes_on = is_parent && before > 0 && after % fan_in_ == 0;
      Goal goal = goes_on ? Goal::kKeep : piece_.split.after ? Goal::kHandOn : Goal::kOutput;
      meet();
      weigh(count, goal);
      meet();
      merge(count, goal);
      meet();
      if (goal == Goal::kHandOn && worker_ == 0) ptx::store_release(flag_of(blockIdx.x), kReady);
      if (!goes_on) return;
    }
  }

 private:
  enum class Goal { kKeep, kHandOn, kOutput };

  // Scratch starts as garbage, and clearing it would cost a launch. So a ready result is marked by
  // a value that garbage does not hold, and its reader wipes the mark.
  static constexpr u64 kReady = 0xc6a4e1d35b7f2908;
  static constexpr int kFlagBytes = 128;
  static constexpr int kQuads = kValueDim / 4;

  static DEVICE void meet() { ptx::barrier_sync(kBarrier, kWorkers); }

  DEVICE u64* flag_of(int block) const {
    return reinterpret_cast<u64*>(static_cast<u8*>(scratch_.data) + block * scratch_.row_stride);
  }

  DEVICE PartialRow* result_of(int block) const {
    return reinterpret_cast<PartialRow*>(flag_of(block) + kFlagBytes / sizeof(u64));
  }

  // The children are dealt out to the warps. A warp's lanes wait for one each.
  DEVICE void fetch(PartialRow* target, int children, int stride) const {
    constexpr int kWarps = kWorkers / 32;
    int warp = worker_ / 32;
    auto block_of = [&](int child) { return int(blockIdx.x) - (child + 1) * stride; };
    if (int child = warp + kWarps * lane_index(); child < children) {
      u64* flag = flag_of(block_of(child));
      while (ptx::load_acquire(flag) != kReady) {
      }
      *flag = 0;
    }
    __syncwarp();
    for (int child = warp; child < children; child += kWarps) {
      const u8* source = reinterpret_cast<const u8*>(result_of(block_of(child)));
      u32 address = ptx::shared_address(target + child * rows_);
      for (int i = 16 * lane_index(); i < rows_ * int(sizeof(PartialRow)); i += 16 * 32) {
        ptx::copy_async(address + i, source + i, true);
      }
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

  // Gives every partial row its weight, and writes the merged rows' statistics.
  DEVICE void weigh(int count, Goal goal) const {
    for (int row = worker_; row < rows_; row += kWorkers) {
      PartialRow* first = parts_ + row;
      int query = piece_.rows.query(row), head = piece_.rows.head(row);
      float sink = sink_of(call_, piece_.batch, head);
      float peak = -infinity(), sum = 0;
#pragma unroll 4
      for (int i = 0; i < count; ++i) peak = fmaxf(peak, first[i * rows_].peak);
      float origin = peak == -infinity() ? 0 : peak;
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        PartialRow& part = first[i * rows_];
        part.weight = ptx::exp2((part.peak - origin) * (unit_ * kLog2E));
        sum = fmaf(part.weight, part.sum, sum);
      }
      if (goal == Goal::kOutput) {
        bool is_live = query < piece_.visibility.queries;
        RowTotal total = total_of(peak * unit_, is_live ? sum : 0, is_live ? sink : -infinity());
        store_lse(call_, piece_.batch, head, query, total);
        first->factor = total.factor * (kDropout ? call_.dropout_gain : 1);
      } else {
        PartialRow& merged = goal == Goal::kKeep ? *first : result_of(blockIdx.x)[row];
        merged.peak = peak, merged.sum = sum;
      }
    }
  }

  DEVICE void merge(int count, Goal goal) const {
    for (int item = worker_; item < rows_ * kQuads; item += kWorkers) {
      int row = item / kQuads, column = item % kQuads * 4;
      PartialRow* first = parts_ + row;
      float4 merged = make_float4(0, 0, 0, 0);
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const PartialRow& part = first[i * rows_];
        float4 four = *reinterpret_cast<const float4*>(part.values + column);
        merged =
            make_float4(fmaf(part.weight, four.x, merged.x), fmaf(part.weight, four.y, merged.y),
                        fmaf(part.weight, four.z, merged.z), fmaf(part.weight, four.w, merged.w));
      }
      if (goal == Goal::kOutput) {
        store(piece_.batch.at<Element>(call_.out, piece_.rows.head(row), piece_.rows.query(row)) +
                  column,
              merged, first->factor);
      } else {
        PartialRow& target = goal == Goal::kKeep ? *first : result_of(blockIdx.x)[row];
        *reinterpret_cast<float4*>(target.values + column) = merged;
      }
    }
  }

  // A row that saw nothing is zero, whatever the values that it passed over held.
  template <class T>
  static DEVICE void store(T* target, float4 x, float factor) {
    x = factor == 0 ? make_float4(0, 0, 0, 0)
                    : make_float4(x.x * factor, x.y * factor, x.z * factor, x.w * factor);
    if constexpr (kSame<T, float>) {
      *reinterpret_cast<float4*>(target) = x;
    } else {
      *reinterpret_cast<uint2*>(target) =
          make_uint2(ptx::pack<T>(x.x, x.y), ptx::pack<T>(x.z, x.w));
    }
  }

  const Call& call_;
  const Piece& piece_;
  const Tensor& scratch_;
  int stride_;
  PartialRow* parts_;
  int rows_;
  u32 fan_in_;
  float unit_;
  int worker_;
};

}  // namespace sdpa
