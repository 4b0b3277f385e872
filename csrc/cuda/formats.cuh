// The formats of host/formats.h, an element at a time and with the same bits.
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

namespace ts::cuda {

struct Float32 {
  using Stored = float;
  static __device__ float widen(float stored) { return stored; }
  static __device__ float narrow(float value) { return value == value ? value : __uint_as_float(~0u); }
};

struct BFloat16 {
  using Stored = uint16_t;
  static __device__ float widen(uint16_t stored) { return __uint_as_float(uint32_t(stored) << 16); }
  static __device__ uint16_t narrow(float value) {
    const uint32_t bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : 0xffff;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static __device__ float widen(uint16_t stored) { return __half2float(__ushort_as_half(stored)); }
  static __device__ uint16_t narrow(float value) {
    return value == value ? __half_as_ushort(__float2half_rn(value)) : 0xffff;
  }
};

// A thread's elements. Floats move 16 bytes at a time, and a warp's accesses are contiguous: the link is
// only saturated by whole cache lines.
constexpr int kLanes = 4;

template <class Stored>
struct alignas(kLanes * sizeof(Stored)) Pack {
  Stored lanes[kLanes];
};

// The last pack of a tensor may be short, and a rank's part of one may start anywhere.
template <class Stored>
__device__ bool is_whole(const Stored* address, int64_t count) {
  return count >= kLanes && reinterpret_cast<uintptr_t>(address) % sizeof(Pack<Stored>) == 0;
}

// Lanes from `count` on are zero.
template <class Stored>
__device__ Pack<Stored> load(const Stored* address, int64_t count) {
  if (is_whole(address, count)) return *reinterpret_cast<const Pack<Stored>*>(address);
  Pack<Stored> pack;
  for (int i = 0; i < kLanes; ++i) pack.lanes[i] = i < count ? address[i] : Stored{};
  return pack;
}

template <class Stored>
__device__ void store(Stored* address, int64_t count, const Pack<Stored>& pack) {
  if (is_whole(address, count)) {
    // The compiler would merge a plain assignment with the loop below, and split it into single elements.
    using Words = std::conditional_t<sizeof(Stored) == 4, uint4, uint2>;
    Words words;
    memcpy(&words, &pack, sizeof words);
    __stcs(reinterpret_cast<Words*>(address), words);
    return;
  }
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) address[i] = pack.lanes[i];
  }
}

}  // namespace ts::cuda
