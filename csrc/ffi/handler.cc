#include "handler.h"

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "arrays.h"
#include "driver.h"

namespace sdpa::launcher {
namespace {

namespace ffi = xla::ffi;

struct LoadedKernel {
  driver::Function function;
  driver::Card card;
};

// Every cubin that has run in this process. None is unloaded: a CUDA graph may still refer to it.
class KernelCache {
 public:
  // `context` must be current.
  LoadedKernel get(const Kernel& kernel, driver::Context context) {
    std::unique_lock lock(mutex_);
    auto entry = entries_.find(kernel.digest);
    if (entry == entries_.end()) {
      auto cubin = std::make_unique<const std::string>(kernel.cubin);
      driver::Library library = driver::load_library(cubin->data());
      entry = entries_.emplace(kernel.digest, Entry{std::move(cubin), library, {}}).first;
    }
    auto& [cubin, library, contexts] = entry->second;
    if (auto found = contexts.find(context); found != contexts.end()) return found->second;

    // Loading into a context may wait for its device, which may be waiting in a collective for
    // another device's thread, which may need the lock.
    lock.unlock();
    driver::Card card = driver::current_card();
    driver::Function function =
        driver::load_function(library, std::string(kernel.name).c_str(), card);
    lock.lock();
    return contexts[context] = {function, card};
  }

 private:
  struct Entry {
    std::unique_ptr<const std::string> cubin;  // an aligned copy that outlives the executable
    driver::Library library;
    std::map<driver::Context, LoadedKernel> contexts;
  };

  std::mutex mutex_;
  std::map<std::string, Entry, std::less<>> entries_;
};

KernelCache& kernel_cache() {
  // Never destroyed: XLA's threads may still be launching while the process exits.
  static auto* cache = new KernelCache;
  return *cache;
}

// XLA may record this into a CUDA graph, so it neither allocates on the device nor waits for it.
ffi::Error run(driver::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
               std::string_view description, std::string_view cubins) {
  std::string_view subject = "a launch";
  try {
    Program program = read_program(description);
    std::vector<Kernel> kernels = read_kernels(cubins);
    std::vector<Tensor> tensors = make_tensors(program, operands, results);
    driver::ContextScope scope(stream);
    Parameters parameters;
    for (const Launch& launch : program.launches) {
      require(launch.kernel < std::ssize(kernels), "the call lacks one of its kernels");
      subject = kernels[launch.kernel].name;
      LoadedKernel kernel = kernel_cache().get(kernels[launch.kernel], scope.context());
      int blocks = launch.blocks(kernel.card.multiprocessors);
      if (blocks == 0) continue;
      make_parameters(program, launch, tensors, driver::encode_map, parameters);
      driver::launch(kernel.function, blocks, launch.threads, launch.shared_bytes, stream,
                     parameters);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jax_sdpa cannot run " + std::string(subject) + ": " +
                                error.what());
  }
}

}  // namespace
}  // namespace sdpa::launcher

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_sdpa_launch_v1, sdpa::launcher::run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<sdpa::driver::Stream>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("program")
                                  .Attr<std::string_view>("kernels"),
                              {xla::ffi::Traits::kCmdBufferCompatible});
