// cp.async, TMA and bulk copies. Each takes effect when it is waited for, and not before.

#include "machine.h"

namespace emulator {
namespace {

constexpr int kBoxWidth = 128;  // bytes

const Map& checked_map(const sdpa::TensorMap& record) {
  const Map& map = reinterpret_cast<const Map&>(record);
  if (reinterpret_cast<u64>(&map) % 64) fail("misaligned: a tensor map needs 64-byte alignment");
  if (!map.data) fail("uses a tensor map that the launch left empty");
  return map;
}

void check_bulk_size(u32 bytes) {
  if (!bytes || bytes % kChunk) fail("a bulk copy cannot move %u bytes", bytes);
}

void start_load(const Load& load, u32 barrier_address) {
  Mbarrier& barrier = mbarrier_at(barrier_address);
  touch(load.address, load.bytes, Access::kBulkWrite, barrier.agent, barrier.phase + 1);
  barrier.loads.push_back(load);
  wake(barrier.waiting_warps);
}

// Calls `visit(address, global, bytes)` for each chunk of a Load's or a Store's box, with how many
// of its bytes lie inside the array.
template <class Box, class Visit>
void for_each_chunk(const Box& box, Visit visit) {
  const Map& map = box.map;
  for (u32 line = 0; line < box.bytes / kBoxWidth; ++line) {
    const i64 index[] = {box.corner[0], box.corner[1] + line % map.box_heads,
                         box.corner[2] + line / map.box_heads, box.corner[3]};
    bool inside = true;
    i64 offset = 0;
    for (int axis = 1; axis < 4; ++axis) {
      inside &= index[axis] >= 0 && index[axis] < map.size[axis];
      offset += index[axis] * map.stride[axis];
    }
    for (int chunk = 0; chunk < kBoxWidth; chunk += kChunk) {
      const i64 start = index[0] * map.stride[0] + chunk;
      const i64 valid = std::clamp<i64>(map.size[0] * map.stride[0] - start, 0, kChunk);
      const bool exists = inside && start >= 0 && valid > 0;
      visit(swizzled(box.address + line * kBoxWidth + chunk, kBoxWidth),
            map.data + exists * (offset + start), exists * valid);
    }
  }
}

void land_box(const Load& load) {
  for_each_chunk(load, [](u32 address, const u8* source, i64 bytes) {
    std::memset(shared_pointer(address), 0, kChunk);
    std::memcpy(shared_pointer(address), source, bytes);
  });
}

// Gives the size of the box.
u32 check_box(const Map& map, u32 address, int column) {
  const u32 bytes = kBoxWidth * map.box_heads * map.box_rows;
  check_shared(address, bytes, kBoxWidth);
  if (column * map.stride[0] % kChunk) {
    fail("misaligned: a box at column %d does not start at a multiple of 16 bytes", column);
  }
  return bytes;
}

void start_store(const Store& store) {
  touch(store.address, store.bytes, Access::kBulkRead, self->warp->index, kInFlight);
  self->stores.push_back(store);
  ++self->store_groups.issued;
}

void land_copies(u32 count) {
  std::vector<Copy>& copies = self->copies;
  const u32 landed = self->copy_groups.issued - copies.size();
  if (count <= landed) return;
  const auto end = copies.begin() + (count - landed);
  std::for_each(copies.begin(), end, [](const Copy& copy) {
    if (copy.source) {
      std::memcpy(shared_pointer(copy.address), copy.source, copy.bytes);
    } else {
      std::memset(shared_pointer(copy.address), 0, copy.bytes);
    }
    finish_touch(copy.address, copy.bytes, Access::kCopyWrite);
  });
  copies.erase(copies.begin(), end);
}

}  // namespace

void copy_async(u32 address, const void* source, u32 bytes, bool valid) {
  ENTER();
  check_shared(address, bytes, bytes);
  if (valid) check_global(source, bytes, bytes, false);
  touch(address, bytes, Access::kCopyWrite, self->warp->index, kInFlight);
  self->copies.push_back({address, valid ? source : nullptr, bytes});
  ++self->copy_groups.issued;
}

void commit_copies() { self->copy_groups.commit(); }

void wait_copies(int pending) { land_copies(self->copy_groups.due(pending)); }

void load_box(u32 address, const sdpa::TensorMap& record, int column, int head, int row, int batch,
              u32 barrier) {
  ENTER();
  const Map& map = checked_map(record);
  const u32 bytes = check_box(map, address, column);
  start_load({address, bytes, self->site, nullptr, map, {column, head, row, batch}}, barrier);
}

void prefetch_box(const sdpa::TensorMap& record) {
  ENTER();
  checked_map(record);
}

void load_bytes(u32 address, const void* source, u32 bytes, u32 barrier) {
  ENTER();
  check_bulk_size(bytes);
  check_shared(address, bytes, kChunk);
  check_global(source, bytes, kChunk, false);
  start_load({address, bytes, self->site, source}, barrier);
}

void land(const Load& load) {
  if (!load.source) return land_box(load);
  std::memcpy(shared_pointer(load.address), load.source, load.bytes);
}

void store_bytes(void* target, u32 address, u32 bytes, bool adds) {
  ENTER();
  check_bulk_size(bytes);
  check_shared(address, bytes, kChunk);
  check_global(target, bytes, kChunk, true);
  start_store({static_cast<u8*>(target), address, bytes, self->site, {}, {}, adds});
}

void store_box(const sdpa::TensorMap& record, int column, int head, int row, int batch,
               u32 address) {
  ENTER();
  const Map& map = checked_map(record);
  if ((column | head | row | batch) < 0) fail("stores a box that starts before its array");
  check_global(map.data, kChunk, kChunk, true);
  const u32 bytes = check_box(map, address, column);
  start_store({nullptr, address, bytes, self->site, map, {column, head, row, batch}});
}

void commit_stores() { self->store_groups.commit(); }

void wait_stores_read(int pending) {
  const u32 due = self->store_groups.due(pending);
  for (; self->stores_read < due; ++self->stores_read) {
    Store& store = self->stores[self->stores_read];
    const u8* const source = shared_pointer(store.address);
    store.data.assign(source, source + store.bytes);
    finish_touch(store.address, store.bytes, Access::kBulkRead);
    // It may land at any time from now on. Every other one does at once, and the rest when the
    // launch ends.
    if (self->stores_read % 2) write(store);
  }
}

void wait_stores() {
  wait_stores_read(0);
  for (u32 i = 0; i < self->stores_read; ++i) write(self->stores[i]);
}

// Ends a store whose source has been read, unless it has ended.
void write(Store& store) {
  const std::vector<u8> data = std::move(store.data);
  if (data.empty()) return;
  if (float* const sums = reinterpret_cast<float*>(store.target)) {
    const float* const terms = reinterpret_cast<const float*>(data.data());
    for (u32 i = 0; i < store.bytes / sizeof(float); ++i) {
      sums[i] = store.adds ? sums[i] + terms[i] : terms[i];
    }
  } else {
    for_each_chunk(store, [&](u32 address, const u8* target, i64 bytes) {
      std::memcpy(const_cast<u8*>(target), &data[address - store.address], bytes);
    });
  }
  ++machine->global_writes;
}

// The next block may get this shared memory while the copy engine still uses it.
void leave_copies() {
  if (self->stores_read < self->stores.size()) {
    self->site = self->stores[self->stores_read].site;
    fail("exits without having waited for this bulk store to read its source");
  }
  if (self->block->live_warps) return;
  for (const auto& [address, barrier] : self->block->mbarriers) {
    if (barrier.loads.empty()) continue;
    fail("the block exits, and nobody has waited for the TMA load%s",
         location(barrier.loads.front().site).c_str());
  }
}

}  // namespace emulator
