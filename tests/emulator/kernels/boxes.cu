// Loads one box, and gives its bytes as they lie in shared memory. Then sets the first of `sums`
// to 5, and adds `terms` to their first four by a bulk reduction, and to the next by add_floats.
// The last four get `terms` by a bulk store and then, once that has landed, by add_floats.
// Last, stores the box at the same corner of `copy`, unless that is before the array.
#include "ptx/tma.h"

using namespace sdpa;

struct Params {
  TensorMap map, copy;
  Tensor terms, sums, image;
  int column, head, row, batch;
};

struct Shared {
  alignas(1024) u8 box[kBoxBytes];
  alignas(16) float terms[4];
  ptx::Barrier full;
};

extern "C" __global__ void __launch_bounds__(32)
    KERNEL_NAME(const __grid_constant__ Params params) {
  if (!ptx::elect_one()) return;
  Shared& shared = ptx::shared_memory<Shared>();
  u32 box = ptx::shared_address(shared.box), terms = ptx::shared_address(shared.terms);
  float* sums = static_cast<float*>(params.sums.data);
  shared.full.init(1);
  ptx::fence_async_shared();
  shared.full.arrive_expecting(kBoxBytes + 16);
  ptx::load_box(box, params.map, params.column, params.head, params.row, params.batch, shared.full);
  ptx::load_bytes(terms, params.terms.data, 16, shared.full);
  shared.full.wait(0);

  for (int i = 0; i < kBoxBytes; ++i) static_cast<u8*>(params.image.data)[i] = shared.box[i];
  sums[0] = 5;
  ptx::fence_async_global();
  ptx::add_bytes(sums, terms, 16);
  if ((params.column | params.head | params.row | params.batch) >= 0) {
    ptx::store_box(params.copy, params.column, params.head, params.row, params.batch, box);
  }
  ptx::commit_stores();
  ptx::wait_stores_read<0>();
  ptx::add_floats(sums + 4, shared.terms);
  ptx::store_bytes(sums + 8, terms, 16);
  ptx::commit_stores();
  ptx::wait_stores();
  ptx::add_floats(sums + 8, shared.terms);
}
