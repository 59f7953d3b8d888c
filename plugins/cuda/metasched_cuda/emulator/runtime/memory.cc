// Device memory, and the checks made on each access to it.
//
// Two accesses are concurrent if nothing orders them (see order.cc) or, in global memory, if
// different blocks make them. Each cell of memory remembers enough accesses to find any concurrent
// pair, whichever of the two ran first.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t kMaxStaticShared = 48 * 1024;
// Address space left empty around each region, so that a stray index does not land in another.
constexpr size_t kGap = 64 << 20;
// The same for 32-bit shared addresses: each region starts in the middle of so many.
constexpr uint32_t kWindow = 16 << 20;
// As on a GPU, the first region starts at this address. It is the period of the widest swizzle too.
constexpr uint32_t kSharedAlignment = 1024;

struct Cell {
  Access read, write;
  Access rival;  // A write of the same value, concurrent with `write`.
  uint32_t earlier;  // Where other actors' reads are in `earlier_reads`, or 0.
};

// Shared memory lists every reader since `settled`, as a writer may have waited for each in turn.
// Global memory, which is far larger, notes only that there were several.
struct EarlierRead {
  Access read;
  uint32_t earlier;
};

struct Region {
  char* base;
  size_t bytes;
  const char* name;
  bool shared;
  int line;  // Where a static shared array is declared.
  uint32_t window = 0;  // Where it starts in shared memory's own addresses.
  // A cell covers 2^cell_shift bytes, and shrinks to fit the narrowest access.
  int cell_shift = 2;
  std::vector<Cell> cells = {};

  bool holds(const void* address, size_t size) const {
    size_t offset = uintptr_t(address) - uintptr_t(base);
    return offset < bytes && size <= bytes - offset;
  }
};

// A write that is concurrent with another. It is a race unless it leaves the value as it was.
struct ContestedWrite {
  const char* address;
  size_t bytes;
  char before[4];
  Access rival;
};

std::vector<Region> regions;  // Shared ones first, as they take the most accesses.
std::vector<ContestedWrite> contested;
std::vector<EarlierRead> earlier_reads;
size_t static_bytes, dynamic_bytes, shared_limit;
char* dynamic_base;

// Held until the interval ends: if a write comes by then, the real fault is a missing barrier.
struct {
  const char* address;
  Actor actor;
} uninitialised_read;

