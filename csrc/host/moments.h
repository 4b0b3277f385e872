// How Adam's moments are stored. Each kind loads and stores a block, given 16 bits of noise an element.
//
// Rounding to nearest would freeze a compact second moment, which moves by a thousandth a step. Adding
// uniform noise below the last bit kept, and truncating, is right on average.
#pragma once

#include <stdint.h>

#include "host/formats.h"
#include "host/kernels.h"
#include "host/simd.h"
#include "inline.h"

namespace ts {

constexpr int kVectors = kBlock / kWidth;

template <class Value>
TS_INLINE Value scramble(Value x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// A function of the step and of each element's position in its tensor alone, so that threads, buckets,
// the tier and a resume change no bit.
TS_INLINE Bits noise_at(uint32_t step, int64_t position) {
  Bits lanes;
  for (int i = 0; i < kWidth; ++i) lanes[i] = i;
  const uint32_t key = scramble(step + 0x9e3779b9u * uint32_t(position >> 32));
  return scramble((lanes + uint32_t(position)) ^ key);
}

struct Float32Moment {};
struct BFloat16Moment {};

// Note [Block-wise int8]
// A magnitude is cut to its exponent and three bits of mantissa, which read as one integer: its rung on a
// ladder of eight rungs an octave. A block stores its top rung in two bytes, then a byte for each element
// that counts up to it. Zero has code 0. The rungs never move, so a value that has been stored once is
// stored exactly ever after: a checkpoint can hold plain floats, and still resume to the bit.
//
// The first moment spends a bit on its sign, and spans 16 octaves; what is smaller becomes zero. The second
// is a square and spans 32; what is smaller is raised, since zero would divide the update by eps alone.
template <bool kSigned>
struct Int8Moment {
  static constexpr int kTopCode = kSigned ? 127 : 255;
  static constexpr int kDroppedBits = 20;
};

TS_INLINE constexpr int block_bytes(Float32Moment) { return 4 * kBlock; }
TS_INLINE constexpr int block_bytes(BFloat16Moment) { return 2 * kBlock; }
template <bool kSigned>
TS_INLINE constexpr int block_bytes(Int8Moment<kSigned>) {
  return kInt8BlockBytes;
}

// The bytes of a block that is cut short after `size` elements.
template <class Moment>
TS_INLINE int64_t tail_bytes(Moment moment, int64_t size) {
  return block_bytes(moment) == kInt8BlockBytes ? kInt8BlockBytes : block_bytes(moment) / kBlock * size;
}

TS_INLINE void load_block(Float32Moment, const char* block, Floats* values) {
  for (int v = 0; v < kVectors; ++v) values[v] = load_unaligned<Floats>(block + v * sizeof(Floats));
}

TS_INLINE void store_block(Float32Moment, char* block, const Floats* values, const Bits*) {
  for (int v = 0; v < kVectors; ++v)
    store_unaligned(block + v * sizeof(Floats), narrow(Float32{}, values[v]));
}

TS_INLINE void load_block(BFloat16Moment, const char* block, Floats* values) {
  for (int v = 0; v < kVectors; ++v)
    values[v] = widen(BFloat16{}, load_unaligned<Halves>(block + v * sizeof(Halves)));
}

TS_INLINE void store_block(BFloat16Moment, char* block, const Floats* values, const Bits* noise) {
  for (int v = 0; v < kVectors; ++v) {
    const Bits rounded = (Bits(values[v]) + noise[v]) | nan_mask(values[v]);
    store_unaligned(block + v * sizeof(Halves), from_upper_halves(rounded));
  }
}

template <bool kSigned>
TS_INLINE void load_block(Int8Moment<kSigned> moment, const char* block, Floats* values) {
  const int32_t base = load_unaligned<int16_t>(block) - moment.kTopCode;
  for (int v = 0; v < kVectors; ++v) {
    const Ints bytes = load_bytes(block + sizeof(int16_t) + v * kWidth);
    const Ints code = bytes & moment.kTopCode;
    const Bits magnitude = Bits((code + base) & (code != 0)) << moment.kDroppedBits;
    values[v] = Floats(kSigned ? magnitude | (Bits(bytes >> 7) << 31) : magnitude);
  }
}

template <bool kSigned>
TS_INLINE void store_block(Int8Moment<kSigned> moment, char* block, const Floats* values, const Bits* noise) {
  constexpr int32_t kQuietNan = 0x7fc00000;
  Ints bits[kVectors], rungs[kVectors], highest = {};
  for (int v = 0; v < kVectors; ++v) {
    bits[v] = Ints(narrow(Float32{}, values[v]));
    const Ints magnitude = bits[v] & 0x7fffffff;
    const Ints jitter = Ints(noise[v]) << (moment.kDroppedBits - 16);
    rungs[v] = ((magnitude < kQuietNan ? magnitude : kQuietNan) + jitter) >> moment.kDroppedBits;
    highest = rungs[v] > highest ? rungs[v] : highest;
  }
  const int32_t top = largest(highest);
  store_unaligned(block, int16_t(top));
  for (int v = 0; v < kVectors; ++v) {
    const Ints lowest = kSigned ? Ints{} : (rungs[v] != 0) & 1;
    Ints code = rungs[v] - (top - moment.kTopCode);
    code = code > lowest ? code : lowest;
    store_bytes(block + sizeof(int16_t) + v * kWidth, kSigned ? code | ((bits[v] >> 24) & 0x80) : code);
  }
}

}  // namespace ts
