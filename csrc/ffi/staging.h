// Aligned, private copies of a call's misplaced arrays (placement.h). Ordinary calls have none.
#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "driver.h"
#include "placement.h"

namespace sdpa::launcher {

class Staging {
 public:
  // Queues the copies, and points `arrays` at them. `site` tells this call from the other calls
  // of a CUDA graph, which may run beside it.
  Staging(const Program& program, std::span<Array> arrays, const driver::ContextScope& scope,
          driver::Stream stream, const void* site)
      : memory_{stream} {
    int64_t total = 0;
    for (size_t i : misplaced(program, arrays)) {
      const Buffer& buffer = program.buffers[i];
      copies_.push_back({i, arrays[i].data, total, bytes_of(buffer, arrays[i]), buffer.is_result});
      total += round_up(copies_.back().bytes, kAlignment);
    }
    if (copies_.empty()) return;
    if (driver::is_capturing(stream)) {
      start_ = kept_for_graphs(scope.context(), site, total);
    } else {
      start_ = memory_.data = driver::allocate(total, stream);
    }
    // Results too: one may be updated in place.
    for (const Copy& copy : copies_) {
      arrays[copy.buffer].data = start_ + copy.offset;
      driver::copy(start_ + copy.offset, copy.original, copy.bytes, stream);
    }
  }

  // Follows the launches.
  void copy_results_back() const {
    for (const Copy& copy : copies_) {
      if (copy.is_result) {
        driver::copy(copy.original, start_ + copy.offset, copy.bytes, memory_.stream);
      }
    }
  }

 private:
  static constexpr int64_t kAlignment = 256;

  struct Copy {
    size_t buffer;
    void* original;
    int64_t offset, bytes;
    bool is_result;
  };

  struct StreamMemory {
    driver::Stream stream;
    char* data = nullptr;

    ~StreamMemory() {
      if (data) driver::release(data, stream);
    }
  };

  // XLA nests a captured call in a larger graph, and a nested graph cannot allocate. Nothing says
  // when that graph is destroyed, so this memory is never freed.
  static char* kept_for_graphs(driver::Context context, const void* site, int64_t bytes) {
    static std::mutex mutex;
    static auto& kept = *new std::map<std::tuple<driver::Context, const void*, int64_t>, char*>;
    std::unique_lock lock(mutex);
    if (auto found = kept.find({context, site, bytes}); found != kept.end()) return found->second;
    lock.unlock();  // allocating may wait for the device
    char* memory = driver::allocate_while_capturing(bytes);
    lock.lock();
    return kept[{context, site, bytes}] = memory;
  }

  std::vector<Copy> copies_;
  StreamMemory memory_;
  char* start_ = nullptr;
};

}  // namespace sdpa::launcher
