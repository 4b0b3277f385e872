// One register of the instruction set being compiled, as a GCC and Clang vector type.
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
// GCC 12 warns about the deliberately undefined registers in its own AVX-512 header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "inline.h"

namespace ts {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;  // SSE2 and NEON
#endif

// A cast between two vector types of one size keeps the bits. A comparison gives Ints of all ones or zero.
typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef int32_t Ints __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Bits __attribute__((vector_size(4 * kWidth)));
typedef uint16_t Halves __attribute__((vector_size(2 * kWidth)));
typedef uint8_t Bytes __attribute__((vector_size(kWidth)));

template <class Vector>
TS_INLINE Vector load_unaligned(const void* address) {
  Vector vector;
  memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Vector>
TS_INLINE void store_unaligned(void* address, Vector vector) {
  memcpy(address, &vector, sizeof vector);
}

TS_INLINE Floats square_root(Floats values) {
  Floats roots;
  for (int i = 0; i < kWidth; ++i) roots[i] = __builtin_sqrtf(values[i]);
  return roots;
}

// Moves 16-bit elements to the upper halves of 32-bit ones, above zeros.
TS_INLINE Bits to_upper_halves(Halves halves) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(__m256i(halves))) << 16;
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(halves))) << 16;
#else
  return __builtin_convertvector(halves, Bits) << 16;
#endif
}

TS_INLINE Halves from_upper_halves(Bits bits) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i lower = __m256i(bits >> 16);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(lower), _mm256_extracti128_si256(lower, 1)));
#else
  return __builtin_convertvector(bits >> 16, Halves);
#endif
}

// Bytes in memory as elements from 0 to 255.
TS_INLINE Ints load_bytes(const void* address) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepu8_epi32(load_unaligned<__m128i>(address)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_unaligned<int64_t>(address))));
#else
  return __builtin_convertvector(load_unaligned<Bytes>(address), Ints);
#endif
}

TS_INLINE void store_bytes(void* address, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i halves = __m128i(from_upper_halves(Bits(values) << 16));
  store_unaligned(address, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#else
  store_unaligned(address, __builtin_convertvector(values, Bytes));
#endif
}

TS_INLINE int32_t largest(Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i all = __m256i(values);
  __m128i half = _mm_max_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
#else
  int32_t result = values[0];
  for (int i = 1; i < kWidth; ++i) result = values[i] > result ? values[i] : result;
  return result;
#endif
}

}  // namespace ts
