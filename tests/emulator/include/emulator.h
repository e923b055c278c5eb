// What the emulator's runtime offers to a compiled kernel. Like kernels, it includes no standard
// header: they would double the time that g++ takes for a variant.
#pragma once

namespace sdpa {
struct TensorMap;
}

#pragma GCC visibility push(default)
namespace emulator {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kAllLanes = 0xffffffff;

enum class Element { kBf16, kF16, kTf32, kE4m3 };
enum class Shuffle { kIndex, kUp, kDown, kXor };
enum class Reduce { kAdd, kMin, kMax, kAnd, kOr, kXor };

u32 thread_index();
u32 block_index();
u32 block_threads();
u32 grid_blocks();
[[noreturn]] void trap();

void* shared_memory(u64 bytes);
u32 shared_address(const void* pointer);
// Checks an atomic access, which the caller then makes.
void atomic_access(const void* pointer, u32 bytes);
// Reads a word that another block may be about to write, and lets the others run.
u64 poll(const void* word, u32 bytes);
void pause();  // lets every other warp run first

void sync_warp(u32 mask);
u64 shuffle(Shuffle mode, u32 mask, u64 value, int operand, int width);
u32 ballot(u32 mask, bool vote);
u32 match_any(u32 mask, u64 value);
i64 reduce(Reduce operation, u32 mask, i64 value);
bool elect_one();

// Both return how many threads voted true.
int sync_block(bool vote);
int barrier_sync(int id, int threads, bool vote);
void barrier_arrive(int id, int threads);
void mbarrier_init(u32 address, int arrivals);
void mbarrier_arrive(u32 address, u32 expected_bytes);
void mbarrier_wait(u32 address, u32 parity);
void set_registers(int count, bool grow);

void load_matrices(u32* registers, int count, u32 address, bool transpose);
void store_matrices(u32 address, const u32* registers, int count, bool transpose);

void copy_async(u32 address, const void* source, u32 bytes, bool valid);
void commit_copies();
void wait_copies(int pending);

void fence_async_shared();
void load_box(u32 address, const sdpa::TensorMap& map, int column, int head, int row, int batch,
              u32 barrier);
void prefetch_box(const sdpa::TensorMap& map);
void load_bytes(u32 address, const void* source, u32 bytes, u32 barrier);
void store_bytes(void* target, u32 address, u32 bytes, bool adds);
void store_box(const sdpa::TensorMap& map, int column, int head, int row, int batch, u32 address);
void commit_stores();
void wait_stores_read(int pending);
void wait_stores();

void mma(Element element, float* d, const u32* a, u32 b0, u32 b1);

struct WgmmaForm {
  Element element;
  int columns;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;
};
// A comes from `a_registers`, or from the descriptor `a` if that is null.
void wgmma(WgmmaForm form, float* d, const u32* a_registers, u64 a, u64 b);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

float exp2_flushed(float x);
float log2_flushed(float x);
float reciprocal_flushed(float x);
u32 pack(Element element, float low, float high);
float f16_to_float(u16 bits);
u8 to_e4m3(float x);
float e4m3_to_float(u8 bits);

}  // namespace emulator
#pragma GCC visibility pop
