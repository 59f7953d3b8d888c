// Conversions to and from half and bfloat16, written out since few compilers have both types.
#include <math.h>

#include "emulator.h"

namespace emulator {
namespace {

template <int fraction_bits>
struct Format {
  static constexpr int bias = (1 << (14 - fraction_bits)) - 1;
  static constexpr int infinity = (2 * bias + 1) << fraction_bits;

  static double power_of_two(int exponent) {
    return __builtin_bit_cast(double, uint64_t(exponent + 1023) << 52);
  }

  static uint16_t narrow(double value) {
    if (isnan(value)) return 0x7fff;
    int sign = signbit(value) ? 0x8000 : 0;
    int exponent = int(__builtin_bit_cast(uint64_t, fabs(value)) >> 52) - 1023;
    if (exponent > bias) return sign | infinity;
    if (exponent < 1 - bias) exponent = 1 - bias;
    // Adding 2^52 rounds to an integer, to nearest even. A carry then moves into the exponent.
    int significand = fabs(value) * power_of_two(fraction_bits - exponent) + 0x1p52 - 0x1p52;
    return sign | (((exponent + bias - 1) << fraction_bits) + significand);
  }

  static float widen(uint16_t bits) {
    int magnitude = bits & 0x7fff;
    float sign = 1 - 2 * (bits >> 15);
    if (magnitude >= infinity) return magnitude == infinity ? sign * INFINITY : NAN;
    int biased = magnitude >> fraction_bits ? magnitude >> fraction_bits : 1;
    int significand = magnitude - ((biased - 1) << fraction_bits);
    return sign * significand * power_of_two(biased - bias - fraction_bits);
  }
};

using Half = Format<10>;
using BFloat16 = Format<7>;

}  // namespace

uint16_t narrow(Element format, double value) {
  return format == Element::f16 ? Half::narrow(value) : BFloat16::narrow(value);
}

float widen(Element format, uint16_t bits) {
  return format == Element::f16 ? Half::widen(bits) : BFloat16::widen(bits);
}

}  // namespace emulator
