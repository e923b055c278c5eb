// One kernel launch, as the FFI handler hands it to the emulated machine.
#pragma once

#include <string>
#include <vector>

#include "emulator.h"

namespace emulator {

// A buffer that the kernel may use.
struct Region {
  std::string name;
  u8* data;
  u64 bytes;
  bool writable;
};

// The emulator's own content of a TensorMap. Axes are column, head, row, batch.
struct Map {
  const u8* data;
  i64 size[4];
  i64 stride[4];  // in bytes
  i64 box_heads;
  i64 box_rows;
};

struct Launch {
  const char* path;  // of the kernel's library
  const u8* image;   // that library in memory, which holds the kernel's constants
  u64 image_bytes;
  void (*enter)(const void* params);
  const void* params;
  u64 params_bytes;
  std::vector<Region> regions;
  int blocks;
  int resident_blocks;  // how many the card holds at once
  int threads;
  int shared_bytes;
  int registers;  // of each thread, at the start
  u64 seed;
};

// Returns what went wrong, or an empty string. One launch at a time.
__attribute__((visibility("default"))) std::string run_launch(const Launch& launch);

}  // namespace emulator
