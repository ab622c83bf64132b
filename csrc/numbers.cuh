// The three number formats, and moving them between tensors, Vectors and fp32.
#pragma once

#include "ptx.cuh"

struct bfloat16 {
  static constexpr int kBits = 16;
  __device__ static float widen(u32 bits) { return __uint_as_float(bits << 16); }
  __device__ static u32 narrow(float value) { return float_to_bfloat(value); }
};

struct float16 {
  static constexpr int kBits = 16;
  __device__ static float widen(u32 bits) { return half_to_float(u16(bits)); }
  __device__ static u32 narrow(float value) { return float_to_half(value); }
};

struct float32 {
  static constexpr int kBits = 32;
  __device__ static float widen(u32 bits) { return __uint_as_float(bits); }
  __device__ static u32 narrow(float value) { return __float_as_uint(value); }
};

// The numbers of one Vector, in fp32.
template <class Format>
struct Numbers {
  static constexpr int kCount = 128 / Format::kBits, kHalf = kCount / 2;
  float at[kCount];

  __device__ explicit Numbers(Vector packed) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      at[i] = Format::widen(u32((i < kHalf ? packed.low : packed.high) >> (i % kHalf * Format::kBits)));
  }

  __device__ Vector packed() const {
    Vector result = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      (i < kHalf ? result.low : result.high) |= u64(Format::narrow(at[i])) << (i % kHalf * Format::kBits);
    return result;
  }
};

// Adds one Vector a rank in fp32, in rank order, and rounds once: the same bits on every rank.
template <class Format>
__device__ Vector sum_in_rank_order(const Vector (*parts)[32], int ranks, int lane) {
  Numbers<Format> sum(parts[0][lane]);
  for (int rank = 1; rank < ranks; ++rank) {
    Numbers<Format> part(parts[rank][lane]);
#pragma unroll
    for (int i = 0; i < sum.kCount; ++i) sum.at[i] += part.at[i];
  }
  return sum.packed();
}

// A tensor that starts on a Vector's boundary and may end inside one. Past its end it reads as zeros.
struct Span {
  Vector* data;
  u64 bytes;

  __device__ u64 vectors() const { return (bytes + 15) / 16; }

  __device__ Vector load(u64 index) const {
    if (index < bytes / 16) return data[index];
    Vector value = {};
    for (int i = 0; index * 16 + i * 2 < bytes; ++i) {
      u64 bits = u64(reinterpret_cast<const u16*>(data + index)[i]) << (i % 4 * 16);
      if (i < 4) value.low |= bits; else value.high |= bits;
    }
    return value;
  }

  __device__ void store(u64 index, Vector value) const {
    if (index < bytes / 16) {
      data[index] = value;
      return;
    }
    for (int i = 0; index * 16 + i * 2 < bytes; ++i)
      reinterpret_cast<u16*>(data + index)[i] = u16((i < 4 ? value.low : value.high) >> (i % 4 * 16));
  }
};

// Instantiates KERNEL(format) for each format.
#define FOR_EACH_FORMAT(KERNEL) KERNEL(bfloat16) KERNEL(float16) KERNEL(float32)
