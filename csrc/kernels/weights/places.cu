// Takes the weights of a list's keys, which by_query.cu or kept.cu found in the order of
// common/selection.h, to the places of its entries. Of equal entries the first gets the sum. A CTA
// takes one list.
#include "common/selection.h"

namespace sdpa {

// Where an entry lies among so many sorted ones, or -1.
DEVICE int rank_in(const int* sorted, int count, int entry) {
  int low = 0;
  for (int left = count; left > 1; left -= left / 2) {
    if (__ldg(sorted + low + left / 2) <= entry) low += left / 2;
  }
  return count > 0 && __ldg(sorted + low) == entry ? low : -1;
}

}  // namespace sdpa

extern "C" __global__ void __launch_bounds__(sdpa::Config::kThreads)
    KERNEL_NAME(const __grid_constant__ sdpa::Params params) {
  using namespace sdpa;
  const Call& call = params.call;
  u32 group = blockIdx.x % call.lists.heads, nth = blockIdx.x / call.lists.heads % call.lists.rows;
  Batch batch(call, blockIdx.x / call.lists.heads / call.lists.rows);
  const int* list = batch.at<const int>(call.lists, group, nth);
  const int* entries = batch.at<const int>(call.selection, group, nth);
  int* first_places = batch.at<int>(params.first_places, group, nth);
  float* target = batch.at<float>(params.selection_weights, group, nth);
  int count = __ldg(list + List::kCount);

  for (int i = threadIdx.x; i < count; i += Config::kThreads) first_places[i] = params.picks;
  __syncthreads();
  for (int place = threadIdx.x; place < params.picks; place += Config::kThreads) {
    int rank = rank_in(list + List::kFirstEntry, count, __ldg(entries + place));
    if (rank >= 0) atomicMin(first_places + rank, place);
    target[place] = 0;
  }
  __syncthreads();
  const Tensor& listed = params.listed_weights;
  Span tiles =
      Span{int(nth) * params.list_tiles, int(nth + 1) * params.list_tiles}.within(listed.rows);
  for (int rank = threadIdx.x; rank < count; rank += Config::kThreads) {
    float sum = 0;
    for (int i = 0; i < tiles.size() * params.list_packs; ++i) {
      const float* keys =
          batch.at<const float>(listed, group * params.list_packs + i % params.list_packs,
                                tiles.begin + i / params.list_packs, rank * kSelectionBlock);
      for_rolled<kSelectionBlock>([&](int key) { sum += __ldg(keys + key); });
    }
    target[__ldcg(first_places + rank)] = sum;
  }
}
