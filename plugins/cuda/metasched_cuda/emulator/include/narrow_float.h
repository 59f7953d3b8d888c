// One implementation of half and bfloat16: compute in float, and round after each operation.
#pragma once

#include "device_functions.h"

namespace emulator {

template <Element format>
struct NarrowFloat {
  uint16_t bits;

  NarrowFloat() = default;
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  __device__ NarrowFloat(T value) : bits(narrow(format, value)) {}
  template <Element other>
  __device__ explicit NarrowFloat(NarrowFloat<other> value) : NarrowFloat(float(value)) {}
  // What TVM's reductions need of volatile shared memory. The template leaves plain copies trivial.
  template <typename = void>
  __device__ NarrowFloat(const volatile NarrowFloat& other) : bits(other.bits) {}
  template <typename = void>
  __device__ void operator=(NarrowFloat other) volatile { bits = other.bits; }

  __device__ operator float() const { return widen(format, bits); }

  using Self = NarrowFloat;
  __device__ friend Self operator-(Self a) { return -float(a); }
  __device__ friend Self operator+(Self a, Self b) { return float(a) + float(b); }
  __device__ friend Self operator-(Self a, Self b) { return float(a) - float(b); }
  __device__ friend Self operator*(Self a, Self b) { return float(a) * float(b); }
  __device__ friend Self operator/(Self a, Self b) { return float(a) / float(b); }
  __device__ friend bool __hgt(Self a, Self b) { return float(a) > float(b); }
  __device__ friend bool __hlt(Self a, Self b) { return float(a) < float(b); }
  __device__ friend bool __hisnan(Self a) { return isnan(float(a)); }
};

template <typename T>
struct alignas(4) NarrowPair {
  T x, y;

  NarrowPair() = default;
  __device__ NarrowPair(T x, T y) : x(x), y(y) {}
};

}  // namespace emulator

// Templates, so that they give way to the overloads that TVM's prelude defines.
#define EMULATOR_NARROW_MATH(name, function)                                    \
  template <emulator::Element format, typename... Others>                       \
  __device__ inline emulator::NarrowFloat<format> name(                         \
      emulator::NarrowFloat<format> x, Others... others) {                      \
    return function(float(x), float(others)...);                                \
  }

EMULATOR_NARROW_MATH(__habs, fabsf)
EMULATOR_NARROW_MATH(__hfma, fmaf)
EMULATOR_NARROW_MATH(hatan, atanf)
EMULATOR_NARROW_MATH(hceil, ceilf)
EMULATOR_NARROW_MATH(hcos, cosf)
EMULATOR_NARROW_MATH(herf, erff)
EMULATOR_NARROW_MATH(hexp, expf)
EMULATOR_NARROW_MATH(hexp10, exp10f)
EMULATOR_NARROW_MATH(hexp2, exp2f)
EMULATOR_NARROW_MATH(hfloor, floorf)
EMULATOR_NARROW_MATH(hlog, logf)
EMULATOR_NARROW_MATH(hlog10, log10f)
EMULATOR_NARROW_MATH(hlog2, log2f)
EMULATOR_NARROW_MATH(hpow, powf)
EMULATOR_NARROW_MATH(hrint, rintf)
EMULATOR_NARROW_MATH(hrsqrt, rsqrtf)
EMULATOR_NARROW_MATH(hsin, sinf)
EMULATOR_NARROW_MATH(hsqrt, sqrtf)
EMULATOR_NARROW_MATH(htan, tanf)
EMULATOR_NARROW_MATH(htanh, tanhf)
EMULATOR_NARROW_MATH(htrunc, truncf)

#undef EMULATOR_NARROW_MATH
