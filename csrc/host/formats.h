// The floating-point formats. `widen` is exact, and `narrow` rounds to nearest with ties to even.
//
// Processors disagree on the sign and payload of a NaN, so `narrow` turns each into the one with all bits
// set.
#pragma once

#include <stdint.h>

#include "host/simd.h"
#include "inline.h"

namespace ts {

// A format is a tag that names an element in memory, and a register's worth of them.
struct Float32 {
  using Stored = float;
  using Packed = Floats;
};

struct BFloat16 {
  using Stored = uint16_t;
  using Packed = Halves;
};

struct Float16 {
  using Stored = uint16_t;
  using Packed = Halves;
};

TS_INLINE Bits nan_mask(Floats values) { return Bits(values != values); }

TS_INLINE Floats widen(Float32, Floats packed) { return packed; }

TS_INLINE Floats narrow(Float32, Floats values) { return Floats(Bits(values) | nan_mask(values)); }

TS_INLINE Bits bfloat16_in_upper_halves(Floats values) {
  const Bits bits = Bits(values);
  return (bits + 0x7fff + ((bits >> 16) & 1)) | nan_mask(values);
}

TS_INLINE Floats widen(BFloat16, Halves packed) { return Floats(to_upper_halves(packed)); }

TS_INLINE Halves narrow(BFloat16, Floats values) {
  return from_upper_halves(bfloat16_in_upper_halves(values));
}

TS_INLINE Floats widen(Float16, Halves packed) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(packed));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(packed));
#else
  const Bits bits = to_upper_halves(packed);
  const Ints magnitude = Ints(bits >> 16) & 0x7fff;
  // The exponent's bias goes from 15 to 127, and an exponent of all ones stays all ones.
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats(Bits(magnitude < 0x400 ? subnormal : normal) | (bits & 0x80000000));
#endif
}

TS_INLINE Halves narrow(Float16, Floats values) {
#if defined(__AVX512F__)
  return Halves(_mm512_cvtps_ph(narrow(Float32{}, values), _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(narrow(Float32{}, values), _MM_FROUND_TO_NEAREST_INT));
#else
  const Ints magnitude = Ints(values) & 0x7fffffff;
  const Ints normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats from 0.5 up are spaced like fp16's subnormals, so this addition does the rounding.
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - (126 << 23);
  const Ints rounded = magnitude < (113 << 23) ? subnormal : normal;
  const Bits saturated = Bits(rounded < 0x7c00 ? rounded : 0x7c00);
  return from_upper_halves((saturated << 16) | (Bits(values) & 0x80000000) | nan_mask(values));
#endif
}

// The nearest values that a format holds.
TS_INLINE Floats round_to(Float32, Floats values) { return values; }

TS_INLINE Floats round_to(BFloat16, Floats values) {
  return Floats(bfloat16_in_upper_halves(values) & 0xffff0000);
}

TS_INLINE Floats round_to(Float16 format, Floats values) { return widen(format, narrow(format, values)); }

template <class Format>
TS_INLINE Floats load(Format format, const typename Format::Stored* address) {
  return widen(format, load_unaligned<typename Format::Packed>(address));
}

template <class Format>
TS_INLINE void store(Format format, typename Format::Stored* address, Floats values) {
  store_unaligned(address, narrow(format, values));
}

}  // namespace ts
