// The score pipeline: what happens to a dot product besides being hidden. Every kernel calls
// Scores::apply, and score_gradient.h takes its derivative from the slope that it gives.
#pragma once

#include "common/visibility.h"
#include "float32/parts.h"
#include "float32/ranges.h"
#include "mods/floats.h"

namespace sdpa {

// kHugeLogits is whether a bias or a score_mod makes the logits. Any of them may then be huge, as a
// bias of -1e30 makes it.

// Whether a logit's derivative by the scaled dot product can differ from 1.
constexpr bool kHasSlope = kSoftCap || kScoreModHasSlope;

// A logit less its row's max or logsumexp. With a plain subtraction, the compiler would fuse the
// logit's last product into it in some kernels only, and a huge logit would miss its own max.
DEVICE float relative_to(float logit, float origin) { return __fsub_rn(logit, origin); }

// What Scores::apply gives for each logit, as a second output.
enum class Auxiliary {
  kSlope,      // its derivative by the scaled dot product, with kHasSlope
  kBiasSlope,  // its derivative by the bias, with kScoreModHasSlope
  kModInput,   // the score that the score_mod got
};

// Whose scores a thread has: value i is of `fragment.query(i)`, `.key(i)` and `.head[row_of(i)]`.
template <bool kTransposed, int kAlignment = 1>
struct ScoreSite {
  const Call& call;
  Batch batch;
  Fragment<kTransposed, kAlignment> fragment;
};

// Turns dot products into values whose logit is `unit` times the value. The softmax multiplies by
// `unit` for free, so a plain positive scale costs nothing here.
struct Scores {
  float scale;
  float unit;
  float cap, over_cap;

  static DEVICE float unit_of(const Call& call) {
    return kHugeLogits ? 1 : kSoftCap ? call.soft_cap : kScaleFirst ? 1 : call.fixed_scale;
  }

  // The same in powers of two.
  static DEVICE float scale_log2_of(const Call& call) {
    return kHugeLogits || (kScaleFirst && !kSoftCap) ? kLog2E : call.scale_log2;
  }

  static DEVICE Scores of(const Call& call, const Batch& batch) {
    float scale = kScaleFirst ? batch.value_or(call.scale, call.fixed_scale) : call.fixed_scale;
    return {scale, unit_of(call), call.soft_cap,
            kSoftCap ? scale * ptx::reciprocal(call.soft_cap) : 0};
  }

  // The scale, the soft cap, the bias and the score_mod, in that order. `bias(i)` gives the bias of
  // value i.
  template <Auxiliary kAuxiliary = Auxiliary::kSlope, int kCount, bool kTransposed, int kAlignment,
            class Bias>
  DEVICE void apply(float (&values)[kCount], const ScoreSite<kTransposed, kAlignment>& site,
                    Bias&& bias, float (&auxiliary)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auxiliary[i] = 1;
      if constexpr (kSoftCap) {
        values[i] = tanh(values[i] * over_cap);
        if constexpr (kAuxiliary == Auxiliary::kSlope)
          auxiliary[i] = fmaf(-values[i], values[i], 1);
      }
      if constexpr (kBias) {
        values[i] = fmaf(values[i], kSoftCap ? cap : scale, bias(i));
      } else if constexpr (kScaleFirst && !kSoftCap && !kScoreMod) {
        values[i] *= scale;
      }
    }
    if constexpr (kScoreMod) modify<kAuxiliary>(values, site, auxiliary);
  }

  template <int kCount, bool kTransposed, int kAlignment, class Bias>
  DEVICE void apply(float (&values)[kCount], const ScoreSite<kTransposed, kAlignment>& site,
                    Bias&& bias) const {
    float unused[kCount];
    apply(values, site, bias, unused);
  }

  // The hardware's tanh is good to 11 bits, which is enough only beside bf16's 8.
  static DEVICE float tanh(float x) {
    if constexpr (kSame<OutElement, bf16>) return ptx::tanh(x);
    float square = x * x;
    float series = fmaf(fmaf(fmaf(-17.f / 315, square, 2.f / 15), square, -1.f / 3), square, 1);
    float quotient = fmaf(-2, ptx::reciprocal(ptx::exp2(2 * kLog2E * x) + 1), 1);
    return square < 0.04f ? x * series : quotient;
  }

 private:
  // Without a bias, a value still lacks the scale or the cap, which the mod can fuse into a sum.
  DEVICE auto mod_input(float value) const {
    if constexpr (kBias) {
      return value;
    } else {
      return mods::Product{value, kSoftCap ? cap : scale};
    }
  }

