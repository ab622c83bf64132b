// The pipeline of the kernels for large tensors.
//
// A tensor is one piece for each rank, and a chunk is the same stretch of every piece. In one pipeline step, a
// block sends a chunk to its owners, sums its own part of the chunk before, and fetches the sums of the one before
// that. A barrier with its twins follows. A slot is written in step t, read in t + 1, and free after that barrier.
#pragma once

#include "mailbox.cuh"

constexpr int kPipelineSlots = 2;
constexpr int kPipelineWarps = 16;  // at most, in a block. That fills an SM, so a few blocks leave the rest to a GEMM.

template <class Act>
__device__ void for_others(const Group& group, Act act) {
#pragma unroll
  for (int rank = 0; rank < kMaxRanks; ++rank)
    if (rank < group.size && rank != group.rank) act(rank);
}

// The barrier. Only the block's first warp group has peers at the other end of `channel`.
// Each rank's `flag` arrives in `flags`, an array in shared memory, if there is one.
__device__ inline void end_step(Channel& channel, bool flag = false, bool* flags = nullptr) {
  __syncthreads();
  if (threadIdx.z == 0) fence_system();  // releases the whole block's accesses
  const Vector theirs = channel.exchange({flag}, 1);
  if (flags && threadIdx.z == 0 && threadIdx.x == 1) flags[threadIdx.y] = theirs.low;
  if (threadIdx.z == 0) fence_system();  // acquires the twins'
  __syncthreads();
}
