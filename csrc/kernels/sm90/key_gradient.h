// The end of a tile in the kernels that find dK and dV.
#pragma once

#include "common/score_gradient.h"
#include "sm90/key_walk.h"

namespace sdpa {

template <bool kOfKeys, int kBlockKV>
DEVICE float key_gradient_factor(const Call& call, const KeyTile<kBlockKV>& tile) {
  Batch batch(call, tile.batch);
  float factor =
      kOfKeys ? without_gain(Scores::of(call, batch).scale, tile.gain) : call.dropout_gain;
  return unscaled(factor, kOfKeys ? kVectorK : kVectorV, call, batch, tile.key_head);
}

DEVICE bool is_split(const auto& tile) { return warp_any(tile.sum_tile >= 0); }

// Adds the dK or dV of a warp whose keys start at `strip` to the sum of a split tile.
template <bool kOfKeys, int kBlockKV, int kCount>
DEVICE void add_key_gradient(const auto& params, const KeyTile<kBlockKV>& tile, int strip,
                             const float (&values)[kCount]) {
  const Tensor& sum = kOfKeys ? params.gradients.key_sum : params.gradients.value_sum;
  float* target = flat_sum_of(sum, tile.sum_tile * (kBlockKV / 16) + strip / 16);
#pragma unroll
  for (int j = 0; j < (kOfKeys ? kHeadDim : kValueDim) / 8; ++j) {
    ptx::add_floats(target + j * kSumStep, values + 4 * j);
  }
}

// Writes that of a whole tile, from column kFirst on.
template <bool kOfKeys, int kFirst = 0, int kBlockKV, int kCount>
DEVICE void store_key_gradient(const auto& params, const KeyTile<kBlockKV>& tile, int strip,
                               const float (&values)[kCount]) {
  constexpr int kColumns = (kOfKeys ? kHeadDim : kValueDim) - kFirst;
  const Call& call = params.call;
  const auto& gradients = params.gradients;
  Batch batch(call, tile.batch);
  float factor = key_gradient_factor<kOfKeys>(call, tile);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int key =
        token_at(tile.position + strip + strip_row(r), tile.origin, round_up(call.keys, kBlockKV));
    KVElement* row =
        batch.at<KVElement>(kOfKeys ? gradients.d_key : gradients.d_value, tile.key_head, key);
    store_row(key < call.keys ? row + kFirst : nullptr, values, r, factor, kColumns);
  }
}

template <int kColumns, int kBlockKV>
DEVICE void clear_keys(const Call& call, const Tensor& gradient, const KeyTile<kBlockKV>& tile) {
  constexpr int kChunks = kColumns * sizeof(KVElement) / 16;
  KVElement* head = Batch(call, tile.batch).at<KVElement>(gradient, tile.key_head);
#pragma unroll 1
  for (int i = lane_index(); i < kBlockKV * kChunks; i += 32) {
    int key = token_at(tile.position + i / kChunks, tile.origin, round_up(call.keys, kBlockKV));
    if (key < call.keys) {
      reinterpret_cast<uint4*>(head + key * gradient.row_stride)[i % kChunks] =
          make_uint4(0, 0, 0, 0);
    }
  }
}

// For a tile that nothing sees, which never reaches the consumers. One warp calls it.
template <bool kWithDk, bool kWithDv>
DEVICE void store_empty_keys(const auto& params, const auto& tile) {
  if (is_split(tile)) return;
  if constexpr (kWithDk) clear_keys<kHeadDim>(params.call, params.gradients.d_key, tile);
  if constexpr (kWithDv) clear_keys<kValueDim>(params.call, params.gradients.d_value, tile);
}

}  // namespace sdpa
