// The PTX instructions that the emulator knows. ptx.py turns each `asm` into one of these calls.
#pragma once

#include "device_functions.h"

__device__ inline size_t __cvta_generic_to_shared(const void* address) {
  return emulator::shared_address(address);
}

namespace emulator::ptx {

// A call of this that is not optimised away stops the compiler, which quotes it.
[[gnu::error("the emulator does not know this PTX")]] void unknown(const char* opcode);

// A 32-bit operand, of whatever type the C++ gave it.
struct Word {
  uint32_t bits;
  template <typename T>
  __device__ Word(T value) : bits(__builtin_bit_cast(uint32_t, value)) {}
};

// A generic address, given as a pointer or as a number.
struct Address {
  const void* pointer;
  __device__ Address(const void* pointer) : pointer(pointer) {}
  __device__ Address(uint64_t number) : pointer(reinterpret_cast<const void*>(number)) {}
};

// A 32-bit register that an instruction writes after it has returned.
struct Place {
  void* address;
  template <typename T, typename = std::enable_if_t<sizeof(T) == 4>>
  __device__ Place(T& variable) : address(&variable) {}
};

// A destination in a vector expression such as {%0, %1}.
template <typename T>
struct Out {
  T* place;
  __device__ Out(T& variable) : place(&variable) {}
};

template <int count, bool transposed>
__device__ inline void ldmatrix(const Out<uint32_t> (&r)[count], uint32_t row,
                                int line = __builtin_LINE()) {
  Registers loaded = load_matrices(count, transposed, row, line);
  for (int i = 0; i < count; ++i) *r[i].place = loaded.words[i];
}

template <typename Sum, Element left, Element right>
__device__ inline void mma(const Out<Sum> (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
                           const Sum (&c)[4], int line = __builtin_LINE()) {
  Registers sums = multiply_fragments(left, right, a, b, c, line);
  for (int i = 0; i < 4; ++i) *d[i].place = __builtin_bit_cast(Sum, sums.words[i]);
}

__device__ inline void copy(uint32_t to, const void* from, int bytes, int source_bytes,
                            int line = __builtin_LINE()) {
  start_copy(to, from, bytes, source_bytes, line);
}

__device__ inline void commit_group() { commit_copies(); }
__device__ inline void wait_group(int pending) { await_copies(pending); }

template <int count>
__device__ inline void store(uint32_t to, const Word (&words)[count], int line = __builtin_LINE()) {
  store_shared(to, &words->bits, count, line);
}

__device__ inline void store(uint32_t to, Word word, int line = __builtin_LINE()) {
  store_shared(to, &word.bits, 1, line);
}

template <typename T>
__device__ inline void select(T& result, uint32_t yes, uint32_t no, bool condition) {
  result = condition ? yes : no;
}

__device__ inline void differ(bool& result, uint32_t a, uint32_t b) { result = a != b; }

__device__ inline void max_or_nan(float& result, float a, float b) {
  result = a != a || b != b ? NAN : max(a, b);
}

__device__ inline void min_or_nan(float& result, float a, float b) {
  result = a != a || b != b ? NAN : min(a, b);
}

__device__ inline void power_of_two(float& result, float power) {
  result = power < -126 ? 0 : exp2f(power);
}

__device__ inline void bar_sync(unsigned id, unsigned count, int line = __builtin_LINE()) {
  named_barrier(id, count, line);
}

__device__ inline void proxy_fence(int line = __builtin_LINE()) { fence_async_proxy(line); }

__device__ inline void init(uint32_t mbarrier, uint32_t count, int line = __builtin_LINE()) {
  init_mbarrier(mbarrier, count, line);
}

template <bool expects>
__device__ inline void arrive(std::nullptr_t, uint32_t mbarrier, uint32_t bytes = 0,
                              int line = __builtin_LINE()) {
  if (!expects && bytes) unknown("mbarrier.arrive with a count");
  arrive_at_mbarrier(mbarrier, bytes, line);
}

// It returns only when the phase is over, so a loop around it never spins.
__device__ inline void try_wait(bool& is_over, uint32_t mbarrier, uint32_t parity,
                                int line = __builtin_LINE()) {
  await_mbarrier(mbarrier, parity, line);
  is_over = true;
}

template <int rank>
__device__ inline void bulk_load(uint32_t to, Address map, const Word (&corner)[rank],
                                 uint32_t mbarrier, int line = __builtin_LINE()) {
  load_box({map.pointer, rank, reinterpret_cast<const int32_t*>(corner), to}, mbarrier, line);
}

template <int rank>
__device__ inline void bulk_store(Address map, const Word (&corner)[rank], uint32_t from,
                                  int line = __builtin_LINE()) {
  store_box({map.pointer, rank, reinterpret_cast<const int32_t*>(corner), from}, line);
}

__device__ inline void bulk_commit() { commit_stores(); }

template <bool only_reads>
__device__ inline void bulk_wait(int pending) {
  await_stores(pending, only_reads);
}

template <int n, Element left, Element right>
__device__ inline void wgmma(const Place (&d)[n / 2], uint64_t a, uint64_t b, bool accumulates,
                             int scale_a = 1, int scale_b = 1, bool transpose_a = false,
                             bool transpose_b = false, int line = __builtin_LINE()) {
  start_product({n, &d->address, {left, a, nullptr, scale_a, transpose_a},
                 {right, b, nullptr, scale_b, transpose_b}, accumulates}, line);
}

template <int n, Element left, Element right>
__device__ inline void wgmma(const Place (&d)[n / 2], const Word (&a)[4], uint64_t b,
                             bool accumulates, int scale_a = 1, int scale_b = 1,
                             bool transpose_b = false, int line = __builtin_LINE()) {
  start_product({n, &d->address, {left, 0, &a->bits, scale_a, false},
                 {right, b, nullptr, scale_b, transpose_b}, accumulates}, line);
}

__device__ inline void wgmma_fence(int line = __builtin_LINE()) { fence_products(line); }
__device__ inline void wgmma_commit(int line = __builtin_LINE()) { commit_products(line); }

__device__ inline void wgmma_wait(int pending, int line = __builtin_LINE()) {
  await_products(pending, line);
}

}  // namespace emulator::ptx
