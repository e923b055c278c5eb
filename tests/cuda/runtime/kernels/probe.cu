// Adds a number to each element of a matrix. It shows what the launcher hands to a kernel.
#include "common/tensor.h"

struct alignas(64) Params {
  sdpa::Tensor source;
  sdpa::Tensor target;
  float addend;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ Params params) {
  auto at = [](const sdpa::Tensor& tensor, int row, int column) -> Element& {
    return static_cast<Element*>(
        tensor.data)[row * tensor.row_stride + column * tensor.column_stride];
  };
  for (int row = blockIdx.x; row < params.source.rows; row += gridDim.x) {
    for (int column = threadIdx.x; column < params.source.columns; column += kThreads) {
      Element value = at(params.source, row, column);
      at(params.target, row, column) = (kNegate ? -value : value) + params.addend;
    }
  }
}
