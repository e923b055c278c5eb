// Says what went wrong, and on which lines of the kernel.

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace emulator {
namespace {

std::string formatted(const char* format, va_list arguments) {
  char buffer[2048];
  vsnprintf(buffer, sizeof buffer, format, arguments);
  return buffer;
}

// The source line of an instruction, then those of the calls that it was inlined through.
std::string source_lines(u32 site) {
  const std::string command = text("addr2line -i -e '%s' %#x", machine->launch.path, site - 1);
  std::string lines;
  if (FILE* output = popen(command.c_str(), "r")) {
    char buffer[1024];
    while (fgets(buffer, sizeof buffer, output)) {
      std::string line(buffer, strcspn(buffer, " \n"));
      // The emulator's own headers say nothing of the kernel.
      if (line.find("emulator/include/") != line.npos) continue;
      while (line.starts_with("./")) line.erase(0, 2);
      lines += (lines.empty() ? "" : " < ") + line;
    }
    pclose(output);
  }
  return lines.empty() ? text("%#x", site) : lines;
}

}  // namespace

std::string text(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string result = formatted(format, arguments);
  va_end(arguments);
  return result;
}

std::string location(u32 site) {
  std::string& known = machine->locations[site];
  if (known.empty()) known = "\n      at " + source_lines(site);
  return known;
}

std::string who_waits() {
  std::string report = "deadlock";
  for (Block& block : machine->blocks) {
    if (!block.live_warps) continue;
    const auto state = [&](int index) -> std::string {
      const Thread& thread = block.threads[index];
      if (!(thread.warp->alive >> thread.lane & 1)) return "have exited";
      return "wait " + thread.reason.text(thread.reason.closure) + location(thread.site);
    };
    for (int first = 0, end = 0; first < machine->launch.threads; first = end) {
      const std::string shared = state(first);
      while (end < machine->launch.threads && state(end) == shared) ++end;
      report += text("\n  block %d, threads %d-%d ", block.index, first, end - 1) + shared;
    }
  }
  return report;
}

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const std::string what = formatted(format, arguments);
  va_end(arguments);
  stop(text("block %d, thread %d", self->block->index, self->index) + location(self->site) +
       "\n  " + what);
}

}  // namespace emulator
