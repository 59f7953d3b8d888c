// What nvcc gives every kernel: qualifiers, thread indices, barriers, shuffles and arithmetic.
#pragma once

#include <math.h>
#include <stdlib.h>

#include <cstdint>
#include <type_traits>

#include "emulator.h"

#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

// g++ does not check a struct that is passed to or returned from a call, so leave no calls.
#define __device__ __attribute__((always_inline))
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __host__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// It would let g++ move accesses across barriers.
#define __restrict__

#include "vector_types.h"

// The runtime sets these as it switches threads. No thread sees its own change, and being
// const keeps them out of the access checks.
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;

__device__ inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(line); }

__device__ inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::warp_barrier(mask, line);
}

[[noreturn]] __device__ inline void __trap(int line = __builtin_LINE()) { emulator::trap(line); }
__device__ inline long long clock64() { return emulator::cycles(); }

__device__ inline unsigned __activemask(int line = __builtin_LINE()) {
  return emulator::active_mask(line);
}

namespace emulator {

// A warp is cut into segments of `width` lanes. A source outside the segment means oneself.
template <typename T>
__device__ inline T shuffle_within(unsigned mask, T value, int offset, int width, int line) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  int self = lane();
  int source = offset >= 0 && offset < width ? self - self % width + offset : self;
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source, line);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace emulator

template <typename T>
__device__ inline T __shfl_sync(unsigned mask, T value, int source, int width = 32,
                                int line = __builtin_LINE()) {
  return emulator::shuffle_within(mask, value, source & (width - 1), width, line);
}

template <typename T>
__device__ inline T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32,
                                     int line = __builtin_LINE()) {
  return emulator::shuffle_within(mask, value, emulator::lane() % width + delta, width, line);
}

template <typename T>
__device__ inline T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32,
                                   int line = __builtin_LINE()) {
  return emulator::shuffle_within(mask, value, emulator::lane() % width - delta, width, line);
}

template <typename T>
__device__ inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32,
                                    int line = __builtin_LINE()) {
  return emulator::shuffle_within(mask, value, (emulator::lane() % width) ^ flip, width, line);
}

// For floats these are fmin and fmax, as in CUDA: a NaN loses to a number.
template <typename A, typename B, typename Result = decltype(A() + B()),
          typename = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>>
__device__ inline Result min(A a, B b) {
  return Result(a) < Result(b) || b != b ? a : b;
}

template <typename A, typename B, typename Result = decltype(A() + B()),
          typename = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>>
__device__ inline Result max(A a, B b) {
  return Result(a) > Result(b) || b != b ? a : b;
}

__device__ inline float __fsub_rn(float a, float b) { return a - b; }
__device__ inline float rsqrtf(float x) { return 1 / sqrtf(x); }
__device__ inline double rsqrt(double x) { return 1 / sqrt(x); }
__device__ inline int __popc(unsigned x) { return __builtin_popcount(x); }
__device__ inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
__device__ inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
__device__ inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

// The fast approximations are exact here. They are macros since glibc declares these names.
#define __cosf cosf
#define __exp10f exp10f
#define __expf expf
#define __log10f log10f
#define __log2f log2f
#define __logf logf
#define __powf powf
#define __sinf sinf
#define __tanf tanf
