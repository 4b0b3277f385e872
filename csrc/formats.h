// The floating-point formats, and branch-free conversions between each and float.
//
// Processors disagree on the sign and payload of a NaN, so `narrow` stores a single NaN per format.
#pragma once

#include <stdint.h>
#include <string.h>

#include "inline.h"

namespace ts {

TS_INLINE uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TS_INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A format is a tag. `Stored` is an element in memory and `Packed` the same element in a register: 32 bits
// wide for every format, so that a vectorised loop changes lane width only to load and store.
struct Float32 {
  using Stored = float;
  using Packed = float;
};

struct BFloat16 {
  using Stored = uint16_t;
  using Packed = uint32_t;
};

struct Float16 {
  using Stored = uint16_t;
  using Packed = uint32_t;
};

TS_INLINE float widen(Float32, float packed) { return packed; }

TS_INLINE float narrow(Float32, float value) { return value != value ? from_bits(0x7fc00000) : value; }

TS_INLINE float widen(BFloat16, uint32_t packed) { return from_bits(packed << 16); }

TS_INLINE uint32_t narrow(BFloat16, float value) {
  const uint32_t bits = to_bits(narrow(Float32{}, value));
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

TS_INLINE float widen(Float16, uint32_t packed) {
  const int32_t magnitude = packed & 0x7fff;
  // The exponent's bias goes from 15 to 127, and an exponent of all ones stays all ones.
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = to_bits(static_cast<float>(magnitude) * 0x1p-24f);
  return from_bits((magnitude < 0x400 ? subnormal : normal) | ((packed & 0x8000) << 16));
}

TS_INLINE uint32_t narrow(Float16, float value) {
  const uint32_t bits = to_bits(value);
  const int32_t magnitude = bits & 0x7fffffff;
  const int32_t normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats from 0.5 up are spaced like fp16's subnormals, so this addition does the rounding.
  const int32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
  const int32_t rounded = magnitude < (113 << 23) ? subnormal : normal;
  const uint32_t saturated = rounded < 0x7c00 ? rounded : 0x7c00;
  return value != value ? 0x7e00 : saturated | ((bits >> 16) & 0x8000);
}

// The nearest value that the format holds, ties to even.
template <class Format>
TS_INLINE float round_to(Format format, float value) {
  return widen(format, narrow(format, value));
}

TS_INLINE float round_to(Float32, float value) { return value; }

}  // namespace ts
