// Follows a kernel's source, and gives the runtime one way to call any kernel.
#pragma once

namespace emulator {

template <class Params>
Params params_of(void (*)(Params));
using KernelParams = decltype(params_of(KERNEL_NAME));

}  // namespace emulator

// The linker marks both ends of the library.
extern "C" __attribute__((visibility("hidden"))) const emulator::u8 __ehdr_start[], _end[];

#pragma GCC visibility push(default)
extern "C" {

extern const emulator::u8* const emulator_image[] = {__ehdr_start, _end};
extern const int emulator_params_bytes = sizeof(emulator::KernelParams);

void emulator_enter(const emulator::KernelParams* params) { KERNEL_NAME(*params); }
}
#pragma GCC visibility pop
