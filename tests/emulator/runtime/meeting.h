// How the lanes of a warp come together for one instruction.
#pragma once

#include "machine.h"

namespace emulator {

// The operands of the lanes that met.
template <class Slot>
struct Slots {
  u32 present;

  Slot& operator[](int lane) const { return *static_cast<Slot*>(self->warp->lanes[lane].slot); }
};

// Waits for the live lanes in `mask`. The last to come calls `combine(slots)` for them all.
template <class Slot, class Combine>
void meet(const char* instruction, u32 mask, Slot& slot, Combine combine) {
  Thread& thread = *self;
  Warp& warp = *thread.warp;
  if (!(mask >> thread.lane & 1))
    fail("%s with mask %#x, which lacks this lane", instruction, mask);
  thread.meeting = instruction;
  thread.meeting_mask = mask;
  thread.slot = &slot;
  warp.meeting |= 1u << thread.lane;

  const auto absent = [&] {
    u32 lanes = mask & warp.alive & ~warp.meeting;
    if (lanes) return lanes;
    for_each_bit(mask & warp.alive, [&](int lane) {
      const Thread& other = warp.lanes[lane];
      if (other.meeting != instruction || other.meeting_mask != mask) lanes |= 1u << lane;
    });
    return lanes;
  };
  wait_until([&] { return !thread.meeting || !absent(); },
             [&] { return text("in %s for lanes %#010x", instruction, absent()); });
  if (!thread.meeting) return;

  const u32 present = mask & warp.alive;
  combine(Slots<Slot>{present});
  for_each_bit(present, [&](int lane) { warp.lanes[lane].meeting = nullptr; });
  warp.meeting &= ~present;
  warp.runnable |= present;
}

// For the instructions that need all 32 lanes.
template <class Slot, class Combine>
void meet_all(const char* instruction, Slot& slot, Combine combine) {
  meet(instruction, kAllLanes, slot, [&](Slots<Slot> slots) {
    if (slots.present != kAllLanes) {
      fail("%s needs the whole warp, but lanes %#010x have exited", instruction, ~slots.present);
    }
    combine(slots);
  });
}

inline void meet_all(const char* instruction) {
  int nothing;
  meet_all(instruction, nothing, [](Slots<int>) {});
}

}  // namespace emulator
