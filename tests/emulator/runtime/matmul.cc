// mma.sync and wgmma.
//
// In both, lane 4g+q of a warp holds rows g and g+8 of the warp's 16, and of each 8 columns of the
// result the two from 2q on: register 4j+i is row g+8*(i/2), column 8j+2q+i%2.

#include "meeting.h"
#include "numbers.h"

namespace emulator {
namespace {

constexpr int kDepth = 16;
constexpr int kMaxColumns = 256;
constexpr int kWarpRows = 16;

using Floats = float __attribute__((vector_size(32), aligned(4)));
constexpr int kVector = 8;

// Fills a lane's share of a warp's A from its four registers of 16-bit pairs.
void unpack_a(Element element, int lane, const u32* registers, float (*a)[kDepth]) {
  for (int i = 0; i < 4; ++i) {
    float* const pair = &a[lane / 4 + 8 * (i % 2)][2 * (lane % 4) + 8 * (i / 2)];
    pair[0] = widen(element, registers[i]);
    pair[1] = widen(element, registers[i] >> 16);
  }
}

struct MmaOperands {
  float* d;
  const u32* a;
  u32 b[2];
};

void multiply_warp(Element element, Slots<MmaOperands> slots) {
  const auto tf32 = [](u32 bits) { return std::bit_cast<float>(bits & 0xffffe000); };
  const int depth = element == Element::kTf32 ? kDepth / 2 : kDepth;
  float a[kWarpRows][kDepth];
  Floats b[kDepth];
  for (int lane = 0; lane < kLanes; ++lane) {
    const MmaOperands& operands = slots[lane];
    const int g = lane / 4, q = lane % 4;
    if (element == Element::kTf32) {
      for (int i = 0; i < 4; ++i) a[g + 8 * (i % 2)][q + 4 * (i / 2)] = tf32(operands.a[i]);
      for (int i = 0; i < 2; ++i) b[q + 4 * i][g] = tf32(operands.b[i]);
    } else {
      unpack_a(element, lane, operands.a, a);
      for (int i = 0; i < 4; ++i) {
        b[2 * q + 8 * (i / 2) + i % 2][g] = widen(element, operands.b[i / 2] >> 16 * (i % 2));
      }
    }
  }
  Floats product[kWarpRows] = {};
  for (int k = 0; k < depth; ++k) {
    for (int row = 0; row < kWarpRows; ++row) product[row] += a[row][k] * b[k];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      slots[lane].d[i] += product[lane / 4 + 8 * (i / 2)][2 * (lane % 4) + i % 2];
    }
  }
}

// Calls `visit(address, index, k)` for each chunk of a wgmma operand's rows (A) or columns (B) from
// `first` to `end`. A chunk holds 8 values along k, or along the index if `transposed`.
template <class Visit>
void for_each_operand_chunk(u64 descriptor, bool transposed, int first, int end, Visit visit) {
  const u32 start = (descriptor & 0x3fff) << 4;
  const u32 leading = (descriptor >> 16 & 0x3fff) << 4;
  const u32 stride = (descriptor >> 32 & 0x3fff) << 4;
  constexpr u32 kWidths[] = {kChunk, 128, 64, 32};
  const u32 width = kWidths[descriptor >> 62];
  const u32 span = width / 2;  // values in one line of the swizzle pattern
  for (int index = first; index < end; index += transposed ? 8 : 1) {
    for (int k = 0; k < kDepth; k += transposed ? 1 : 8) {
      u32 offset;
      if (width == kChunk) {
        offset = index / 8 * stride + k / 8 * leading + (transposed ? k : index) % 8 * kChunk;
      } else if (transposed) {
        offset = index / span * leading + k / 8 * stride + k % 8 * width + index % span * 2;
      } else {
        offset = index / 8 * stride + index % 8 * width + k * 2;
      }
      visit(swizzled(start + offset, width), index, k);
    }
  }
}

void read_operand(Element element, u64 descriptor, bool transposed, int count,
                  float (*values)[kDepth]) {
  for_each_operand_chunk(descriptor, transposed, 0, count, [&](u32 address, int index, int k) {
    const u16* const chunk = reinterpret_cast<const u16*>(shared_pointer(address));
    float* const first = &values[index][k];
    for (int i = 0; i < 8; ++i) first[transposed ? i * kDepth : i] = widen(element, chunk[i]);
  });
}

// A line of 32 e4m3 terms. The exponent of a zero is far below any other.
struct Fp8Line {
  float values[2 * kDepth];
  int exponents[2 * kDepth];

