// Wire formats: how a Tile of 32 sixteen-bit numbers crosses the link in fewer than its four Vectors.
//
// Each has `kVectors`, `kLossless`, `pack` and `unpack`. `pack` fills the first kVectors of a Tile and returns a
// 16-bit header, or returns kVerbatim and changes nothing, where the format cannot hold these numbers.
#pragma once

#include "numbers.cuh"

constexpr int kTileVectors = 4;
constexpr int kTileNumbers = 32;
constexpr u16 kVerbatim = 0xffff;

struct Tile {
  Vector at[kTileVectors];

  __device__ u64& word(int index) { return index % 2 ? at[index / 2].high : at[index / 2].low; }
};

// Lossless, for bf16: 12 bits a number. The header is the Tile's largest exponent, and each number keeps its sign,
// its mantissa, and four bits that say how far its exponent lies below that. This frees bits 11 to 14 of each
// number, and those of the first three Vectors carry the fourth.
struct PackedExponents {
  static constexpr int kVectors = 3;
  static constexpr bool kLossless = true;
  static constexpr u64 kEach = 0x0001000100010001;  // repeats a field for the four numbers of a word

  __device__ static u16 pack(Tile& tile) {
    u32 top = 0;
#pragma unroll
    for (int i = 0; i < kTileNumbers; ++i) top = max(top, u32(tile.word(i / 4) >> i % 4 * 16) & 0x7f80);
    top >>= 7;
    Tile narrow;
    u64 gaps = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u64 gap = top * kEach - (tile.word(i) >> 7 & 0xff * kEach);
      gaps |= gap;
      narrow.word(i) = (tile.word(i) & 0x807f * kEach) | gap << 7;
    }
    if (gaps & 0xf0 * kEach) return kVerbatim;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const u64 fourth = narrow.word(6 + i % 2), bits = (fourth & 0x7ff * kEach) | (fourth >> 4 & 0x800 * kEach);
      tile.word(i) = narrow.word(i) | (bits >> i / 2 * 4 & 0xf * kEach) << 11;
    }
    return u16(top);
  }

  __device__ static void unpack(Tile& tile, u16 top) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u64 bits = 0;
#pragma unroll
      for (int i = 0; i < 3; ++i) bits |= (tile.word(2 * i + half) >> 11 & 0xf * kEach) << i * 4;
      tile.word(6 + half) = (bits & 0x7ff * kEach) | (bits & 0x800 * kEach) << 4;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      tile.word(i) = (tile.word(i) & 0x807f * kEach) | (top * kEach - (tile.word(i) >> 7 & 0xf * kEach)) << 7;
  }
};

// Lossy: 8 bits a number. A Hadamard rotation first spreads any outlier over the Tile, and the header is the step
// between the levels, as a bf16. reference.through_int8 mirrors this bit for bit, so no operation may be reordered.
template <class Format>
struct Int8 {
  static constexpr int kVectors = 2;
  static constexpr bool kLossless = false;
  static constexpr u32 kSmallestStep = 27 << 7;  // 2^-100, whose inverse is finite

  __device__ static u16 pack(Tile& tile) {
    float numbers[kTileNumbers];
#pragma unroll
    for (int i = 0; i < kTileNumbers / 2; ++i) Format::widen(u32(tile.word(i / 2) >> i % 2 * 32), numbers + 2 * i);
    rotate(numbers);
    u32 largest = 0;  // as bits, by which an infinity or a NaN is larger than any number
#pragma unroll
    for (const float number : numbers) largest = max(largest, __float_as_uint(number) & 0x7fffffff);
    if (largest >= __float_as_uint(Format::kHalfOfRange)) return kVerbatim;

    const u32 step = max((__float_as_uint(__uint_as_float(largest) * (1.f / 127)) + 0xffff) >> 16, u32(kSmallestStep));
    const float inverse = 1 / __uint_as_float(step << 16);
    tile = {};
#pragma unroll
    for (int i = 0; i < kTileNumbers; ++i) tile.word(i / 8) |= u64(__float2int_rn(numbers[i] * inverse) & 0xff) << i % 8 * 8;
    return u16(step);
  }

  __device__ static void unpack(Tile& tile, u16 step) {
    float numbers[kTileNumbers];
#pragma unroll
    for (int i = 0; i < kTileNumbers; ++i) numbers[i] = static_cast<signed char>(tile.word(i / 8) >> i % 8 * 8);
    rotate(numbers);
#pragma unroll
    for (float& number : numbers) number *= __uint_as_float(u32(step) << 16) / kTileNumbers;
#pragma unroll
    for (int i = 0; i < 8; ++i) tile.word(i) = Format::narrow(numbers + 4 * i) | u64(Format::narrow(numbers + 4 * i + 2)) << 32;
  }

  // The Walsh-Hadamard transform. Twice, it gives 32 times the input.
  __device__ static void rotate(float (&numbers)[kTileNumbers]) {
#pragma unroll
    for (int stage = 0; stage < 5; ++stage)
#pragma unroll
      for (int i = 0; i < kTileNumbers; ++i)
        if (const int other = i ^ 1 << stage; i < other) {
          const float first = numbers[i], second = numbers[other];
          numbers[i] = first + second, numbers[other] = first - second;
        }
  }
};
