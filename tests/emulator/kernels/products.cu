// d = a b on one warpgroup, with both operands brought in by TMA. An operand is stored with k along
// its columns, or along its rows if transposed.
#include "ptx/tma.h"
#include "ptx/wgmma.h"

using namespace sdpa;

constexpr int kRows = 64;
constexpr int kDepth = 128;
constexpr int kSlab = 64;  // columns of a box

struct Params {
  TensorMap a, b;
  Tensor d;
};

struct Shared {
  alignas(1024) u16 a[kRows * kDepth];
  alignas(1024) u16 b[(kColumns + kSlab - 1) / kSlab * kSlab * kDepth];
  ptx::Barrier full;
};

// Returns how many bytes are on their way.
DEVICE u32 load(u32 address, const TensorMap& map, int rows, int columns, ptx::Barrier& full) {
  u32 bytes = 0;
  for (int column = 0; column < columns; column += kSlab, bytes += rows * 128) {
    ptx::load_box(address + bytes, map, column, 0, 0, 0, full);
  }
  return bytes;
}

template <bool kTransposed>
DEVICE u64 descriptor(u32 address, int size, int step) {
  address += kTransposed ? step * 2048 : step / 4 * size * 128 + step % 4 * 32;
  u64 leading = kTransposed ? kDepth * 128 : 16;
  return u64(1) << 62 | u64(1024 >> 4) << 32 | leading >> 4 << 16 | (address & 0x3ffff) >> 4;
}

extern "C" __global__ void __launch_bounds__(128)
    KERNEL_NAME(const __grid_constant__ Params params) {
  Shared& shared = ptx::shared_memory<Shared>();
  u32 a = ptx::shared_address(shared.a), b = ptx::shared_address(shared.b);
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (threadIdx.x == 0) {
    shared.full.init(1);
    ptx::fence_async_shared();
    u32 bytes =
        load(a, params.a, kTransposeA ? kDepth : kRows, kTransposeA ? kRows : kDepth, shared.full);
    bytes += load(b, params.b, kTransposeB ? kDepth : kColumns, kTransposeB ? kColumns : kDepth,
                  shared.full);
    shared.full.arrive_expecting(bytes);
  }
  __syncthreads();
  shared.full.wait(0);

  u32 fragments[kDepth / 16][4];
  if constexpr (kRegisterA) {
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      int matrix = lane / 8;
      int row = 16 * warp + 8 * (matrix % 2), k = 16 * step + 8 * (matrix / 2);
      int line = (kTransposeA ? k : row) + lane % 8, column = kTransposeA ? row : k;
      int offset = (column / kSlab * kRows + line) * 128 + (column % kSlab / 8 ^ line % 8) * 16;
      ptx::load_matrices<kTransposeA>(fragments[step], a + offset);
    }
  }
  float d[kColumns / 2];
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    u64 right = descriptor<kTransposeB>(b, kColumns, step);
    if constexpr (kRegisterA) {
      ptx::wgmma<T, kTransposeB>(d, fragments[step], right, step > 0);
    } else {
      u64 left = descriptor<kTransposeA>(a, kRows, step);
      ptx::wgmma<T, kTransposeA, kTransposeB>(d, left, right, step > 0);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);

  float* out = static_cast<float*>(params.d.data);
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    int row = 16 * warp + lane / 4 + 8 * (i / 2 % 2);
    out[row * kColumns + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i];
  }
}
