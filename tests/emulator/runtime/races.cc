// Finds unordered accesses to shared memory, whether or not this schedule made them collide.
//
// Each chunk remembers its last few accesses. A new one races with an old one if either writes and
// the warp's clock has not yet heard of the old one, through a barrier or a wait. The lanes of a
// warp share a clock, so races among them show only as wrong results.

#include "machine.h"

namespace emulator {
namespace {

bool writes(Access access) { return access >= Access::kAtomic; }

const char* name_of(Access access) {
  constexpr const char* kNames[] = {
      "",          "a read",  "a wgmma's read",     "a bulk store's read",
      "an atomic", "a write", "a cp.async's write", "a TMA write"};
  return kNames[int(access)];
}

[[noreturn]] void fail_race(u32 chunk, const Touch& old, Access access) {
  const bool asynchronous = old.time == kInFlight || old.agent >= kFirstWarpgroupAgent;
  fail("race at offset %u of shared memory: %s, with no %s after %s from thread %d%s",
       chunk * kChunk + std::countr_zero(old.bytes), name_of(access),
       asynchronous ? "wait" : "barrier", name_of(old.access), old.thread,
       location(old.site).c_str());
}

void check_proxy_fence(u32 chunk, const Touch& old, Access access) {
  if (access != Access::kWgmmaRead && access != Access::kBulkRead) return;
  if (old.access == Access::kBulkWrite) return;
  if (std::max(self->block->threads[old.thread].proxy_fence, self->proxy_fence) > old.fences)
    return;
  fail("offset %u of shared memory: %s, with no fence_async_shared after %s from thread %d%s",
       chunk * kChunk, name_of(access), name_of(old.access), old.thread,
       location(old.site).c_str());
}

void touch_chunk(u32 chunk, Touch fresh) {
  const Clock& clock = self->warp->clock;
  History& history = self->block->history[chunk];
  // Most reads repeat one that has been checked.
  for (const Touch& old : history) {
    if (fresh.access == Access::kRead && old.access == fresh.access && old.agent == fresh.agent &&
        old.time == fresh.time && !(fresh.bytes & ~old.bytes))
      return;
  }
  Touch* place = nullptr;
  for (Touch& old : history) {
    const bool both_atomic = old.access == Access::kAtomic && fresh.access == Access::kAtomic;
    if (old.bytes & fresh.bytes && (writes(old.access) || writes(fresh.access)) && !both_atomic) {
      if (old.time > clock.of[old.agent]) fail_race(chunk, old, fresh.access);
      check_proxy_fence(chunk, old, fresh.access);
      // Whatever is ordered after this write is ordered after the old access too.
      if (fresh.access > Access::kAtomic) old.bytes &= ~fresh.bytes;
    }
    if (old.agent == fresh.agent && old.access == fresh.access) {
      if (old.time == fresh.time && fresh.time != kInFlight) fresh.bytes |= old.bytes;
      if (old.time <= fresh.time) old.bytes &= ~fresh.bytes;
    }
    if (!old.bytes) place = &old;
  }
  // Forgetting an access can hide a race but never invents one. Ordinary reads go first.
  if (!place) {
    place = &*std::ranges::min_element(history, {}, [](const Touch& old) { return old.access; });
  }
  *place = fresh;
}

template <class Function>
void for_each_chunk(u32 address, u32 bytes, Function function) {
  const u32 end = address - kSharedStart + bytes;
  for (u32 offset = address - kSharedStart; offset < end;) {
    const u32 count = std::min(end - offset, kChunk - offset % kChunk);
    function(offset / kChunk, u16(((1u << count) - 1) << offset % kChunk));
    offset += count;
  }
}

}  // namespace

// Records an access that is over once `agent` reaches `time`.
void touch(u32 address, u32 bytes, Access access, int agent, u32 time) {
  for_each_chunk(address, bytes, [&](u32 chunk, u16 mask) {
    touch_chunk(chunk, {time, machine->proxy_fences, self->site, mask, u16(self->index), u8(agent),
                        access});
  });
}

// Records an access that the running warp makes now.
void touch(u32 address, u32 bytes, Access access) {
  const Warp& warp = *self->warp;
  touch(address, bytes, access, warp.index, warp.clock.of[warp.index]);
}

// Ends an access that this thread recorded as kInFlight.
void finish_touch(u32 address, u32 bytes, Access access) {
  const Warp& warp = *self->warp;
  for_each_chunk(address, bytes, [&](u32 chunk, u16 mask) {
    for (Touch& old : self->block->history[chunk]) {
      if (old.bytes & mask && old.time == kInFlight && old.access == access &&
          old.thread == self->index) {
        old.time = warp.clock.of[warp.index];
        old.fences = machine->proxy_fences;
      }
    }
  });
}

// Hands on what the running warp has done and heard of so far.
void release(Clock& into) {
  Warp& warp = *self->warp;
  into.join(warp.clock);
  ++warp.clock.of[warp.index];
}

void fence_async_shared() { self->proxy_fence = ++machine->proxy_fences; }

}  // namespace emulator
