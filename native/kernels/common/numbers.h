// The floating-point formats: those of the arrays, and the small ones in which rows travel, which
// are e4m3 and e2m1.
//
// The small formats are coded with integer arithmetic, which defines their bits. Where the
// hardware's conversion of e4m3 gives the same bits, it is used in place of that.
#pragma once

#include "abi.h"
#include "grid.h"

namespace moeway {

// A wave converts a row in *steps* of 512 values, of which each lane takes eight neighbours.
constexpr u32 kPerLane = 8, kStep = kPerLane * kLanes;

// Each format names the `Bits` that are stored and the `Wide` type that sums are kept in.
// `narrow` rounds to nearest even and stores every NaN as the canonical one.
struct F16 {
  using Bits = u16;
  using Wide = float;
  MOEWAY_DEVICE static Wide widen(Bits bits) { return bit_cast<_Float16>(bits); }
  MOEWAY_DEVICE static Bits narrow(Wide x) {
    // clang 22 would merge a product with this rounding, as `a * b + 0`, and lose a negative zero.
    return x != x ? 0x7e00 : bit_cast<u16>(_Float16(per_lane(x)));
  }
};

struct BF16 {
  using Bits = u16;
  using Wide = float;
  MOEWAY_DEVICE static Wide widen(Bits bits) { return bit_cast<float>(u32(bits) << 16); }
  MOEWAY_DEVICE static Bits narrow(Wide x) {
    const u32 bits = bit_cast<u32>(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct F32 {
  using Bits = u32;
  using Wide = float;
  MOEWAY_DEVICE static Wide widen(Bits bits) { return bit_cast<float>(bits); }
  MOEWAY_DEVICE static Bits narrow(Wide x) { return x != x ? 0x7fc00000 : bit_cast<u32>(x); }
};

struct F64 {
  using Bits = u64;
  using Wide = double;
  MOEWAY_DEVICE static Wide widen(Bits bits) { return bit_cast<double>(bits); }
  MOEWAY_DEVICE static Bits narrow(Wide x) { return x != x ? 0x7ff8ull << 48 : bit_cast<u64>(x); }
};

MOEWAY_DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
MOEWAY_DEVICE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

// A small format with a sign, no infinity, and 2^kMinExponent as its least normal value.
// `kBlock` values share one scale, which is stored as a float, or as the u8 of OCP's MX formats.
template <u32 kWidth, u32 kMantissa, i32 kMinExponent, u32 kLargest, u32 kBlockValues, class Stored>
struct Minifloat {
  using Scale = Stored;
  static constexpr bool kIsMicroscaled = sizeof(Scale) == 1;
  static constexpr u32 kBits = kWidth, kBlock = kBlockValues, kDropped = 23 - kMantissa;
  static constexpr float kMax = kLargest;
  // The codes of a lane's values, the first in the lowest bits.
  using Codes = Unsigned<kPerLane * kBits / 8>;

  MOEWAY_DEVICE static float power_of_two(i32 exponent) {
    return bit_cast<float>(u32(127 + exponent) << 23);
  }

  // The scale of a block, from the `magnitude_bits` of its largest value.
  MOEWAY_DEVICE static float scale_for(u32 largest) {
    if (largest >= 0x7f800000) return __builtin_nanf("");
    if constexpr (kIsMicroscaled) {
      constexpr u32 kTop = 31 - __builtin_clz(kLargest);
      return unpack_scale(max(largest >> 23, kTop) - kTop);
    }
    return max(bit_cast<float>(largest) / kMax, __FLT_MIN__);
  }

  MOEWAY_DEVICE static Scale pack_scale(float scale) {
    if constexpr (kIsMicroscaled) return bit_cast<u32>(scale) >> 23;
    return scale;
  }

  MOEWAY_DEVICE static float unpack_scale(Scale scale) {
    // E8M0's least value is subnormal as a float, and its greatest code is NaN.
    if constexpr (kIsMicroscaled) {
      return bit_cast<float>(u32(scale) << 23 | u32(scale == 0 || scale == 255) << 22);
    }
    return scale;
  }

  // `x / scale`. A power of two has an exact reciprocal.
  MOEWAY_DEVICE static float unscaled(float x, float scale) {
    return kIsMicroscaled ? x * (1 / scale) : x / scale;
  }

  // Rounds to nearest even and saturates.
  MOEWAY_DEVICE static u32 encode(float x) {
    const float magnitude = min(__builtin_fabsf(x), kMax);
    const u32 bits = bit_cast<u32>(magnitude);
    const u32 rounded = (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
    const u32 normal = rounded - (u32(126 + kMinExponent) << kMantissa);
    // Adding a number whose last bit is worth the least subnormal rounds to a multiple of that.
    const float anchor = power_of_two(kMinExponent + kDropped);
    const u32 subnormal = bit_cast<u32>(magnitude + anchor) - bit_cast<u32>(anchor);
    const u32 sign = bit_cast<u32>(x) >> 31 << (kBits - 1);
    return sign | (magnitude < power_of_two(kMinExponent) ? subnormal : normal);
  }

  // Reads the low `kBits` bits of `code`.
  MOEWAY_DEVICE static float decode(u32 code) {
    const u32 sign = code >> (kBits - 1) << 31, magnitude = code & ((1u << (kBits - 1)) - 1);
    return bit_cast<float>(sign | magnitude << kDropped) * power_of_two(126 + kMinExponent);
  }

  MOEWAY_DEVICE static Codes encode_all(const float (&values)[kPerLane]) {
    Codes codes = 0;
#ifdef MOEWAY_CONVERTS_E4M3
    if constexpr (kBits == 8) {
      float magnitudes[kPerLane];
      MOEWAY_UNROLL
      for (u32 i = 0; i < kPerLane; ++i) {
        magnitudes[i] = min(__builtin_fabsf(values[i]), kMax);
        codes |= Codes(bit_cast<u32>(values[i]) >> 31) << (8 * i + 7);
      }
      return codes | pack_e4m3(magnitudes) | Codes(pack_e4m3(magnitudes + 4)) << 32;
    }
#endif
    MOEWAY_UNROLL
    for (u32 i = 0; i < kPerLane; ++i) codes |= Codes(encode(values[i])) << (i * kBits);
    return codes;
  }

  // Value `i` of `codes`, times `scale`.
  MOEWAY_DEVICE static float scaled(Codes codes, u32 i, float scale) {
#ifdef MOEWAY_CONVERTS_E4M3
    if constexpr (kBits == 8) {
      const u32 word = codes >> (i / 4 * 32);
      const float sign = bit_cast<float>(word << (24 - i % 4 * 8));
      return __builtin_copysignf(unpack_e4m3(word & 0x7f7f7f7f, i % 4), sign) * (kE4M3Unit * scale);
    }
#endif
    return decode(codes >> (i * kBits)) * scale;
  }
};

using E4M3 = Minifloat<8, 3, -6, 448, 128, float>;
using E2M1 = Minifloat<4, 1, 0, 6, 32, float>;
using MxE4M3 = Minifloat<8, 3, -6, 448, 32, u8>;
using MxE2M1 = Minifloat<4, 1, 0, 6, 32, u8>;

// The bits of `|x|`. As integers they sort as the magnitudes do, with infinities and NaNs on top.
MOEWAY_DEVICE u32 magnitude_bits(float x) { return bit_cast<u32>(x) & 0x7fffffff; }

// Decodes value `i` of `codes`, clamps it to the finite floats, and rounds it to `F`. So a sum sees
// the value that it would have read if the row had first been restored to an array of `F`.
template <class F, class Small>
MOEWAY_DEVICE typename F::Wide restored(typename Small::Codes codes, u32 i, float scale) {
  const float x = Small::scaled(codes, i, scale);
  const float finite = x > __FLT_MAX__ ? __FLT_MAX__ : x < -__FLT_MAX__ ? -__FLT_MAX__ : x;
  return F::widen(F::narrow(finite));
}

// Calls `body` with a value of the format that `real` names.
template <class Body>
MOEWAY_DEVICE void with_format(Real real, Body body) {
  if (real == Real::F16) body(F16{});
  if (real == Real::BF16) body(BF16{});
  if (real == Real::F32) body(F32{});
  if (real == Real::F64) body(F64{});
}

}  // namespace moeway
