// Joins the parts that by_key.cu found for each row, in the order of its list.
#include "common/partial.h"
#include "common/work_item.h"
#include "sparse/parts.h"

namespace sdpa {

constexpr int kEntryRows = kSelectionRows * Config::kPack;

// One row's parts, as MergedRow takes them.
struct RowParts {
  Parts parts;
  u32 first;

  DEVICE RowSums sums(int i) const { return parts.sums_of(first + i * kEntryRows); }
  DEVICE float max_logit(int i) const { return parts.max_logit_of(first + i * kEntryRows); }
  static DEVICE float factor(RowSums sums) { return sums.sum; }

  template <class T = PartElement>
  DEVICE float4 four(int i, int column, RowSums sums) const {
    const T* values = parts.values_of(first + i * kEntryRows) + column;
    if (sums.sum == 0) return {};
    if constexpr (kSame<T, float>) {
      return __ldcs(reinterpret_cast<const float4*>(values));
    } else {
      uint2 words = __ldcs(reinterpret_cast<const uint2*>(values));
      float2 low = unpack<T>(words.x), high = unpack<T>(words.y);
      return make_float4(low.x, low.y, high.x, high.y);
    }
  }
};

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  const auto& inverted = params.inverted;
  // Backwards, since the last parts may still be in L2.
  int nth = blockIdx.x * (Config::kThreads / Config::kRowLanes) + threadIdx.x / Config::kRowLanes;
  int row = int(inverted.end_row / inverted.slots) - 1 - nth;
  if (row < int(inverted.first_row / inverted.slots)) return;
  u32 pack = u32(row) / kEntryRows, within = u32(row) % kEntryRows;
  u32 list = pack / inverted.packs, batch_head = list / inverted.lists;
  int query = list % inverted.lists * kSelectionRows + within / Config::kPack;
  int key_head = batch_head % inverted.key_heads;
  int head = key_head * call.group + pack % inverted.packs * Config::kPack + within % Config::kPack;
  if (query >= call.queries) return;

  MergedRow<Config::kRowLanes> merged;
  int slots = inverted.slots.value;
  for (int slot = 0; slot < slots; slot += Config::kPartsAtOnce) {
    RowParts parts = {Parts(params), (pack * slots + slot) * kEntryRows + within};
    merged.absorb<Config::kPartsAtOnce>(parts, slots - slot);
  }
  auto item = WorkItem<FixedPack<1, 1>>::whole(call, batch_head / inverted.key_heads,
                                               {query, query + 1}, head, key_head, {});
  merged.finish(call, {RowTarget::of(call, item, 0), LseTarget::of(call, item, 0)});
}
