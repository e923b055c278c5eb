// The order of tiles, as place_of (common/scheduler.h) defines it, but with its divisions prepared
// by sm90/order.py. A producer has too few registers for real ones.
#pragma once

#include "common/scheduler.h"

namespace sdpa {

// Divides numbers below 2^31.
struct Divisor {
  int value;
  u32 multiplier, shift;

  DEVICE int quotient(int x) const { return u32(u64(2 * u32(x)) * multiplier >> 32) >> shift; }
  DEVICE int remainder(int x) const { return x - quotient(x) * value; }
};

struct Order {
  int tickets;
  int odd_tickets;  // those of the odd section
  Divisor odd_width, width, section_tickets;

  DEVICE Place place(int ticket) const {
    if (ticket < odd_tickets) return {odd_width.remainder(ticket), odd_width.quotient(ticket)};
    int rest = ticket - odd_tickets;
    int inside = section_tickets.remainder(rest);
    int first = (odd_tickets ? odd_width.value : 0) + section_tickets.quotient(rest) * width.value;
    return {first + width.remainder(inside), width.quotient(inside)};
  }
};

}  // namespace sdpa
