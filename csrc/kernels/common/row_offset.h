// What turns a row's scores into its probabilities again (Stat, in common/gradients.h).
#pragma once

#include "common/gradients.h"
#include "common/row_max.h"

namespace sdpa {

struct RowOffset {
  float offset, shift;
  bool is_shifted, is_empty;

  // `error` is what rounding took from the logsumexp. A row that saw nothing gets no weights.
  static DEVICE RowOffset of(float lse, float error) {
    bool is_empty = lse == -infinity();
    if (is_empty) lse = infinity(), error = 0;
    bool is_shifted = kHugeLogits || (!is_empty && is_far(lse, kLog2E));
    float offset = fmaf(is_shifted ? error : lse, -kLog2E, kProbabilityLift);
    if (kFullPrecision && !is_shifted) offset = fmaf(error, -kLog2E, offset);
    return {offset, is_shifted ? lse : 0, is_shifted, is_empty};
  }
};

}  // namespace sdpa
