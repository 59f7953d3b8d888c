#pragma once

#include "narrow_float.h"

using __nv_bfloat16 = emulator::NarrowFloat<emulator::Element::bf16>;
using __nv_bfloat162 = emulator::NarrowPair<__nv_bfloat16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

__device__ inline nv_bfloat16 __float2bfloat16(float x) { return x; }
__device__ inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
__device__ inline float __bfloat162float(nv_bfloat16 x) { return x; }
__device__ inline nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {x, y}; }
