// Shuffles, votes, reductions, ldmatrix and stmatrix.

#include "meeting.h"

namespace emulator {
namespace {

// The lane that a shuffle reads.
int source_lane(Shuffle mode, int lane, int operand, int width) {
  const int first = lane & ~(width - 1);
  operand &= kLanes - 1;
  if (mode == Shuffle::kIndex) return first + operand % width;
  if (mode == Shuffle::kUp) return lane - operand >= first ? lane - operand : lane;
  const int source = mode == Shuffle::kDown ? lane + operand : lane ^ operand;
  return source < first + width ? source : lane;
}

i64 combined(Reduce operation, i64 a, i64 b) {
  switch (operation) {
    case Reduce::kAdd:
      return a + b;
    case Reduce::kMin:
      return std::min(a, b);
    case Reduce::kMax:
      return std::max(a, b);
    case Reduce::kAnd:
      return a & b;
    case Reduce::kOr:
      return a | b;
    default:
      return a ^ b;
  }
}

i64 reduce_as(const char* instruction, Reduce operation, u32 mask, i64 value) {
  meet(instruction, mask, value, [&](Slots<i64> slots) {
    i64 total = value;
    for_each_bit(slots.present & ~(1u << self->lane),
                 [&](int lane) { total = combined(operation, total, slots[lane]); });
    for_each_bit(slots.present, [&](int lane) { slots[lane] = total; });
  });
  return value;
}

struct Matrices {
  u32 address;
  u32 registers[4];
};

// Calls `move(value in shared memory, half of a register)` for each element of the 8x8 matrices.
template <class Move>
void move_matrices(Slots<Matrices> slots, int count, bool transpose, Access access, Move move) {
  for (int matrix = 0; matrix < count; ++matrix) {
    for (int row = 0; row < 8; ++row) {
      const u32 address = slots[8 * matrix + row].address;
      u16* const values = reinterpret_cast<u16*>(check_shared(address, kChunk, kChunk));
      touch(address, kChunk, access);
      for (int column = 0; column < 8; ++column) {
        const int element = transpose ? 8 * column + row : 8 * row + column;
        move(values[column],
             reinterpret_cast<u16*>(&slots[element / 2].registers[matrix])[element % 2]);
      }
    }
  }
}

}  // namespace

void sync_warp(u32 mask) {
  ENTER();
  meet("__syncwarp", mask, mask, [](Slots<u32>) {});
}

u64 shuffle(Shuffle mode, u32 mask, u64 value, int operand, int width) {
  ENTER();
  struct Slot {
    u64 given, taken;
    int source;
  } slot{value, 0, source_lane(mode, self->lane, operand, width)};
  meet("a shuffle", mask, slot, [](Slots<Slot> slots) {
    for_each_bit(slots.present, [&](int lane) {
      const int source = slots[lane].source;
      // What an absent lane gives is undefined, so it is NaN.
      slots[lane].taken = slots.present >> source & 1 ? slots[source].given : ~0ull;
    });
  });
  return slot.taken;
}

u32 ballot(u32 mask, bool vote) {
  ENTER();
  return reduce_as("a vote", Reduce::kOr, mask, i64(vote) << self->lane);
}

i64 reduce(Reduce operation, u32 mask, i64 value) {
  ENTER();
  return reduce_as("a warp reduction", operation, mask, value);
}

u32 match_any(u32 mask, u64 value) {
  ENTER();
  struct Slot {
    u64 value;
    u32 equal;
  } slot{value, 0};
  meet("__match_any_sync", mask, slot, [](Slots<Slot> slots) {
    for_each_bit(slots.present, [&](int lane) {
      for_each_bit(slots.present, [&](int other) {
        slots[lane].equal |= u32(slots[lane].value == slots[other].value) << other;
      });
    });
  });
  return slot.equal;
}

bool elect_one() {
  ENTER();
  return reduce_as("elect_one", Reduce::kMin, kAllLanes, self->lane) == self->lane;
}

void load_matrices(u32* registers, int count, u32 address, bool transpose) {
  ENTER();
  Matrices slot{address};
  meet_all("ldmatrix", slot, [&](Slots<Matrices> slots) {
    move_matrices(slots, count, transpose, Access::kRead,
                  [](u16 value, u16& half) { half = value; });
  });
  check_registers(registers, 4 * count, true);
  std::copy_n(slot.registers, count, registers);
}

void store_matrices(u32 address, const u32* registers, int count, bool transpose) {
  ENTER();
  Matrices slot{address};
  check_registers(registers, 4 * count, false);
  std::copy_n(registers, count, slot.registers);
  meet_all("stmatrix", slot, [&](Slots<Matrices> slots) {
    move_matrices(slots, count, transpose, Access::kWrite,
                  [](u16& value, u16 half) { value = half; });
  });
}

}  // namespace emulator
