// One small case for each rule that the emulator enforces. A case keeps its rule unless `broken`.
// Blocks have two warpgroups, `in` and `out` 256 floats, and a case that runs to its end copies one
// to the other.
#include "ptx/tma.h"
#include "ptx/wgmma.h"

using namespace sdpa;
using namespace sdpa::ptx;

constexpr int kThreads = 256;
constexpr int kBytes = 4 * kThreads;

struct Params {
  Tensor in, out, scratch;
  int number, broken;
};

struct Shared {
  alignas(1024) u16 tile[64 * 64];
  alignas(16) float values[kThreads];
  Barrier full, empty;
};

struct Case {
  const float* in;
  float* out;
  u32* scratch;
  Shared& shared;
  bool broken;
  int t = threadIdx.x;
  int opposite = kThreads - 1 - t;

  DEVICE u32 values() { return shared_address(shared.values); }
  DEVICE void copy() { out[t] = in[t]; }
  DEVICE void copy_shared() { out[opposite] = shared.values[opposite]; }

  DEVICE void start_barriers() {
    if (t == 0) shared.full.init(1), shared.empty.init(kThreads);
    __syncthreads();
  }

  DEVICE void load(u32 expected = kBytes) {
    if (t != 0) return;
    shared.full.arrive_expecting(expected);
    load_bytes(values(), in, kBytes, shared.full);
  }

  DEVICE void stage(bool fence = true) {
    shared.values[t] = in[t];
    out[t] = 0;  // the stores add to it
    if (fence) fence_async_shared();
    __syncthreads();
  }

  // A descriptor of a tile of zeros.
  DEVICE u64 zeros(bool fence = true) {
    for (int i = t; i < 64 * 64; i += kThreads) shared.tile[i] = 0;
    if (fence) fence_async_shared();
    __syncthreads();
    return u64(1) << 62 | u64(64) << 32 | shared_address(shared.tile) >> 4;
  }

  DEVICE void multiply(float (&d)[8], u64 tile) {
    wgmma_fence();
    wgmma<bf16, false, false>(d, tile, tile, true);
    wgmma_commit();
  }
};

// Cases are numbered in the order in which they stand, and test_rules.py reads their names.
template <int kNumber>
DEVICE void run_case(Case& c);
#define CASE(name) \
  template <>      \
  DEVICE void run_case<__COUNTER__>(Case & c)

CASE(read_past_end) { c.out[c.t] = c.in[c.t + c.broken]; }

CASE(write_before_start) { c.out[c.t - c.broken] = c.in[c.t]; }

CASE(write_to_input) { (c.broken ? const_cast<float*>(c.in) : c.out)[c.t] = c.in[c.t]; }

CASE(misaligned_vector) {
  if (c.t >= kThreads / 4) return;
  auto* in = reinterpret_cast<const float4*>(c.in + 2 * (c.broken && c.t == 0));
  reinterpret_cast<float4*>(c.out)[c.t] = in[c.t];
}

CASE(past_shared_memory) {
  reinterpret_cast<float*>(&c.shared)[c.t + c.broken * sizeof(Shared) / 4] = 0;
  c.copy();
}

CASE(past_register_array) {
  float two[2] = {0, c.in[c.t]};
  c.out[c.t] = two[1 + c.broken];
}

CASE(index_overflow) {
  int end = 0x7fffffff - kThreads + c.broken + c.t + 1;
  if (end > 0) c.copy();
}

CASE(division_by_zero) { c.out[c.t] = c.in[c.t / (1 - c.broken)]; }

CASE(unwritten_output) {
  if (!c.broken) c.copy();
}

CASE(unwritten_shared) {
  if (!c.broken) c.stage();
  c.copy_shared();
}

CASE(unwritten_register) {
  float value[1];
  if (!c.broken) value[0] = c.in[c.t];
  c.out[c.t] = value[0];
}

CASE(read_without_barrier) {
  c.shared.values[c.t] = c.in[c.t];
  if (!c.broken) __syncthreads();
  c.copy_shared();
}

CASE(overwrite_without_barrier) {
  c.stage();
  c.copy_shared();
  if (!c.broken) __syncthreads();
  c.shared.values[c.t] = 0;
}

CASE(arrive_orders_nothing_for_itself) {
  if (c.t < 128) {
    c.shared.values[c.t] = c.in[c.t], c.shared.values[c.opposite] = c.in[c.opposite];
    barrier_arrive(1, kThreads);
  } else {
    c.broken ? barrier_arrive(1, kThreads) : barrier_sync(1, kThreads);
    c.out[c.t] = c.shared.values[c.t];
    c.copy_shared();
  }
}

CASE(named_barrier_counts_differ) {
  barrier_sync(1, c.broken && c.t % 64 < 32 ? 224 : kThreads);
  c.copy();
}

CASE(named_barrier_short) {
  if (!c.broken || c.t < 128) barrier_sync(3, kThreads);
  c.copy();
}

CASE(divergent_shuffle) {
  if (c.broken && c.t == 5) __syncwarp();
  c.out[c.t] = __shfl_xor_sync(0xffffffff, c.in[c.t ^ 1], 1);
}

CASE(copy_not_awaited) {
  if (c.t < kThreads / 4) copy_async(c.values() + 16 * c.t, c.in + 4 * c.t, true);
  commit_copies();
  c.broken ? wait_copies<1>() : wait_copies<0>();
  __syncthreads();
  c.copy_shared();
}

CASE(mbarrier_not_initialised) {
  if (c.t == 0) c.shared.empty.init(kThreads);
  if (!c.broken) __syncthreads();
  c.shared.empty.arrive();
  c.copy();
}

