// An XLA FFI handler for the CPU. It builds kernel parameters with the real launcher's code, and
// launches on the emulated machine.

#include <dlfcn.h>
#include <sys/mman.h>

#include <mutex>
#include <sstream>

#include "arrays.h"
#include "runtime/launch.h"

namespace emulator {
namespace {

namespace ffi = xla::ffi;
namespace launcher = sdpa::launcher;

struct Card {
  int64_t multiprocessors;
  int64_t shared_bytes;
};

std::vector<std::string> lines_of(std::string_view text) {
  std::istringstream stream{std::string(text)};
  std::vector<std::string> lines;
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

// XLA packs buffers side by side, where an overrun of one would pass for an access to the next.
// Kernels get copies that lie far apart.
class Copies {
 public:
  explicit Copies(size_t count) : bytes_(count * kSpacing + 1) {
    start_ = mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    launcher::require(start_ != MAP_FAILED, "no address space for the buffers");
  }
  Copies(const Copies&) = delete;
  ~Copies() { munmap(start_, bytes_); }

  // Without `content` the copy is bytes of 0xff, which are NaN in every float type.
  u8* make(size_t index, const void* content, size_t bytes) const {
    u8* const data = static_cast<u8*>(start_) + index * kSpacing;
    launcher::require(bytes <= kSpacing / 2 && !mprotect(data, bytes, PROT_READ | PROT_WRITE),
                      "a buffer is too large to emulate");
    content ? std::memcpy(data, content, bytes) : std::memset(data, 0xff, bytes);
    return data;
  }

 private:
  static constexpr size_t kSpacing = size_t{1} << 30;
  size_t bytes_;
  void* start_;
};

void encode_map(const launcher::MapLayout& layout, sdpa::TensorMap& record) {
  Map map{static_cast<const u8*>(layout.data),
          {},
          {layout.element_bytes},
          layout.box[1],
          layout.box[2]};
  std::copy_n(layout.sizes, 4, map.size);
  std::copy_n(layout.stride_bytes, 3, map.stride + 1);
  std::memcpy(&record, &map, sizeof map);
}

void load_kernel(const std::string& path, Launch& launch) {
  void* const library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  const auto image = static_cast<const u8* const*>(dlsym(library, "emulator_image"));
  launch.path = path.c_str();
  launch.image = image[0];
  launch.image_bytes = image[1] - image[0];
  launch.enter = reinterpret_cast<void (*)(const void*)>(dlsym(library, "emulator_enter"));
  launch.params_bytes = *static_cast<const int*>(dlsym(library, "emulator_params_bytes"));
}

void shape_grid(const launcher::Launch& described, const Card& card, Launch& launch) {
  constexpr int64_t kRegisterFile = 65536, kResidentThreads = 2048, kReservedBytes = 1024;
  launcher::require(described.threads % 32 == 0 && described.threads <= 1024,
                    "a block needs whole warps, and 1024 threads at most");
  if (described.shared_bytes > card.shared_bytes) {
    throw std::runtime_error("it asks for " + std::to_string(described.shared_bytes) +
                             " bytes of shared memory, and the card has " +
                             std::to_string(card.shared_bytes));
  }
  launch.blocks = described.ctas(card.multiprocessors);
  launch.threads = described.threads;
  launch.shared_bytes = described.shared_bytes;
  const int together =
      std::min({described.ctas_per_multiprocessor, kResidentThreads / described.threads,
                (card.shared_bytes + kReservedBytes) / (described.shared_bytes + kReservedBytes)});
  launch.resident_blocks = together * card.multiprocessors;
  launch.registers = std::min<int>(kRegisterFile / (together * described.threads), 255) / 8 * 8;
}

// `buffers`, `kernels` and `libraries` have a name on each line.
ffi::Error run(ffi::RemainingArgs operands, ffi::RemainingRets results,
               std::string_view description, std::string_view buffers, std::string_view kernels,
               std::string_view libraries, int64_t multiprocessors, int64_t shared_bytes,
               int64_t seed) {
  static std::mutex one_machine;
  const std::lock_guard lock(one_machine);
  std::string subject = "a launch";
  try {
    const launcher::Program program = launcher::read_program(description);
    const std::vector<std::string> names = lines_of(buffers), paths = lines_of(libraries);
    const Copies copies(names.size());
    Launch launch{};
    std::vector<sdpa::Tensor> tensors;
    std::vector<void*> originals;
    for (const launcher::Buffer& buffer : program.buffers) {
      const auto operand = [&](size_t i) { return operands.get<ffi::AnyBuffer>(i).value(); };
      const ffi::AnyBuffer given = buffer.is_result
                                       ? *results.get<ffi::AnyBuffer>(buffer.index).value()
                                       : operand(buffer.index);
      // A result that is updated in place is one of the operands.
      const void* content = nullptr;
      for (size_t i = 0; i < operands.size(); ++i) {
        if (operand(i).untyped_data() == given.untyped_data()) content = given.untyped_data();
      }
      u8* const data = copies.make(tensors.size(), content, given.size_bytes());
      launch.regions.push_back({names[tensors.size()], data, given.size_bytes(), buffer.is_result});
      originals.push_back(given.untyped_data());
      tensors.push_back(launcher::make_tensor(buffer, {data, launcher::as_array(given).shape}));
    }

    launcher::Parameters parameters;
    for (const launcher::Launch& described : program.launches) {
      subject = lines_of(kernels)[described.kernel];
      shape_grid(described, {multiprocessors, shared_bytes}, launch);
      if (!launch.blocks) continue;
      load_kernel(paths[described.kernel], launch);
      launcher::make_parameters(program, described, tensors, encode_map, parameters);
      if (size_t(launcher::round_up(launch.params_bytes, 64)) != parameters.size) {
        throw std::runtime_error("its Params has " + std::to_string(launch.params_bytes) +
                                 " bytes, but the launch gives " + std::to_string(parameters.size));
      }
      launch.params = parameters.bytes;
      launch.seed = seed;
      const std::string failure = run_launch(launch);
      if (!failure.empty()) throw std::runtime_error(failure);
    }

    for (size_t i = 0; i < originals.size(); ++i) {
      const Region& region = launch.regions[i];
      if (region.writable) std::memcpy(originals[i], region.data, region.bytes);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("emulating " + subject + " with seed " + std::to_string(seed) +
                                ": " + error.what());
  }
}

}  // namespace
}  // namespace emulator

XLA_FFI_DEFINE_HANDLER_SYMBOL(emulator_handler, emulator::run,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("program")
                                  .Attr<std::string_view>("buffers")
                                  .Attr<std::string_view>("kernels")
                                  .Attr<std::string_view>("libraries")
                                  .Attr<int64_t>("multiprocessors")
                                  .Attr<int64_t>("shared_bytes")
                                  .Attr<int64_t>("seed"));
