// The description of a call's buffers and launches, as jax_sdpa/cuda/runtime/encode.py writes it.
//
// Exported programs carry these bytes: a change of form needs a new FFI target name.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "common/tensor.h"

namespace sdpa::launcher {

constexpr int64_t kFormatVersion = 1;
constexpr int64_t kNone = -1;

// Which of a Tensor's axes an axis in memory belongs to. Batch axes come first.
enum Role : int64_t { kRow = kMaxBatchAxes, kHead, kColumn, kRoles };

struct Axis {
  int64_t role;
  int64_t start;
};

struct Buffer {
  bool is_result;
  int64_t index;  // among the call's results, or else its operands
  int64_t element_bytes;
  std::vector<Axis> axes;  // in memory order
};

struct Box {
  int64_t buffer;  // or kNone
  int64_t rows;
  int64_t heads;
};

struct Launch {
  int64_t kernel;
  int64_t threads;
  int64_t shared_bytes;
  int64_t ctas_per_multiprocessor;
  int64_t max_ctas;  // or kNone
  std::vector<Box> maps;
  std::vector<int64_t> tensors;  // buffers, or kNone
  std::string_view scalars;

  int64_t ctas(int multiprocessors) const {
    int64_t resident = ctas_per_multiprocessor * multiprocessors;
    return max_ctas != kNone && max_ctas < resident ? max_ctas : resident;
  }
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
};

struct Kernel {
  std::string_view digest;  // of the cubin
  std::string_view name;
  std::string_view cubin;
};

// Reads little-endian 64-bit words, and byte strings and lists that start with their length.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t word() {
    int64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  // A word in [low, high).
  int64_t word(int64_t low, int64_t high) {
    int64_t value = word();
    check(low <= value && value < high);
    return value;
  }

  std::string_view bytes() { return take(length()); }

  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read())> items(length());
    for (auto& item : items) item = read();
    return items;
  }

  void finish() const { check(rest_.empty()); }

 private:
  static void check(bool holds) {
    if (!holds) throw std::invalid_argument("the launch description is damaged");
  }

  size_t length() { return word(0, rest_.size()); }

  std::string_view take(size_t count) {
    check(count <= rest_.size());
    std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

// The result points into `bytes`.
inline Program read_program(std::string_view bytes) {
  constexpr int64_t kLimit = int64_t{1} << 31;
  Reader in(bytes);
  if (in.word() != kFormatVersion) {
    throw std::invalid_argument("the launch description has an unknown version: upgrade jax_sdpa");
  }
  Program program;
  program.buffers = in.list([&] {
    return Buffer{in.word(0, 2) == 1, in.word(0, kLimit), in.word(1, 9),
                  in.list([&] { return Axis{in.word(0, kRoles), in.word(0, kLimit)}; })};
  });
  auto buffer = [&] { return in.word(kNone, program.buffers.size()); };
  program.launches = in.list([&] {
    Launch launch;
    launch.kernel = in.word(0, kLimit);
    launch.threads = in.word(1, kLimit);
    launch.shared_bytes = in.word(0, kLimit);
    launch.ctas_per_multiprocessor = in.word(1, 1 << 20);
    launch.max_ctas = in.word(kNone, kLimit);
    launch.maps = in.list([&] { return Box{buffer(), in.word(), in.word()}; });
    launch.tensors = in.list(buffer);
    launch.scalars = in.bytes();
    return launch;
  });
  in.finish();
  return program;
}

// The result points into `bytes`.
inline std::vector<Kernel> read_kernels(std::string_view bytes) {
  Reader in(bytes);
  auto kernels = in.list([&] { return Kernel{in.bytes(), in.bytes(), in.bytes()}; });
  in.finish();
  return kernels;
}

}  // namespace sdpa::launcher
