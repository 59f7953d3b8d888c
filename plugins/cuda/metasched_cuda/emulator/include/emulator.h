// What the runtime offers to the headers that stand in for CUDA's.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

namespace emulator {

constexpr int kWarpSize = 32;

struct Device {
  int major, minor;
  size_t max_shared_bytes;
  bool has_wgmma;
};

// Host calls. A launch that returns false leaves its reason in fault_kind and fault_reason.

struct Launch {
  const Device* device;
  dim3 grid, block;
  size_t dynamic_shared_bytes;
  size_t max_shared_bytes;
  void (*run_thread)(const Launch&);
  void (*kernel)();
  void** arguments;
};

bool launch(const Launch& launch);
void* allocate(size_t bytes);
bool release(void* address);
bool is_allocated(const void* address, size_t bytes);
const char* fault_kind();
const char* fault_reason();

// Device calls. A source line tells one barrier, shuffle or array from another.

void* static_shared(const char* name, size_t bytes, int line = __builtin_LINE());
void* dynamic_shared();
void barrier(int line);
void named_barrier(unsigned id, unsigned count, int line);
void warp_barrier(unsigned mask, int line);
[[noreturn]] void trap(int line);
long long cycles();
int lane();
unsigned active_mask(int line);
uint64_t shuffle(unsigned mask, uint64_t value, int source_lane, int line);

enum class Element { f16, bf16, f32, s8, u8, s32, tf32, e4m3 };

// Conversions for f16 and bf16, rounding to nearest even.
[[gnu::const]] uint16_t narrow(Element format, double value);
[[gnu::const]] float widen(Element format, uint16_t bits);

// A whole 16x16 matrix, in row-major order. Only the copy in a warp's first lane holds data.
union Tile {
  float real[16][16];
  int32_t integer[16][16];
};

struct Matrix {
  const void* address;
  unsigned leading_dimension;
  Element element;
  bool column_major;
};

void fill_tile(Tile& tile, Element element, double value, int line);
void load_tile(Tile& tile, Matrix matrix, int line);
void store_tile(const Tile& tile, Matrix matrix, int line);
void multiply_tiles(Tile& d, const Tile& a, const Tile& b, const Tile& c, Element sum, int line);

// PTX. It addresses shared memory with 32 bits.

struct Registers {
  uint32_t words[4];
};

uint32_t shared_address(const void* pointer);
Registers load_matrices(int count, bool transposed, uint32_t row, int line);
Registers multiply_fragments(Element left, Element right, const uint32_t* a, const uint32_t* b,
                             const void* c, int line);
void start_copy(uint32_t to, const void* from, int bytes, int source_bytes, int line);
void commit_copies();
void await_copies(int pending_groups);
void store_shared(uint32_t to, const uint32_t* words, int count, int line);

void init_mbarrier(uint32_t address, uint32_t count, int line);
void arrive_at_mbarrier(uint32_t address, uint32_t expected_bytes, int line);
void await_mbarrier(uint32_t address, uint32_t parity, int line);
void fence_async_proxy(int line);

struct Box {
  const void* map;
  int rank;
  const int32_t* corner;
  uint32_t shared;
};

void load_box(Box box, uint32_t mbarrier, int line);
void store_box(Box box, int line);
void commit_stores();
void await_stores(int pending_groups, bool only_reads);

struct Operand {
  Element element;
  uint64_t descriptor;
  const uint32_t* registers;  // In place of the descriptor, or null.
  int scale;
  bool transposed;
};

struct Product {
  int n;
  void* const* sums;  // This thread's n / 2 registers.
  Operand a, b;
  bool accumulates;
};

void fence_products(int line);
void start_product(const Product& product, int line);
void commit_products(int line);
void await_products(int pending_groups, int line);

}  // namespace emulator
