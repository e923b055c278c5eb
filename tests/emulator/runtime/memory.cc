// Checks of ordinary loads and stores.
//
// Kernels are compiled with -fsanitize=thread and some of -fsanitize=undefined, for the calls that
// these put before each access and on each fault. This file answers them; no sanitizer is linked.

#include "machine.h"

namespace emulator {
namespace {

// A thread's registers are its stack, and each word of it has a mark: an id and one of these.
enum Mark : u32 {
  kWritten = 1,      // the id is that of the wgmma fence before
  kOperand = 2,      // the id is a wgmma's
  kAccumulator = 3,  // likewise
};

u32* marks_of(const void* pointer) {
  return reinterpret_cast<u32*>((reinterpret_cast<u64>(pointer) & ~3ull) + kStackBytes);
}

bool within(const void* pointer, u64 bytes, const void* start, u64 size) {
  const u64 offset = reinterpret_cast<u64>(pointer) - reinterpret_cast<u64>(start);
  return offset < size && offset + bytes <= size;
}

bool on_stack(const void* pointer) { return within(pointer, 0, self->stack, kStackBytes); }

bool near_shared(const void* pointer) {
  return within(pointer, 0, self->block->shared, kSharedReach);
}

[[noreturn]] void fail_out_of_bounds(const u8* pointer, u64 bytes, const char* verb) {
  const Launch& launch = machine->launch;
  const Region* nearest = nullptr;
  u64 least = 1ull << 32;
  for (const Region& region : launch.regions) {
    const u64 distance = std::abs(pointer - (region.data + region.bytes / 2));
    if (distance < least) least = distance, nearest = &region;
  }
  if (!nearest)
    fail("out of bounds: %s %llu bytes at %p, far from any buffer", verb, bytes, pointer);
  fail("out of bounds: %s %llu bytes at offset %td of '%s', which has %llu bytes", verb, bytes,
       pointer - nearest->data, nearest->name.c_str(), nearest->bytes);
}

void check_memory(const void* pointer, u32 bytes, u32 alignment, Access access) {
  const Launch& launch = machine->launch;
  const bool write = access != Access::kRead;
  if (near_shared(pointer)) {
    const u32 address = static_cast<const u8*>(pointer) - self->block->shared + kSharedStart;
    check_shared(address, bytes, alignment);
    touch(address, bytes, access);
  } else if (write || !(within(pointer, bytes, launch.image, launch.image_bytes) ||
                        within(pointer, bytes, launch.params, launch.params_bytes))) {
    check_global(pointer, bytes, alignment, write);
  }
}

__attribute__((always_inline)) inline void check_marks(const void* pointer, u32 bytes, bool write) {
  if (!self->wgmma_fence) return;
  u32* const marks = marks_of(pointer);
  for (u32 i = 0; i < (bytes + 3) / 4; ++i) {
    if (marks[i] & kOperand && marks[i] >> 2 > self->awaited_wgmma) {
      if ((marks[i] & 3) == kAccumulator) {
        fail("%s an accumulator of a wgmma that is in flight", write ? "writes" : "reads");
      }
      if (write) fail("overwrites the A registers of a wgmma that is in flight");
    }
    if (write) marks[i] = self->wgmma_fence << 2 | kWritten;
  }
}

__attribute__((always_inline)) inline void on_access(const void* pointer, u32 bytes, u32 alignment,
                                                     bool write) {
  ENTER();
  if (--patience == 0) fail("seems to loop for ever without waiting for anything");
  if (on_stack(pointer)) return check_marks(pointer, bytes, write);
  check_memory(pointer, bytes, alignment, write ? Access::kWrite : Access::kRead);
}

}  // namespace

void check_global(const void* pointer, u64 bytes, u32 alignment, bool write) {
  const Launch& launch = machine->launch;
  const char* const verb = write ? "writes" : "reads";
  const u8* const start = static_cast<const u8*>(pointer);
  for (const Region& region : launch.regions) {
    if (!within(pointer, bytes, region.data, region.bytes)) continue;
    if (reinterpret_cast<u64>(pointer) & (alignment - 1)) {
      fail("misaligned: %s %llu bytes at offset %td of '%s', not a multiple of %u", verb, bytes,
           start - region.data, region.name.c_str(), alignment);
    }
    if (write && !region.writable)
      fail("writes to '%s', which is only an input", region.name.c_str());
    machine->global_writes += write;
    return;
  }
  fail_out_of_bounds(start, bytes, verb);
}

u8* check_shared(u32 address, u32 bytes, u32 alignment) {
  const i64 offset = i64(address) - kSharedStart;
  if (offset < 0 || offset + bytes > machine->launch.shared_bytes) {
    fail("out of bounds: %u bytes at offset %lld of shared memory, which has %d bytes", bytes,
         offset, machine->launch.shared_bytes);
  }
  if (address & (alignment - 1)) {
    fail("misaligned: offset %lld of shared memory is not a multiple of %u", offset, alignment);
  }
  return shared_pointer(address);
}

void check_registers(const void* pointer, u32 bytes, bool write) {
  if (on_stack(pointer)) return check_marks(pointer, bytes, write);
  check_memory(pointer, bytes, 4, write ? Access::kWrite : Access::kRead);
}

void lend_registers(const void* pointer, int count, u32 wgmma_id, bool accumulator, bool read) {
  if (!on_stack(pointer)) fail("a wgmma's register operands must be local variables");
  u32* const marks = marks_of(pointer);
  const u32 unfenced = self->wgmma_fence << 2 | kWritten;
  int written = 0;
  for (int i = 0; i < count; ++i) {
    written += marks[i] == unfenced;
    marks[i] = wgmma_id << 2 | (accumulator ? kAccumulator : kOperand);
  }
  if (read && written) {
    fail("this wgmma's %s were written after the last wgmma_fence",
         accumulator ? "accumulators" : "A registers");
  }
}

void* shared_memory(u64 bytes) {
  ENTER();
  if (bytes > u64(machine->launch.shared_bytes)) {
    fail("the kernel lays out %llu bytes of shared memory, but the launch gives %d", bytes,
         machine->launch.shared_bytes);
  }
  return self->block->shared;
}

u32 shared_address(const void* pointer) {
  ENTER();
  if (!near_shared(pointer)) fail("takes the shared address of something not in shared memory");
  return static_cast<const u8*>(pointer) - self->block->shared + kSharedStart;
}

void atomic_access(const void* pointer, u32 bytes) {
  ENTER();
  // Lets other blocks take work from a counter, and see what was written before a flag.
  if (bytes <= 8 && self->lane == 0) maybe_preempt();
  check_memory(pointer, bytes, bytes, Access::kAtomic);
}

u64 poll(const void* word, u32 bytes) {
  ENTER();
  check_global(word, bytes, bytes, false);
  const auto value = [&] {
    u64 bits = 0;
    std::memcpy(&bits, word, bytes);
    return bits;
  };
  if (self->polled_at == machine->global_writes) {
    self->warp->polling = true;
    self->warp->polled_at = machine->global_writes;
    bool slept = false;
    wait_until([&] { return std::exchange(slept, true); },
               [&] { return text("for a word of global memory to change from %#llx", value()); });
  }
  self->polled_at = machine->global_writes;
  return value();
}

#pragma GCC visibility push(default)
extern "C" {

#define HOOKS(bytes)                                                                  \
  void __tsan_read##bytes(void* pointer) { on_access(pointer, bytes, bytes, false); } \
  void __tsan_write##bytes(void* pointer) { on_access(pointer, bytes, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
#undef HOOKS

void __tsan_read_range(void* pointer, long bytes) { on_access(pointer, bytes, 1, false); }
void __tsan_write_range(void* pointer, long bytes) { on_access(pointer, bytes, 1, true); }
void __tsan_init() {}

void emulator_undefined() {
  ENTER();
  fail(
      "undefined behaviour: an index past the end of its array, a signed overflow, a division by "
      "zero or a shift out of range");
}
}
#pragma GCC visibility pop

}  // namespace emulator