CASE(load_wrong_parity) {
  c.start_barriers();
  c.load();
  __syncthreads();
  c.shared.full.wait(c.broken);
  c.copy_shared();
}

CASE(load_expects_too_much) {
  c.start_barriers();
  c.load(kBytes + 16 * c.broken);
  c.shared.full.wait(0);
  c.copy_shared();
}

CASE(load_expects_too_little) {
  c.start_barriers();
  c.load(kBytes - 16 * c.broken);
  c.shared.full.wait(0);
  c.copy_shared();
}

CASE(load_outlives_block) {
  c.start_barriers();
  c.load();
  if (!c.broken) c.shared.full.wait(0);
  c.copy();
}

CASE(stage_released_early) {
  c.start_barriers();
  for (int round = 0; round < 2; ++round) {
    c.shared.empty.wait(round ^ 1);
    c.load();
    c.shared.full.wait(round);
    if (c.broken) c.shared.empty.arrive();
    __syncwarp();
    c.copy_shared();
    if (!c.broken) c.shared.empty.arrive();
  }
}

CASE(store_without_fence) {
  c.stage(!c.broken);
  if (c.t == 0) add_bytes(c.out, c.values(), kBytes), commit_stores(), wait_stores_read<0>();
}

CASE(store_source_overwritten) {
  c.stage();
  if (c.t != 0) return;
  add_bytes(c.out, c.values(), kBytes), commit_stores();
  if (!c.broken) wait_stores_read<0>();
  c.shared.values[7] = 0;
}

CASE(store_outlives_block) {
  c.stage();
  if (c.t != 0) return;
  add_bytes(c.out, c.values(), kBytes), commit_stores();
  if (!c.broken) wait_stores_read<0>();
}

CASE(accumulator_read_early) {
  float d[8] = {c.in[c.t]};
  c.multiply(d, c.zeros());
  c.broken ? wgmma_wait<1>() : wgmma_wait<0>();
  c.out[c.t] = d[0];
}

CASE(accumulator_written_after_fence) {
  u64 tile = c.zeros();
  float d[8] = {};
  wgmma_fence();
  d[0] = c.in[c.t];
  if (!c.broken) wgmma_fence();
  wgmma<bf16, false, false>(d, tile, tile, true);
  wgmma_commit(), wgmma_wait<0>();
  c.out[c.t] = d[0];
}

CASE(operand_registers_overwritten) {
  u64 tile = c.zeros();
  float d[8] = {c.in[c.t]};
  u32 a[4] = {};
  wgmma_fence();
  wgmma<bf16, false>(d, a, tile, true);
  wgmma_commit();
  if (!c.broken) wgmma_wait<0>();
  a[2] = 1;
  wgmma_wait<0>();
  c.out[c.t] = d[0];
}

CASE(operand_tile_overwritten) {
  float d[8] = {c.in[c.t]};
  c.multiply(d, c.zeros());
  if (!c.broken || c.t < 128) wgmma_wait<0>();
  __syncthreads();
  if (c.t == 0) c.shared.tile[0] = 1;
  wgmma_wait<0>();
  c.out[c.t] = d[0];
}

CASE(operand_tile_without_fence) {
  float d[8] = {c.in[c.t]};
  c.multiply(d, c.zeros(!c.broken));
  wgmma_wait<0>();
  c.out[c.t] = d[0];
}

// With no swizzle and no strides, all 64 rows lie in the same 128 bytes.
CASE(narrow_operand_near_the_end) {
  float d[8] = {c.in[c.t]};
  c.shared.values[c.t] = 0;
  fence_async_shared();
  __syncthreads();
  c.multiply(d, (c.values() + 128 * c.broken) >> 4);
  wgmma_wait<0>();
  c.out[c.t] = d[0];
}

CASE(descriptors_differ) {
  float d[8] = {c.in[c.t]};
  c.multiply(d, c.zeros() + 2 * (c.broken && c.t == 40));
  wgmma_wait<0>();
  c.out[c.t] = d[0];
}

// Two blocks of 256 threads on a multiprocessor start with 128 registers each.
CASE(too_many_registers) {
  if (c.t < 128) {
    shrink_registers<24>();
  } else {
    c.broken ? grow_registers<240>() : grow_registers<232>();
  }
  c.copy();
}

// The first block waits for the last.
CASE(flag_never_raised) {
  if (blockIdx.x == gridDim.x - 1) {
    if (c.t == 0 && !c.broken) add_release(c.scratch, 1);
  } else if (blockIdx.x == 0) {
    while (c.t == 0 && load_acquire(c.scratch) != 0) {
    }
    __syncthreads();
    c.copy();
  }
}

// Of more blocks than fit at once, each waits for its neighbour: the earlier one, or the later.
CASE(waits_for_a_later_block) {
  u32 turn = c.broken ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  if (turn == gridDim.x - 1) c.copy();
  if (c.t != 0) return;
  while (load_acquire(c.scratch) + 1 != turn) {
  }
  add_release(c.scratch, 1);
}

// Not a rule: gives the order in which threads ran.
CASE(running_order) { c.out[c.t] = atomicAdd(c.scratch, 1u) + 1; }

constexpr int kCases = __COUNTER__;

template <int kNumber = 0>
DEVICE void dispatch(int number, Case& c) {
  if (number == kNumber) return run_case<kNumber>(c);
  if constexpr (kNumber + 1 < kCases) dispatch<kNumber + 1>(number, c);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    KERNEL_NAME(const __grid_constant__ Params params) {
  Case c{static_cast<const float*>(params.in.data), static_cast<float*>(params.out.data),
         static_cast<u32*>(params.scratch.data), shared_memory<Shared>(), params.broken != 0};
  dispatch(params.number, c);
}
