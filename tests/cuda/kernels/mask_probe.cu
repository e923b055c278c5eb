// Gives the bits that the mask_mod keeps of a thread's scores, for a block at (row, column).
#include "common/mods.h"

extern "C" __global__ void KERNEL_NAME(sdpa::u64* kept, int row, int column) {
  using namespace sdpa;
  Call call = {};
  Fragment<kProbeTransposed, kProbeWidth & -kProbeWidth> fragment = {
      {row + strip_row(0), row + strip_row(1)}, {}, column};
  Bits<kProbeWidth / 2> bits = {{~0u, ~0u}};
  keep_by_mask_mod(bits, call, Batch(call, 0), fragment);
  kept[0] = bits.row[0], kept[1] = bits.row[1];
}