  template <Auxiliary kAuxiliary, int kCount, bool kTransposed, int kAlignment,
            class Places = ScoreCaptures>
  DEVICE void modify(float (&values)[kCount], const ScoreSite<kTransposed, kAlignment>& scores,
                     float (&auxiliary)[kCount]) const {
    ModSite site(scores.call, scores.batch, scores.fragment);
    Captures<Places> captures = {scores.call, scores.batch};
    with_flat_blocks<kCount>(site, captures, [&](auto slot_at) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        int r = row_of(i), slot = slot_at(i);
        auto input = mod_input(values[i]);
        float slope;
        values[i] = score_logit(captures, input, site.b, site.h[r], site.q(r, slot),
                                site.kv(r, slot), slope);
        auxiliary[i] = kAuxiliary == Auxiliary::kModInput ? float(input) : auxiliary[i] * slope;
      }
    });
  }
};

// A probability times its slope. A score_mod may have no derivative where a key is hidden.
DEVICE float with_slope(float p, float slope) {
  return kScoreModHasSlope && p == 0 ? 0 : p * slope;
}

// Reads a thread's biases from global memory, never from past the live lengths.
template <bool kTransposed, int kAlignment>
class BiasReader {
 public:
  DEVICE BiasReader(const ScoreSite<kTransposed, kAlignment>& site, const Visibility& visibility)
      : BiasReader(site, visibility, site.call.bias) {}

  // `bias` is the call's, or its tangent.
  DEVICE BiasReader(const ScoreSite<kTransposed, kAlignment>& site, const Visibility& visibility,
                    const Tensor& bias)
      : fragment_(site.fragment) {
    if constexpr (kBias) {
      const auto& [call, batch, fragment] = site;
      int last_row = (kTransposed ? visibility.keys : visibility.queries) - 1;
      last_column_ = (kTransposed ? visibility.queries : visibility.keys) - 1;
      pitch_ = (kTransposed ? bias.row_stride : bias.column_stride) * sizeof(BiasElement);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int row = clamp(fragment.row[r], 0, last_row);
        rows_[r] = batch.template at<const BiasElement>(
            bias, fragment.head[r], kTransposed ? 0 : row, kTransposed ? row : 0);
      }
    }
  }

  DEVICE float operator()(int i) const {
    u32 column = clamp(fragment_.column(slot_of(i)), 0, last_column_);
    const u8* bytes = reinterpret_cast<const u8*>(rows_[row_of(i)]) + u64(column) * pitch_;
    return ptx::to_float(*reinterpret_cast<const BiasElement*>(bytes));
  }

 private:
  Fragment<kTransposed, kAlignment> fragment_;
  const BiasElement* rows_[2];
  int last_column_;
  u32 pitch_;  // in bytes, so that an address is one instruction
};

// The hash of core/dropout.py: the two must agree bit for bit.
DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// Which of a thread's probabilities dropout keeps. Kernels apply Call::dropout_gain themselves.
template <int kCount, bool kTransposed, int kAlignment>
DEVICE Bits<kCount> kept_by_dropout(const ScoreSite<kTransposed, kAlignment>& site) {
  const auto& [call, batch, fragment] = site;
  using Word = typename Bits<kCount>::Word;
  constexpr u32 kStep[2] = {0x9e3779b9, 0x85ebca6b};  // for queries, for keys
  constexpr int kRow = kTransposed, kColumn = !kTransposed;
  Bits<kCount> bits = {};
  u32 row_hash[2], column_state[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const u32* seeds = batch.template at<const u32>(call.dropout_seeds, fragment.head[r]);
    row_hash[r] = mix(__ldg(seeds + kRow) + u32(fragment.row[r]) * kStep[kRow]);
    column_state[r] = __ldg(seeds + kColumn) + u32(fragment.column(0)) * kStep[kColumn];
  }
  for_rolled<kCount / 2, 4>([&](int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      u32 kept = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32 ahead = columns_ahead(i);
        if constexpr (kAlignment == kListed)
          ahead = fragment.column(first + i) - fragment.column(0);
        u32 column_hash = mix(column_state[r] + ahead * kStep[kColumn]);
        if (mix(row_hash[r] + column_hash) >= call.dropout_threshold) kept |= 1 << i;
      }
      bits.row[r] |= Word(kept) << first;
      if constexpr (kAlignment != kListed) column_state[r] += columns_ahead(4) * kStep[kColumn];
    }
  });
  return bits;
}

// Sets a word of weights as a matmul takes them, after dropout and without its gain.
template <int kWords, int kCount>
DEVICE void pack_kept(u32 (&words)[kWords], int word, float2 weights, const Bits<kCount>& kept) {
  if (kDropout && !kept[2 * word]) weights.x = 0;
  if (kDropout && !kept[2 * word + 1]) weights.y = 0;
  pack_word(words, word, weights);
}

}  // namespace sdpa
