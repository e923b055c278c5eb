// Switching between stacks. swapcontext would spend most of a launch in system calls.
#pragma once

// Pushes the callee-saved registers, stores the stack pointer in *from, and resumes `to`.
extern "C" void emulator_switch(void** from, void* to);

namespace emulator {

#if defined(__x86_64__)

asm(R"(
  .pushsection .text
  .globl emulator_switch
  .hidden emulator_switch
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
constexpr int kFrameWords = 8;
constexpr int kReturnWord = 6;

#elif defined(__aarch64__)

asm(R"(
  .pushsection .text
  .balign 4
  .globl emulator_switch
  .hidden emulator_switch
emulator_switch:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];   stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48];  stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];    stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];   ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48];  ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];    ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
  .popsection
)");
constexpr int kFrameWords = 20;
constexpr int kReturnWord = 11;

#else
#error "The emulator runs on x86-64 and aarch64."
#endif

// A stack pointer below `top` that starts `function` when resumed. `function` must not return.
inline void* new_fiber(void* top, void (*function)()) {
  void** frame = static_cast<void**>(top) - kFrameWords;
  for (int i = 0; i < kFrameWords; ++i) frame[i] = nullptr;
  frame[kReturnWord] = reinterpret_cast<void*>(function);
  return frame;
}

}  // namespace emulator
