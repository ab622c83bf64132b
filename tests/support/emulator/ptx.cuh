// Replaces csrc/ptx.cuh and CUDA's built-ins, so that g++ can compile the real kernels.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using std::max;
using std::min;

struct alignas(16) Vector {
  u64 low, high;
};

struct Index {
  u32 x, y, z;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

// In gpu.cpp.
const u32* warp_gather(u32 value);
void __syncthreads();
void __nanosleep(u32 time);
u64 load_system(const u64* from);
void store_system(u64* to, u64 value);
u16 load_system(const u16* from);
void store_system(u16* to, u16 value);
void fence_system();
u64 nanoseconds();
void halt();

inline Vector load_system(const Vector* from) { return {load_system(&from->low), load_system(&from->high)}; }
inline void store_system(Vector* to, Vector value) {
  store_system(&to->low, value.low);
  store_system(&to->high, value.high);
}
inline void spin(u32) {}
inline void await_predecessor() {}

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline int __float2int_rn(float value) { return int(std::lrint(value)); }
inline int __popc(u32 bits) { return std::popcount(bits); }
inline float __fdividef(float top, float bottom) { return top / bottom; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float half_to_float(u16 bits) { return std::bit_cast<_Float16>(bits); }
inline u16 float_to_half(float value) { return std::bit_cast<u16>(_Float16(value)); }

inline void __syncwarp() { warp_gather(0); }
inline u32 __shfl_sync(u32, u32 value, int lane) { return warp_gather(value)[lane]; }
inline float __shfl_xor_sync(u32, float value, int distance) {
  const u32* values = warp_gather(__float_as_uint(value));
  return __uint_as_float(values[threadIdx.x ^ distance]);
}
inline u32 __ballot_sync(u32, bool vote) {
  const u32* votes = warp_gather(vote);
  u32 ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}
inline int __syncthreads_count(bool vote) {
  static int count;
  count = 0;
  __syncthreads();
  count += vote;
  __syncthreads();
  const int total = count;
  __syncthreads();
  return total;
}
inline bool __any_sync(u32 lanes, bool vote) { return __ballot_sync(lanes, vote); }