  void set(int k, const void* bytes, int count) {
    for (int i = 0; i < count; ++i) {
      const u8 bits = static_cast<const u8*>(bytes)[i];
      values[k + i] = e4m3_to_float(bits);
      exponents[k + i] = bits & 0x7f ? std::max(bits >> 3 & 15, 1) - 7 : -1000;
    }
  }
};

// Hopper aligns the products and the accumulator to the largest of their exponents, and cuts each
// of them, and then the sum, to 13 fraction bits.
float fp8_dot(const Fp8Line& a, const Fp8Line& b, float sum) {
  constexpr int kBits = 13;
  int top = sum == 0 ? -100 : std::max(int(std::bit_cast<u32>(sum) >> 23 & 255) - 127, -100);
  for (int k = 0; k < 2 * kDepth; ++k) top = std::max(top, a.exponents[k] + b.exponents[k]);
  const float up = __builtin_ldexpf(1, kBits - top);
  float total = __builtin_truncf(sum * up);
  for (int k = 0; k < 2 * kDepth; ++k) total += __builtin_truncf(a.values[k] * b.values[k] * up);
  return std::bit_cast<float>(std::bit_cast<u32>(total / up) & -1u << (23 - kBits));
}

void multiply_fp8(const Wgmma& wgmma) {
  static Fp8Line a[4 * kWarpRows], b[kMaxColumns];
  const auto read = [](u64 descriptor, int count, Fp8Line* lines) {
    for_each_operand_chunk(descriptor, false, 0, count, [&](u32 address, int index, int k) {
      lines[index].set(2 * k, shared_pointer(address), kChunk);
    });
  };
  const auto row_of = [](int thread) { return thread / kLanes * kWarpRows + thread % kLanes / 4; };
  if (!wgmma.a_in_registers) read(wgmma.a, 4 * kWarpRows, a);
  for (int i = 0; i < 4 * kWarpgroupThreads * wgmma.a_in_registers; ++i) {
    const int thread = i / 4, word = i % 4;
    a[row_of(thread) + 8 * (word % 2)].set(4 * (thread % 4) + 16 * (word / 2),
                                           &wgmma.a_registers[thread][word], 4);
  }
  read(wgmma.b, wgmma.form.columns, b);
  for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
    for (int i = 0; i < wgmma.form.columns / 2; ++i) {
      float& d = wgmma.d[thread][i];
      d = fp8_dot(a[row_of(thread) + 8 * (i / 2 % 2)], b[i / 4 * 8 + thread % 4 * 2 + i % 2],
                  wgmma.form.accumulate ? d : 0);
    }
  }
}

void multiply_warpgroup(const Wgmma& wgmma) {
  const WgmmaForm& form = wgmma.form;
  if (form.element == Element::kE4m3) return multiply_fp8(wgmma);
  // Static, to keep the fibers' stacks small.
  static float a[4 * kWarpRows][kDepth], b[kMaxColumns][kDepth];
  static float b_of_quad[4][kMaxColumns / 2 / kVector][kDepth][kVector];
  if (wgmma.a_in_registers) {
    for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
      unpack_a(form.element, thread % kLanes, wgmma.a_registers[thread],
               a + thread / kLanes * kWarpRows);
    }
  } else {
    read_operand(form.element, wgmma.a, form.transpose_a, 4 * kWarpRows, a);
  }
  read_operand(form.element, wgmma.b, form.transpose_b, form.columns, b);

  // B in the order of a thread's registers, so that the products need no rearranging.
  const int count = form.columns / 2, vectors = (count + kVector - 1) / kVector;
  for (int q = 0; q < 4; ++q) {
    for (int v = 0; v < vectors; ++v) {
      const auto* const column = b + 16 * v + 2 * q;
      for (int k = 0; k < kDepth; ++k) {
        for (int i = 0; i < kVector; ++i) b_of_quad[q][v][k][i] = column[i / 4 * 8 + i % 2][k];
      }
    }
  }
  for (int quad = 0; quad < kWarpgroupThreads / 4; ++quad) {
    const auto* const row = a + quad / 8 * kWarpRows + quad % 8;
    Floats rows[kDepth];
    for (int k = 0; k < kDepth; ++k) {
      const float upper = row[0][k], lower = row[8][k];
      rows[k] = Floats{upper, upper, lower, lower, upper, upper, lower, lower};
    }
    for (int q = 0; q < 4; ++q) {
      for (int v = 0; v < vectors; ++v) {
        const Floats* const columns = reinterpret_cast<const Floats*>(b_of_quad[q][v]);
        Floats sum = {};
        for (int k = 0; k < kDepth; ++k) sum += rows[k] * columns[k];
        float* const d = wgmma.d[4 * quad + q] + v * kVector;
        if ((v + 1) * kVector <= count) {
          Floats& whole = *reinterpret_cast<Floats*>(d);
          whole = form.accumulate ? whole + sum : sum;
        } else {
          for (int i = 0; i < kVector / 2; ++i) d[i] = form.accumulate ? d[i] + sum[i] : sum[i];
        }
      }
    }
  }
}

int warpgroup_index() { return self->index / kWarpgroupThreads; }

Warpgroup& own_warpgroup() {
  if (warpgroup_index() >= int(self->block->warpgroups.size())) {
    fail("wgmma needs a whole warpgroup of 128 threads");
  }
  return self->block->warpgroups[warpgroup_index()];
}

