// The partial results of a sequence's shared prefixes (prefix/plan.h), as the decode kernel adds
// them to those of its own keys.
#pragma once

#include "common/partial.h"
#include "decode/schedule.h"

namespace sdpa {

// Where an item's parts lie. It is in shared memory, since the main loop has no registers for it.
struct PrefixParts {
  int count;
  int first_rows[kMostPrefixParts];  // of the item, in each part

  // The CTAs of the launch that planned them had no way to tell when all had seen its mark.
  static DEVICE void wipe_mark(const auto& params) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *PrefixPlan(params).mark() = 0;
  }

  // The CTA's kThreads threads call it.
  template <int kThreads>
  DEVICE void fetch(const auto& params, const SplitItem& item) {
    if (threadIdx.x == 0) count = item.parts.size();
#pragma unroll 1
    for (int i = ptx::opaque(threadIdx.x); i < item.parts.size(); i += kThreads) {
      const auto& layout = params.prefix_layout;
      first_rows[i] = PrefixPlan(params).part_rows(item.batch.index[0])[item.parts.begin + i] +
                      item.key_head * (layout.most_rows - params.call.group) + item.first_head +
                      item.queries.begin * layout.token_rows.value;
    }
  }

  template <class Merged>
  DEVICE void add_to(Merged& merged, const auto& params, int row) const {
    if (count == 0) return;
    const PartialRow* rows = static_cast<const PartialRow*>(params.prefix_parts.data);
    LaunchPack pack = {params.schedule.pack};
    int own = pack.token(row) * params.prefix_layout.token_rows.value + pack.head(row);
    merged.template absorb_each<(Merged::kFours <= 4 ? 4 : 1)>(
        [&](int i) { return rows + row_in_strips(first_rows[i] + own); }, count);
  }
};

}  // namespace sdpa
