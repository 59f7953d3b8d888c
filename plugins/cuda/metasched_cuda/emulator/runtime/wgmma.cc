// wgmma, with the layouts that a recording of an H100 shows.
//
// Each thread leaves its operands here, and the last of the warpgroup to come works out the sums of
// all 128. Their registers are then watched, until each thread has waited for them.
#include <math.h>
#include <string.h>

#include <algorithm>

#include "runtime.h"

namespace emulator {
namespace {

constexpr int kRows = 64, kMaxColumns = 256;
constexpr int kDepthBytes = 32;  // One instruction sums over so much of each row.
constexpr int kPiece = 16;

// Adjacent registers that a wgmma has summed into.
struct Sums {
  const char *begin, *end;
  uint32_t time;
  int line;
  bool needs_fence;
};

struct Member {
  const Product* product;
  std::vector<Sums> sums;
  Groups groups;
  uint32_t awaited;
  bool has_fenced;
};

struct Warpgroup {
  int arrived;
  int line;
  const Product* first;
};

Member members[kMaxThreads];
Warpgroup warpgroups[kMaxThreads / kWarpgroupSize];
bool is_used;

Actor wgmma_actor() { return actor_for(Role::wgmma, running.actor / kWarpgroupSize); }

bool is_integer(Element element) { return element == Element::s8 || element == Element::u8; }

int size_of(Element element) {
  if (element == Element::tf32) return 4;
  return element == Element::f16 || element == Element::bf16 ? 2 : 1;
}

float widen_e4m3(uint8_t bits) {
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  float magnitude = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
  return bits & 0x80 ? -magnitude : magnitude;
}

// A float holds any sum of 32 products of 8-bit integers exactly.
float value_at(const void* address, Element element) {
  switch (element) {
    case Element::s8: return *static_cast<const int8_t*>(address);
    case Element::u8: return *static_cast<const uint8_t*>(address);
    case Element::e4m3: return widen_e4m3(*static_cast<const uint8_t*>(address));
    case Element::tf32:
      return __builtin_bit_cast(float, *static_cast<const uint32_t*>(address) & 0xffffe000);
    default: return widen(element, *static_cast<const uint16_t*>(address));
  }
}

// An operand as [k][row], where B's rows are the columns of the sums.
using Values = float[kDepthBytes][kMaxColumns];

struct Descriptor {
  uint32_t start, leading, stride, width;

  explicit Descriptor(uint64_t bits)
      : start(described_address((bits & 0x3fff) << 4)),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        width(bits >> 62 ? 256 >> (bits >> 62) : kPiece) {}

