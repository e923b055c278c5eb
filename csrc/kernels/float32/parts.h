// A float as the sum of kFloatParts 16-bit values, the largest first.
#pragma once

#include "common/basics.h"

namespace sdpa {

// What the low one of two float16 parts is multiplied by, so that it has the high one's range.
constexpr float kLowPartGain = kSame<MatmulElement, f16> ? 0x1p11f : 1;

// Gives the word of a pair's next part, and leaves the rest in the pair.
DEVICE u32 take_part(float2& pair) {
  u32 word = ptx::pack<MatmulElement>(pair.x, pair.y);
  float2 taken = unpack<MatmulElement>(word);
  pair = make_float2((pair.x - taken.x) * kLowPartGain, (pair.y - taken.y) * kLowPartGain);
  return word;
}

// Sets a word of a left operand in registers. The words of one part are together.
template <int kWords>
DEVICE void pack_word(u32 (&words)[kWords], int word, float2 pair) {
#pragma unroll
  for (int part = 0; part < kFloatParts; ++part) {
    words[part * kWords / kFloatParts + word] = take_part(pair);
  }
}

template <int kWords, int kCount>
DEVICE void pack_words(u32 (&words)[kWords], const float (&values)[kCount]) {
  static_assert(2 * kWords == kFloatParts * kCount);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) pack_word(words, i / 2, {values[i], values[i + 1]});
}

}  // namespace sdpa
