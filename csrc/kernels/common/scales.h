// The scales of eight-bit keys and values: one for a head, for a token, or for each block of a
// token's columns.
#pragma once

#include "common/key_source.h"

namespace sdpa {

// A power of two, as its biased exponent: float8_e8m0fnu.
struct Exponent {
  u8 bits;
};

DEVICE float scale_value(float scale) { return scale; }

// The least is subnormal, and counts as 0. The greatest is NaN, which infinity times 0 gives.
DEVICE float scale_value(Exponent scale) {
  float power = __uint_as_float(u32(scale.bits) << 23);
  return fmaf(power, 0, power);
}

template <bool kOfValues>
struct ScaleFormat {
  static constexpr bool kExists = kOfValues ? kValueScale : kKeyScale;
  // Of a block, in whole chunks of 16 bytes. It is 0 where a vector has one float32.
  static constexpr int kColumns = kOfValues ? kValueScaleColumns : kKeyScaleColumns;
  static constexpr int kBlocks =
      kColumns ? ceil_div(kOfValues ? kValueDim : kHeadDim, kColumns) : 1;
  using Element = typename Choice<(kOfValues ? kValueScaleIsExponent : kKeyScaleIsExponent),
                                  Exponent, float>::Type;

  static DEVICE const Tensor& array(const Call& call) {
    return kOfValues ? call.value_scale : call.key_scale;
  }

  // A column of padding counts as the last block's.
  static DEVICE int block_of(u32 column) {
    return kBlocks > 1 ? min(int(column / max(kColumns, 1)), kBlocks - 1) : 0;
  }

  static DEVICE const Element* of_key(const Call& call, const Batch& batch, int key_head,
                                      PageSlot slot) {
    return batch.at<const Element>(array(call), key_head, slot.place) +
           slot.entry * array(call).batch_stride[kPageAxis];
  }

  // `row` is PageSlot::row. A key that is not read has the scale 1.
  static DEVICE float read(const Call& call, const Batch& batch, int key_head, u32 row,
                           int column = 0) {
    if (!kExists || row == kNoRow) return 1;
    return scale_value(
        of_key(call, batch, key_head, PageSlot::of_row(call, row))[block_of(column)]);
  }
};

}  // namespace sdpa
