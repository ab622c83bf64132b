// Sums over the ranks. Every path adds in fp32, in rank order, and rounds once, so all give the same bits.
#pragma once

#include "mailbox.cuh"
#include "numbers.cuh"

// A warp group's own shared memory: a row for each of its warps.
using Parts = Vector (*)[32];

// Warps with a `place` from 0 to count - 1 each bring one Vector a lane, and those that want them get the sums.
template <class Format>
__device__ Vector sum_over_warps(Parts parts, Vector part, int place, int count, bool wanted = true) {
  __syncthreads();  // the previous sums have been read
  if (place >= 0) parts[place][threadIdx.x] = part;
  __syncthreads();
  if (!wanted) return {};
  Numbers<Format> sum(parts[0][threadIdx.x]);
  for (int next = 1; next < count; ++next) sum.add(parts[next][threadIdx.x]);
  return sum.packed();
}

// The messages of a tensor that one block takes: its warp groups start at `first`, and move on by `stride`.
struct Turns {
  u32 first, stride;

  __device__ static Turns across_blocks() { return {blockIdx.x, gridDim.x}; }
  __device__ static Turns within_block() { return {0, blockDim.z}; }

  // Calls step(index, length, live) equally often on every thread. A live lane has Vector `index`.
  template <class Step>
  __device__ void take(u32 vectors, Step step) const {
    for (u32 base = first * kPayload; base < vectors; base += stride * kPayload) {
      const u32 start = base + threadIdx.z * kPayload;
      const int length = start < vectors ? int(min(vectors - start, u32(kPayload))) : 0;
      step(start + threadIdx.x - 1, length, threadIdx.x >= 1 && int(threadIdx.x) <= length);
    }
  }
};

// Holds each warp group back for `stagger` cycles longer than the one before it. On PCIe a read may not pass an
// earlier write. So if all write at once, the link's two directions take turns; in turn, the first read while the
// last still write.
__device__ inline void start_in_turn(u32 stagger) { spin(stagger * (blockIdx.x * blockDim.z + threadIdx.z)); }

// One shot: every rank sends everything to every other.
template <class Format>
__device__ void one_shot(const Group& group, Call call, Turns turns, Parts parts, Span input, Span output) {
  const int peer = threadIdx.y;
  Channel channel(group, peer, call);
  turns.take(input.vectors(), [&](u32 index, int length, bool live) {
    const Vector part = channel.exchange(live ? input.load(index) : Vector{}, length);
    const Vector sum = sum_over_warps<Format>(parts, part, peer, group.size, peer == group.rank && length);
    if (live && peer == group.rank) output.store(index, sum);
  });
}

// Two shots and 2/N of the traffic: each rank sums one Nth of the tensor and hands the sums out.
template <class Format>
__device__ void two_shot(const Group& group, Call call, Turns turns, Parts parts, Span input, Span output) {
  const int peer = threadIdx.y;
  const u32 share = input.share(group.size);
  Channel channel(group, peer, call);
  turns.take(share, [&](u32 offset, int length, bool live) {
    const u32 index = peer * share + offset;
    const Vector part = channel.exchange(live ? input.load(index) : Vector{}, length);
    const Vector sum = channel.exchange(sum_over_warps<Format>(parts, part, peer, group.size), length);
    if (live) output.store(index, sum);
  });
}
