// Joins the parts that by_key.cu found for each row, in the order of its list. A quad takes a row.
#include "common/epilogue.h"
#include "common/work_item.h"
#include "sparse/parts.h"

namespace sdpa {

constexpr int kEntryRows = kSelectionRows * Config::kPack;
using EntryParts = Parts<kEntryRows>;

// A row's parts, which lie kEntryRows apart.
struct RowParts {
  EntryParts parts;
  u32 first;
  int count;

  DEVICE u32 at(int slot) const { return first + slot * kEntryRows; }
  DEVICE RowSums sums(int slot) const {
    return slot < count ? parts.sums(at(slot)) : RowSums{-infinity(), 0};
  }

  // The greatest of `read(slot)`, which the quad's lanes share out.
  DEVICE float greatest(int slots, auto read) const {
    float found = -infinity();
    for (int slot = lane_index() % 4; slot < min(slots, count); slot += 4)
      found = fmaxf(found, read(slot));
    return quad_max(found);
  }
};

// Gives the row's sums, and leaves its values, not yet normalised, as row 0 of `values`.
template <int kCount>
DEVICE RowSums join(float (&values)[kCount], const RowParts& row, int slots) {
  constexpr int kAtOnce = Config::kPartsAtOnce;
  RowSums total = {row.greatest(slots, [&](int slot) { return row.sums(slot).max; }), 0};
  float origin = total.max == -infinity() ? 0 : total.max;
  for (int first = 0; first < slots; first += kAtOnce) {
    RowSums sums[kAtOnce];
    uint4 chunks[kAtOnce][EntryParts::kChunks] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sums[i] = row.sums(first + i);
#pragma unroll
    for (int i = 0; i < kAtOnce * EntryParts::kChunks; ++i) {
      int part = i / EntryParts::kChunks, chunk = i % EntryParts::kChunks;
      if (sums[part].sum != 0)
        chunks[part][chunk] = row.parts.read_chunk(row.at(first + part), chunk);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float weight = ptx::exp2((sums[i].max - origin) * kLog2E) * sums[i].sum;
      total.sum += weight;
#pragma unroll
      for (int chunk = 0; chunk < EntryParts::kChunks; ++chunk)
        EntryParts::add_chunk(values, 0, chunk, chunks[i][chunk], weight);
    }
  }
  return total;
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  const auto& inverted = params.inverted;
  // Backwards, since the last parts may still be in L2.
  int least = inverted.first_row / inverted.slots, slots = inverted.slots.value;
  int row = int(inverted.end_row / inverted.slots) - 1 -
            int(blockIdx.x * (Config::kThreads / 4) + threadIdx.x / 4);
  u32 pack = u32(max(row, least)) / kEntryRows, within = u32(max(row, least)) % kEntryRows;
  u32 list = pack / inverted.packs, batch_head = list / inverted.lists;
  int query = list % inverted.lists * kSelectionRows + within / Config::kPack;
  int key_head = batch_head % inverted.key_heads;
  int head = key_head * call.group + pack % inverted.packs * Config::kPack + within % Config::kPack;
  bool exists = row >= least && query < call.queries;

  RowParts parts = {EntryParts(params), pack * slots * kEntryRows + within, exists ? slots : 0};
  float values[2 * EntryParts::kChunks * EntryParts::kPerChunk] = {};
  RowSums sums = join(values, parts, slots);
  float max_logit = parts.greatest(kMaxLogit * slots,
                                   [&](int slot) { return parts.parts.max_logit(parts.at(slot)); });
  auto item = WorkItem<FixedPack<1, 1>>::whole(call, batch_head / inverted.key_heads,
                                               {query, query + 1}, head, key_head, {});
  RowTarget target = RowTarget::of(call, item, 0, exists);
  RowTotal total = target.total(call, sums, max_logit);
  if (exists && lane_index() % 4 == 0) LseTarget::of(call, item, 0).store(call, total, target.out);
  if (total.factor == 0) clear_row(values, 0);
  store_out(call, target.out, values, 0, total.factor);
}