void start_reading(const Wgmma& wgmma, u64 descriptor, bool transposed, int first, int end) {
  constexpr u64 kModelledBits = 0xc0003fff3fff3fff;
  if (descriptor & ~kModelledBits) {
    fail("the descriptor %#llx has reserved bits or a base offset set", descriptor);
  }
  // compute-sanitizer ignores the strides, and checks as many bytes as the operand would fill.
  check_shared((descriptor & 0x3fff) << 4, end * kDepth * sizeof(u16), kChunk);
  for_each_operand_chunk(descriptor, transposed, first, end, [&](u32 address, int, int) {
    check_shared(address, kChunk, kChunk);
    touch(address, kChunk, Access::kWgmmaRead, kFirstWarpgroupAgent + warpgroup_index(), wgmma.id);
  });
}

bool same_form(const WgmmaForm& a, const WgmmaForm& b) {
  return a.element == b.element && a.columns == b.columns && a.transpose_a == b.transpose_a &&
         a.transpose_b == b.transpose_b && a.accumulate == b.accumulate;
}

}  // namespace

void mma(Element element, float* d, const u32* a, u32 b0, u32 b1) {
  ENTER();
  check_registers(a, 16, false);
  check_registers(d, 16, true);
  MmaOperands operands{d, a, {b0, b1}};
  meet_all("mma", operands, [&](Slots<MmaOperands> slots) { multiply_warp(element, slots); });
}

// Only notes the operands. The first thread to get here starts the record and the others add to it.
void wgmma(WgmmaForm form, float* d, const u32* a_registers, u64 a, u64 b) {
  ENTER();
  if (form.element == Element::kTf32 || form.columns % 8 || form.columns > kMaxColumns) {
    fail("there is no wgmma of this type with %d columns", form.columns);
  }
  if (!self->wgmma_fence) fail("the first wgmma needs a wgmma_fence before it");
  Warpgroup& group = own_warpgroup();
  const size_t position = self->wgmma_groups.issued++ - group.finished_ids.size();
  if (position == group.queue.size()) {
    group.queue.push_back({++last_wgmma_id, form, a_registers != nullptr, a, b, self->site});
    start_reading(group.queue.back(), b, form.transpose_b, 0, form.columns);
  }
  Wgmma& wgmma = group.queue[position];
  if (!same_form(wgmma.form, form) || wgmma.a != a || wgmma.b != b) {
    fail("the threads of a warpgroup disagree on a wgmma's form or descriptors; another is%s",
         location(wgmma.site).c_str());
  }
  const int thread = self->index % kWarpgroupThreads, warp = thread / kLanes;
  lend_registers(d, form.columns / 2, wgmma.id, true, form.accumulate);
  wgmma.d[thread] = d;
  if (a_registers) {
    lend_registers(a_registers, 4, wgmma.id, false, true);
    std::copy_n(a_registers, 4, wgmma.a_registers[thread]);
  } else if (!(wgmma.warps >> warp & 1)) {
    start_reading(wgmma, a, form.transpose_a, warp * kWarpRows, (warp + 1) * kWarpRows);
  }
  wgmma.warps |= 1u << warp;
  if (++wgmma.threads == kWarpgroupThreads) wake(std::exchange(group.waiting_warps, 0));
}

void wgmma_fence() {
  ENTER();
  meet_all("wgmma_fence", self->wgmma_fence, [](Slots<u32> fences) {
    ++last_wgmma_id;
    for (int lane = 0; lane < kLanes; ++lane) fences[lane] = last_wgmma_id;
  });
}

void wgmma_commit() {
  ENTER();
  meet_all("wgmma_commit");
  self->wgmma_groups.commit();
}

// A wgmma ends for its whole warpgroup at once, so one warp's wait frees its shared memory.
void wgmma_wait(int pending) {
  ENTER();
  meet_all("wgmma_wait");
  Warpgroup& group = own_warpgroup();
  const u32 due = self->wgmma_groups.due(pending);
  if (!due) return;
  wait_until(
      [&] {
        while (group.finished_ids.size() < due &&
               group.queue.front().threads == kWarpgroupThreads) {
          multiply_warpgroup(group.queue.front());
          group.finished_ids.push_back(group.queue.front().id);
          group.queue.pop_front();
        }
        if (group.finished_ids.size() >= due) return true;
        group.waiting_warps |= 1u << self->warp->index;
        return false;
      },
      [&] {
        return text("for a wgmma that %d of 128 threads have issued", group.queue.front().threads);
      });
  self->awaited_wgmma = std::max(self->awaited_wgmma, group.finished_ids[due - 1]);
  u32& known = self->warp->clock.of[kFirstWarpgroupAgent + warpgroup_index()];
  known = std::max(known, self->awaited_wgmma);
}

void leave_wgmmas() {
  const u32 issued = self->wgmma_groups.issued;
  if (issued && issued > own_warpgroup().finished_ids.size()) fail("exits with a wgmma in flight");
}

}  // namespace emulator