  // Memory holds lines, in groups of eight: one for each row or, if transposed, for each k.
  uint32_t address(uint32_t line, uint32_t byte, bool transposed) const {
    bool swaps = transposed && width == kPiece;
    uint32_t next_group = swaps ? leading : stride, next_span = swaps ? stride : leading;
    uint32_t offset = line / 8 * next_group + line % 8 * width;
    return swizzled(start + offset + byte / width * next_span + byte % width, width);
  }
};

void read_shared(Values& values, const Operand& operand, int rows, int line) {
  if (operand.descriptor >> 49 & 7) {
    fault("not-emulated", "a descriptor on line %d has a base offset", line);
  }
  Descriptor descriptor(operand.descriptor);
  int size = size_of(operand.element);
  int lines = operand.transposed ? kDepthBytes / size : rows;
  uint32_t line_bytes = operand.transposed ? rows * size : kDepthBytes;
  uint32_t width = descriptor.width, excess = descriptor.start % width;
  if (excess && excess + line_bytes > width) {
    fault("misaligned", "a descriptor on line %d starts %u bytes into a swizzled row of %u, which "
          "its %u bytes overrun", line, excess, width, line_bytes);
  }
  if (lines > 8 && descriptor.stride % width) {
    fault("misaligned", "a descriptor on line %d has a stride of %u bytes, and swizzled rows of %u",
          line, descriptor.stride, width);
  }
  for (int i = 0; i < lines; ++i) {
    for (uint32_t byte = 0; byte < line_bytes; byte += kPiece) {
      const char* piece = shared_pointer(descriptor.address(i, byte, operand.transposed));
      check_read(piece, kPiece, wgmma_actor());
      for (int at = 0, j = byte / size; at < kPiece; at += size, ++j) {
        float& value = operand.transposed ? values[i][j] : values[j][i];
        value = operand.scale * value_at(piece + at, operand.element);
      }
    }
  }
}

// A thread holds parts of this row and of the eighth after it, both of A and of the sums.
int upper_row(int thread) { return thread / kWarpSize * 16 + thread % kWarpSize / 4; }

void read_registers(Values& values, const Member* group) {
  for (int thread = 0; thread < kWarpgroupSize; ++thread) {
    const Operand& a = group[thread].product->a;
    int size = size_of(a.element);
    for (int byte = 0; byte < kPiece; byte += size) {
      int word = byte / 4, k = (word / 2 * kPiece + thread % 4 * 4 + byte % 4) / size;
      float value = value_at(reinterpret_cast<const char*>(a.registers) + byte, a.element);
      values[k][upper_row(thread) + word % 2 * 8] = a.scale * value;
    }
  }
}

template <typename Sum>
void multiply(const Member* group, const Values& a, const Values& b) {
  const Product& shape = *group->product;
  int depth = kDepthBytes / size_of(shape.a.element);
  for (int row = 0; row < kRows; ++row) {
    const Member* holders = group + row / 16 * kWarpSize + row % 8 * 4;
    for (int first = 0; first < shape.n; first += 8) {
      float products[8] = {};
      for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
        for (int j = 0; j < 8; ++j) products[j] += a[k][row] * b[k][first + j];
      }
      for (int j = 0; j < 8; ++j) {
        void* place = holders[j / 2].product->sums[first / 2 + row / 8 % 2 * 2 + j % 2];
        Sum& sum = *static_cast<Sum*>(place);
        sum = (shape.accumulates ? sum : 0) + Sum(products[j]);
      }
    }
  }
}

void watch_sums(Member& member, int line) {
  void* const* places = member.product->sums;
  for (int i = 0, count = member.product->n / 2; i < count;) {
    const char *begin = static_cast<char*>(places[i]), *end = begin;
    for (; i < count && places[i] == end; ++i) end += 4;
    auto is_same = [=](const Sums& sums) { return sums.begin == begin && sums.end == end; };
    auto found = std::find_if(member.sums.begin(), member.sums.end(), is_same);
    if (found == member.sums.end()) found = member.sums.insert(found, Sums{});
    if (found->needs_fence) {
      fault("missing-fence", "the wgmma on line %d has no wgmma.fence after an access to its sums",
            line);
    }
    *found = {begin, end, now, line, false};
  }
}

void run_product(Member* group, int line) {
  static Values a, b;
  const Product& product = *group->product;
  begin_async(wgmma_actor());
  product.a.registers ? read_registers(a, group) : read_shared(a, product.a, kRows, line);
  read_shared(b, product.b, product.n, line);
  is_integer(product.a.element) ? multiply<int32_t>(group, a, b) : multiply<float>(group, a, b);
  for (int thread = 0; thread < kWarpgroupSize; ++thread) watch_sums(group[thread], line);
  has_sums = true;
  tick();
}

Member& enter(int line) {
  if (!current_device().has_wgmma) {
    fault("illegal-instruction", "the wgmma on line %d needs sm_90a", line);
  }
  is_used = true;
  converge_warp({}, line);
  return members[running.actor];
}

bool agree(const Product& x, const Product& y) {
  return x.n == y.n && x.accumulates == y.accumulates && x.a.descriptor == y.a.descriptor &&
         x.b.descriptor == y.b.descriptor;
}

}  // namespace

void fence_products(int line) {
  Member& self = enter(line);
  self.has_fenced = true;
  for (Sums& sums : self.sums) sums.needs_fence = false;
}

void start_product(const Product& product, int line) {
  Member& self = enter(line);
  int step = is_integer(product.a.element) && product.n > 32 ? 16 : 8;
  if (product.n % step || product.n > kMaxColumns) {
    fault("illegal-instruction", "the wgmma on line %d cannot have %d columns", line, product.n);
  }
  if (!self.has_fenced) fault("missing-fence", "the wgmma on line %d follows no wgmma.fence", line);
  self.product = &product;
  Warpgroup& group = warpgroups[running.actor / kWarpgroupSize];
  if (group.arrived == 0) group = {0, line, &product};
  if (group.line != line || !agree(product, *group.first)) {
    fault("divergence", "its wgmma on line %d differs from that of others in its warpgroup", line);
  }
  if (++group.arrived < kWarpgroupSize) {
    return wait_for(&group, "divergence", "the other threads of its wgmma", line);
  }
  group.arrived = 0;
  run_product(&self - running.actor % kWarpgroupSize, line);
  notify(&group);
}

void commit_products(int line) { enter(line).groups.commit(); }

void await_products(int pending_groups, int line) {
  Member& self = enter(line);
  self.awaited = std::max(self.awaited, self.groups.all_but(pending_groups));
  learn(wgmma_actor(), self.awaited);
}

void check_sums(const char* verb, const void* address, size_t bytes) {
  Member& self = members[running.actor];
  const char* begin = static_cast<const char*>(address);
  for (Sums& sums : self.sums) {
    if (begin >= sums.end || begin + bytes <= sums.begin) continue;
    if (sums.time > self.awaited) {
      fault("unawaited-sum", "%s a sum of the wgmma on line %d, before the wait for its group",
            verb, sums.line);
    }
    sums.needs_fence = true;
  }
}

void forget_products() {
  if (!is_used) return;
  std::fill(std::begin(members), std::end(members), Member{});
  std::fill(std::begin(warpgroups), std::end(warpgroups), Warpgroup{});
  is_used = has_sums = false;
}

}  // namespace emulator
