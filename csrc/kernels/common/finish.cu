// The last kernel of a backward pass: it scales the float32 sums and rounds them into gradients.
#include "common/row_sums.h"

namespace sdpa {

enum class Operand { kQuery, kKey, kValue };

// Adds up so many strips of a sum, `stride` apart. The first is read straight into `values`, so
// that all its loads are in flight at once.
template <int kColumns, int kCount>
DEVICE void add_up(float (&values)[kCount], const Tensor& sum, u32 strip, u32 parts, u32 stride) {
  auto read = [&](u32 part, auto take) {
    const float* source = flat_sum_of(sum, strip + part * stride);
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 4) {
      float4 four = read_sum(source + i / 4 * kSumStep);
      take(values[i], four.x), take(values[i + 1], four.y);
      take(values[i + 2], four.z), take(values[i + 3], four.w);
    }
  };
#pragma unroll
  for (float& value : values) value = 0;
  if (parts > 0) read(0, [](float& value, float x) { value = x; });
#pragma unroll 1
  for (u32 part = 1; part < parts; ++part) read(part, [](float& value, float x) { value += x; });
}

template <Operand kOperand>
DEVICE void finish(const Params& params, const Tensor& sum, const Tensor& target) {
  constexpr bool kIsQuery = kOperand == Operand::kQuery;
  constexpr int kColumns = kOperand == Operand::kValue ? kValueDim : kHeadDim;
  using Result = typename Choice<kIsQuery, QElement, KVElement>::Type;
  if (!sum.data) return;
  const Call& call = params.call;
  int strips = kIsQuery ? sum.rows : params.key_strips;
  int heads = kIsQuery ? call.heads : call.key_heads;
  u32 parts = kIsQuery ? 1 : params.key_parts.value;
  u32 summed = kIsQuery ? strips_in(sum) : strips_in(sum) / params.key_parts;
  u32 first = u32(call.batch_size) * heads * strips - summed;
  for_each_strip<Config::kThreads>(call, strips, heads, [&](const StripItem& item) {
    u32 strip = (u32(item.batch) * heads + item.head) * strips + item.strip;
    if (strip < first) return;
    Batch batch(call, item.batch);
    int key_head = kIsQuery ? item.head / call.group : item.head;
    if (is_passed_over(call, batch, key_head)) return;
    float values[round_up(kColumns, Config::kGathered ? 16 : 8) / 2];
    if constexpr (Config::kGathered) {
      read_rows_of_sum(values, sum, batch, item.head, 16 * item.strip);
    } else {
      // Where tiles take turns, nothing has written a block that none of them sees.
      const DqTurns* turns = kIsQuery ? turns_of(params.gradients) : nullptr;
      bool is_written = !turns || turns[strip / (params.query_block / 16)].added[0] > 0;
      u32 own = (strip - first - item.strip) * parts + item.strip;
      add_up<kColumns>(values, sum, own, is_written ? parts : 0, strips);
    }

    Visibility visibility = Visibility::of(call, batch);
    int live = kIsQuery ? visibility.queries : visibility.keys;
    int origin = kIsQuery ? origin_of(call.query_lengths, live, params.query_block)
                          : origin_of(call.key_lengths, live, params.key_block);
    float gain = score_gradient_gain(call, params.gradients, batch, key_head);
    float factor = kOperand == Operand::kValue ? call.dropout_gain
                                               : without_gain(Scores::of(call, batch).scale, gain);
    factor = unscaled(factor, Vector(kOperand), call, batch, key_head);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int position = 16 * item.strip + strip_row(r);
      int token = token_at(position, origin, 16 * strips);
      if (token >= live) clear_row(values, r);
      store_row(token < target.rows ? batch.at<Result>(target, item.head, token) : nullptr, values,
                r, factor, kColumns);
      if (kIsQuery && kScaleFirst && params.gradients.d_scale.data) {
        float dot = dot_with_query(
            token < live ? batch.at<QElement>(call.query, item.head, token) : nullptr, values, r);
        if (lane_index() % 4 == 0) {
          *batch.at<float>(params.gradients.d_scale, item.head, position) = without_gain(dot, gain);
        }
      }
    }
  });
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  if (passes_over_all(params.call)) return;
  const Gradients& gradients = params.gradients;
  finish<Operand::kQuery>(params, gradients.query_sum, gradients.d_query);
  finish<Operand::kKey>(params, gradients.key_sum, gradients.d_key);
  finish<Operand::kValue>(params, gradients.value_sum, gradients.d_value);
}