char* map_region(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return nullptr;
  void* span = mmap(nullptr, bytes + 2 * kGap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (span == MAP_FAILED) return nullptr;
  char* base = static_cast<char*>(span) + kGap;
  if (mprotect(base, bytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(span, bytes + 2 * kGap);
    return nullptr;
  }
  return static_cast<char*>(memset(base, 0xff, bytes));  // A NaN in every float type.
}

void unmap_region(const Region& region) { munmap(region.base - kGap, region.bytes + 2 * kGap); }

char* add_shared(const char* name, size_t bytes, int line) {
  if (static_bytes > kMaxStaticShared) {
    fault("launch-limit", "%zu bytes of static shared memory exceed %zu", static_bytes,
          kMaxStaticShared);
  }
  if (static_bytes + dynamic_bytes > shared_limit) {
    fault("launch-limit", "%zu bytes of shared memory exceed %zu", static_bytes + dynamic_bytes,
          shared_limit);
  }
  char* base = map_region(bytes);
  if (!base) fault("launch-limit", "the host has no room for %s", name);
  // The low bits run on from one region to the next, so that a descriptor tells them apart.
  uint32_t window = kSharedAlignment;
  if (!regions.empty() && regions.front().shared) {
    window = regions.front().window + regions.front().bytes + kWindow;
    window += -window % kSharedAlignment;
  }
  regions.insert(regions.begin(), {base, bytes, name, true, line, window});
  return base;
}

struct Place {
  char text[192];
};

Place place_of(const void* address) {
  Place place = {"an address far from any buffer"};
  for (const Region& region : regions) {
    ptrdiff_t offset = uintptr_t(address) - uintptr_t(region.base);
    if (offset < -ptrdiff_t(kGap) || offset >= ptrdiff_t(region.bytes + kGap)) continue;
    snprintf(place.text, sizeof place.text, "byte %td of %s (%zu bytes)", offset, region.name,
             region.bytes);
  }
  return place;
}

[[noreturn]] void race(const char* verb, const void* address, Access other, const char* deed) {
  if (is_async(other.actor) && other.time >= block_start) {
    bool is_read = strcmp(deed, "reads") == 0;
    fault(is_read ? "buffer-in-use" : "unawaited-copy",
          "%s %s, which %s %s, and is not ordered after a wait for that", verb,
          place_of(address).text, name_of(other.actor).text, deed);
  }
  fault("data-race", "%s %s, which %s%s%s %s with no barrier in between", verb,
        place_of(address).text, name_of(other.actor).text,
        other.time < block_start ? " of another block" : "",
        other.several ? ", among others," : "", deed);
}

[[gnu::noinline]] void fit_cells(Region& region, size_t offset, size_t bytes) {
  int shift = std::min(region.cell_shift, __builtin_ctzl(offset | bytes));
  std::vector<Cell> cells(((region.bytes - 1) >> shift) + 1);
  if (!region.cells.empty()) {
    int split = region.cell_shift - shift;
    for (size_t i = 0; i < cells.size(); ++i) cells[i] = region.cells[i >> split];
  }
  region.cells = std::move(cells);
  region.cell_shift = shift;
}

template <typename Visit>
[[gnu::always_inline]]
inline void for_each_cell(const char* verb, const void* address, size_t bytes, Visit visit) {
  if (uintptr_t(address) - uintptr_t(running.stack) < kStackBytes) {
    if (has_sums) check_sums(verb, address, bytes);
    return;
  }
  for (Region& region : regions) {
    if (!region.holds(address, bytes)) continue;
    size_t offset = static_cast<const char*>(address) - region.base;
    if (region.cells.empty() || (offset | bytes) & ((1 << region.cell_shift) - 1)) {
      fit_cells(region, offset, bytes);
    }
    int shift = region.cell_shift;
    for (size_t end = offset + bytes; offset < end; offset += 1 << shift) {
      visit(region, region.cells[offset >> shift], region.base + offset);
    }
    return;
  }
  fault("out-of-bounds", "%s %zu bytes at %s", verb, bytes, place_of(address).text);
}

inline bool concurrent(const Region& region, Access past, Actor actor) {
  if (past.time < settled) return !region.shared && past.time != 0 && past.time < block_start;
  return uses_clocks ? !precedes(past, actor) : past.actor != actor || past.several;
}

[[gnu::noinline]] void keep_read(Cell& cell) {
  earlier_reads.push_back({cell.read, cell.earlier});
  cell.earlier = earlier_reads.size();
}

inline void note_read(const Region& region, Cell& cell, Actor actor) {
  if (!region.shared) {
    if (concurrent(region, cell.read, actor)) {
      cell.read.several = true;
      return;
    }
  } else if (cell.read.time < settled) {
    cell.earlier = 0;
  } else if (cell.read.actor != actor) {
    keep_read(cell);
  }
  cell.read = {now, actor, false};
}

inline void require_reads_over(const Region& region, Cell& cell, const char* at, Actor actor) {
  if (concurrent(region, cell.read, actor)) race("writes", at, cell.read, "reads");
  while (cell.earlier && cell.read.time >= settled) {
    auto [read, earlier] = earlier_reads[cell.earlier - 1];
    if (concurrent(region, read, actor)) race("writes", at, read, "reads");
    cell.earlier = earlier;
  }
}

void require_fenced(const void* address, Access write, Actor actor) {
  if (write.time < block_start || is_async(write.actor) || is_fenced(write, actor)) return;
  fault("missing-fence", "%s reads %s, which %s writes with no fence.proxy.async in between",
        name_of(actor).text, place_of(address).text, name_of(write.actor).text);
}

inline void require_landed(const char* verb, const void* address, Access write) {
  if (!write.in_flight || write.time < block_start) return;
  fault("unawaited-copy", "%s %s, before %s has waited for its cp.async to there", verb,
        place_of(address).text, name_of(write.actor).text);
}

}  // namespace

void check_read(const void* address, size_t bytes, Actor actor) {
  for_each_cell("reads", address, bytes, [=](Region& region, Cell& cell, const char* at) {
    require_landed("reads", at, cell.write);
    if (concurrent(region, cell.write, actor)) race("reads", at, cell.write, "writes");
    if (is_async(actor)) require_fenced(at, cell.write, actor);
    if (region.shared && cell.write.time < block_start && !uninitialised_read.address) {
      uninitialised_read = {at, running.actor};
    }
    // Whatever would race with reading back one's own write also races with that write.
    if (cell.write.time != now) note_read(region, cell, actor);
  });
}

void check_write(const void* address, size_t bytes, Actor actor) {
  settle_writes();
  for_each_cell("writes", address, bytes, [=](Region& region, Cell& cell, const char* at) {
    require_landed("writes", at, cell.write);
    require_reads_over(region, cell, at, actor);
    if (role_of(cell.write.actor) == Role::load && concurrent(region, cell.write, actor)) {
      race("writes", at, cell.write, "writes");
    }
    if (!concurrent(region, cell.rival, actor)) cell.rival = cell.write;
    if (concurrent(region, cell.rival, actor)) {
      // The check comes before the store, so the new value can only be seen later.
      contested.push_back({at, size_t(1) << region.cell_shift, {}, cell.rival});
      memcpy(contested.back().before, at, contested.back().bytes);
    }
    cell.write = {now, actor, false};
  });
}

void settle_writes() {
  for (const ContestedWrite& write : contested) {
    if (memcmp(write.address, write.before, write.bytes) != 0) {
      race("writes", write.address, write.rival, "sets to another value");
    }
  }
  contested.clear();
}

void check_alignment(const void* address, size_t alignment, const char* what, int line) {
  if (size_t excess = uintptr_t(address) % alignment) {
    fault("misaligned", "%s on line %d is %zu bytes past a multiple of %zu", what, line, excess,
          alignment);
  }
}

void set_in_flight(const void* address, size_t bytes, bool is_in_flight) {
  for_each_cell("writes", address, bytes,
                [=](Region&, Cell& cell, const char*) { cell.write.in_flight = is_in_flight; });
}

uint32_t shared_address(const void* pointer) {
  for (const Region& region : regions) {
    uintptr_t offset = uintptr_t(pointer) - uintptr_t(region.base);
    if (region.shared && offset + kWindow / 2 < kWindow) return region.window + offset;
  }
  fault("out-of-bounds", "takes %s for shared memory", place_of(pointer).text);
}

char* shared_pointer(uint32_t address) {
  for (const Region& region : regions) {
    if (!region.shared || address - region.window + kWindow / 2 >= kWindow) continue;
    return region.base + int32_t(address - region.window);
  }
  fault("out-of-bounds", "%#x is no address in shared memory", address);
}

uint32_t described_address(uint32_t low_bits) {
  for (const Region& region : regions) {
    uint32_t offset = (low_bits - region.window) % kDescribedBytes;
    if (region.shared && offset < region.bytes) return region.window + offset;
  }
  fault("out-of-bounds", "a descriptor starts at %#x, which is not in shared memory", low_bits);
}

void begin_launch(const Launch& launch) {
  reset_time();
  static_bytes = 0;
  dynamic_bytes = launch.dynamic_shared_bytes;
  shared_limit = launch.max_shared_bytes;
  dynamic_base = add_shared("dynamic shared memory", dynamic_bytes, 0);
}

void begin_block() {
  block_start = settled = ++now;
  earlier_reads.clear();
}

bool is_shared(const void* address) {
  auto holds = [=](const Region& region) { return region.shared && region.holds(address, 1); };
  return std::any_of(regions.begin(), regions.end(), holds);
}

void end_interval() {
  settle_requests();
  if (uninitialised_read.address) {
    running.actor = uninitialised_read.actor;
    fault("uninitialised-read", "reads %s, which nothing in this block has written",
          place_of(uninitialised_read.address).text);
  }
  order_block();
  if (settled == now) earlier_reads.clear();
}

void end_launch() {
  while (!regions.empty() && regions.front().shared) {
    unmap_region(regions.front());
    regions.erase(regions.begin());
  }
  for (Region& region : regions) region.cells = std::vector<Cell>();
  contested.clear();
  uninitialised_read = {};
}

void* static_shared(const char* name, size_t bytes, int line) {
  for (const Region& region : regions) {
    if (region.line == line && region.name == name) return region.base;
  }
  static_bytes += bytes;
  return add_shared(name, bytes, line);
}

void store_shared(uint32_t to, const uint32_t* words, int count, int line) {
  char* address = shared_pointer(to);
  check_alignment(address, count * sizeof *words, "the st.shared", line);
  check_write(address, count * sizeof *words, running.actor);
  memcpy(address, words, count * sizeof *words);
}

void* dynamic_shared() { return dynamic_base; }

void* allocate(size_t bytes) {
  std::lock_guard lock(device_mutex);
  char* base = map_region(bytes);
  if (base) regions.push_back({base, bytes, "a global buffer", false, 0});
  return base;
}

bool release(void* address) {
  std::lock_guard lock(device_mutex);
  auto starts_here = [=](const Region& region) { return region.base == address; };
  auto found = std::find_if(regions.begin(), regions.end(), starts_here);
  if (found == regions.end()) return false;
  unmap_region(*found);
  regions.erase(found);
  return true;
}

bool is_allocated(const void* address, size_t bytes) {
  std::lock_guard lock(device_mutex);
  auto holds = [=](const Region& region) { return region.holds(address, bytes); };
  return bytes == 0 || std::any_of(regions.begin(), regions.end(), holds);
}

// The caller keeps it, and may free it at any time. So it replaces those that it overlaps.
extern "C" void emulator_borrow(char* base, size_t bytes) {
  std::lock_guard lock(device_mutex);
  auto overlaps = [=](const Region& x) { return x.base < base + bytes && base < x.base + x.bytes; };
  regions.erase(std::remove_if(regions.begin(), regions.end(), overlaps), regions.end());
  regions.push_back({base, bytes, "a caller's buffer", false, 0});
}

}  // namespace emulator
