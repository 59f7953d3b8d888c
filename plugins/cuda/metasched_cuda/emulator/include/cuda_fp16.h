#pragma once

#include "narrow_float.h"

using __half = emulator::NarrowFloat<emulator::Element::f16>;
using __half2 = emulator::NarrowPair<__half>;
using half = __half;
using half2 = __half2;

__device__ inline half __float2half(float x) { return x; }
__device__ inline half __float2half_rn(float x) { return x; }
__device__ inline float __half2float(half x) { return x; }
__device__ inline half2 make_half2(half x, half y) { return {x, y}; }
__device__ inline half2 __floats2half2_rn(float x, float y) { return {x, y}; }
