// The state of an emulated launch. Every CUDA thread is a fiber, and one runs at a time.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "launch.h"

// Opens each function that kernels call, so that a failure can name the kernel's source line.
#define ENTER() (emulator::self->site = emulator::site_of(__builtin_return_address(0)))

namespace emulator {

constexpr int kLanes = 32;
constexpr int kWarpgroupThreads = 128;
constexpr int kChunk = 16;          // bytes; what swizzles and the race detector work in
constexpr u32 kSharedStart = 1024;  // the shared address of dynamic shared memory
constexpr u64 kSharedReach =
    1 << 20;  // an access this near a block's shared memory is meant for it
constexpr u64 kStackBytes = 1 << 18;

// Whatever touches shared memory is an agent: a warp, a warpgroup's wgmmas, or the copies that
// count on one mbarrier. A Clock says how much of each agent's work is known to be over.
constexpr int kFirstWarpgroupAgent = 32;
constexpr int kFirstBarrierAgent = 40;
constexpr int kAgents = 128;
constexpr u32 kInFlight = ~0u;

struct Clock {
  std::array<u32, kAgents> of{};

  void join(const Clock& other) {
    for (int i = 0; i < kAgents; ++i) of[i] = std::max(of[i], other.of[i]);
  }
};

enum class Access : u8 {
  kNone,
  kRead,
  kWgmmaRead,
  kBulkRead,
  kAtomic,
  kWrite,
  kCopyWrite,
  kBulkWrite
};

// One remembered access to a chunk of shared memory.
struct Touch {
  u32 time;    // on its agent's clock
  u32 fences;  // Machine::proxy_fences when it was made
  u32 site;
  u16 bytes;  // a bit for each byte of the chunk
  u16 thread;
  u8 agent;
  Access access;
};
using History = std::array<Touch, 4>;

// Asynchronous operations that are committed in groups and awaited oldest first.
struct Groups {
  u32 issued = 0;
  std::vector<u32> ends;

  void commit() { ends.push_back(issued); }
  // How many operations must be over if at most `pending` groups are not.
  u32 due(int pending) const {
    return int(ends.size()) > pending ? ends[ends.size() - pending - 1] : 0;
  }
};

struct Copy {
  u32 address;
  const void* source;  // null for zeros
  u32 bytes;
};

// Floats to add at `target`, or a box of `map` if that is null.
struct Store {
  u8* target;
  u32 address;
  u32 bytes;
  u32 site;
  Map map;
  int corner[4];
  bool adds;
  std::vector<u8> data;  // once the source has been read
};

// A box of `map`, or plain bytes from `source` if that is not null.
struct Load {
  u32 address;
  u32 bytes;
  u32 site;
  const void* source;
  Map map;
  int corner[4];
};

struct Mbarrier {
  int agent;
  int arrivals;
  int missing;    // arrivals that this phase still needs
  i64 bytes = 0;  // that this phase still expects
  u32 phase = 0;
  u32 waiting_warps = 0;
  std::vector<Load> loads;
  Clock gathered, published;
};

struct NamedBarrier {
  int expected = 0;  // 0 for all the block's live threads
  int arrived = 0;
  int votes = 0;
  u32 waiting_warps = 0;
  Clock gathered;
};

struct Wgmma {
  u32 id;
  WgmmaForm form;
  bool a_in_registers;
  u64 a, b;
  u32 site;
  int threads = 0;
  u32 warps = 0;
  float* d[kWarpgroupThreads];
  u32 a_registers[kWarpgroupThreads][4];
};

struct Warpgroup {
  std::deque<Wgmma> queue;
  std::vector<u32> finished_ids;
  u32 waiting_warps = 0;
};

struct Block;
struct Warp;

// Says what a thread waits for, if it comes to a deadlock.
struct Reason {
  const void* closure;
  std::string (*text)(const void*);
};

struct Thread {
  void* stack_pointer;
  u8* stack;
  Block* block;
  Warp* warp;
  int index;
  int lane;
  u32 site = 0;
  Reason reason;

  const char* meeting = nullptr;
  u32 meeting_mask;
  void* slot;

  u64 polled_at = ~0ull;  // Machine::global_writes at this thread's last poll
  u32 proxy_fence = 0;    // Machine::proxy_fences after this thread's last

  Groups copy_groups, store_groups, wgmma_groups;
  std::vector<Copy> copies;
  std::vector<Store> stores;
  u32 stores_read = 0;
  u32 wgmma_fence = 0;  // the id of the last
  u32 awaited_wgmma;    // an id
};

struct Warp {
  Thread* lanes;
  int index;
  u32 alive = kAllLanes;
  u32 runnable = kAllLanes;
  u32 meeting = 0;
  bool polling = false;
  u64 polled_at;  // Machine::global_writes
  u32 priority;
  int registers;
  bool at_barrier = false;
  int barrier_votes;
  Clock clock;
};

struct Block {
  int index;
  u8* shared;
  std::vector<History> history;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<u32, Mbarrier> mbarriers;
  int live_warps;
  int free_registers = 0;  // for each lane of one warp
};

struct Machine {
  Launch launch;
  std::vector<Block> blocks;  // the resident ones
  std::map<u32, std::string> locations;
  u64 random;
  u64 global_writes = 0;
  u32 proxy_fences = 0;
  std::string failure;
};

inline Machine* machine;
inline Thread* self;
// Ids of wgmmas and their fences never repeat, because marks on the stacks outlive a launch.
inline u32 last_wgmma_id;
// How many more accesses the running thread may make before it counts as an endless loop.
inline u32 patience;

inline u32 site_of(const void* code) {
  return static_cast<const u8*>(code) - machine->launch.image;
}

template <class Function>
void for_each_bit(u32 bits, Function function) {
  for (; bits; bits &= bits - 1) function(std::countr_zero(bits));
}

// report.cc
std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string location(u32 site);
std::string who_waits();
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2), cold));

// scheduler.cc
[[noreturn]] void stop(std::string failure);
void sleep();
void wake(u32 warps);
void maybe_preempt();

// Sleeps until `ready()`. Whoever makes it true wakes this warp; waking too often is harmless.
template <class Ready, class Describe>
void wait_until(Ready ready, Describe describe) {
  self->reason = {&describe, [](const void* f) { return (*static_cast<const Describe*>(f))(); }};
  while (!ready()) sleep();
}

// memory.cc
void check_global(const void* pointer, u64 bytes, u32 alignment, bool write);
u8* check_shared(u32 address, u32 bytes, u32 alignment);
void check_registers(const void* pointer, u32 bytes, bool write);
void lend_registers(const void* pointer, int count, u32 wgmma_id, bool accumulator, bool read);

// races.cc
void touch(u32 address, u32 bytes, Access access, int agent, u32 time);
void touch(u32 address, u32 bytes, Access access);
void finish_touch(u32 address, u32 bytes, Access access);
void release(Clock& into);

// barriers.cc
Mbarrier& mbarrier_at(u32 address);
void leave_barriers();

// copies.cc
void land(const Load& load);
void leave_copies();
void write(Store& store);

// matmul.cc
void leave_wgmmas();

inline u8* shared_pointer(u32 address) { return self->block->shared + (address - kSharedStart); }

// Where a swizzle of `width` bytes puts the chunk at `address`.
inline u32 swizzled(u32 address, u32 width) {
  return address ^ (address >> 7 & (width / kChunk - 1)) << 4;
}

}  // namespace emulator
