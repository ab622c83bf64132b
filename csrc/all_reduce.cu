// All-reduce. A block has one warp for each rank, and the blocks stride over a tensor of any size.
// Both kernels give the same bits.
#include "mailbox.cuh"
#include "numbers.cuh"

struct AllReduce {
  Vector* input;
  Vector* output;
  u64 bytes;
  u32 call;
};

// Every warp brings one rank's Vectors, and all get the sums.
template <class Format>
__device__ Vector sum_over_warps(Vector part, int ranks) {
  __shared__ Vector parts[kMaxRanks][32];
  __syncthreads();  // the previous sums have been read
  parts[threadIdx.y][threadIdx.x] = part;
  __syncthreads();
  return sum_in_rank_order<Format>(parts, ranks, threadIdx.x);
}

// Calls step(index, length, live) for this block's messages over `vectors` Vectors. A live lane has Vector `index`.
template <class Step>
__device__ void for_each_message(u64 vectors, Step step) {
  for (u64 first = blockIdx.x * kPayload; first < vectors; first += gridDim.x * kPayload) {
    const int length = int(min(vectors - first, u64(kPayload)));
    step(first + threadIdx.x - 1, length, threadIdx.x >= 1 && int(threadIdx.x) <= length);
  }
}

// One trip: every rank sends everything to every other.
template <class Format>
__device__ void one_shot(const Group& group, const AllReduce& job) {
  const Span input = {job.input, job.bytes}, output = {job.output, job.bytes};
  const int peer = threadIdx.y;
  Channel channel(group, peer, job.call);
  for_each_message(input.vectors(), [&](u64 index, int length, bool live) {
    const Vector part = channel.exchange(live ? input.load(index) : Vector{}, length);
    const Vector sum = sum_over_warps<Format>(part, group.size);
    if (live && peer == group.rank) output.store(index, sum);
  });
}

// Two trips and 2/N of the traffic: each rank sums one Nth of the tensor and hands the sums out.
template <class Format>
__device__ void two_shot(const Group& group, const AllReduce& job) {
  const Span input = {job.input, job.bytes}, output = {job.output, job.bytes};
  const int peer = threadIdx.y;
  const u64 share = (input.vectors() + group.size - 1) / group.size;
  Channel channel(group, peer, job.call);
  for_each_message(share, [&](u64 offset, int length, bool live) {
    const u64 index = peer * share + offset;
    const Vector part = channel.exchange(live ? input.load(index) : Vector{}, length);
    const Vector sum = channel.exchange(sum_over_warps<Format>(part, group.size), length);
    if (live) output.store(index, sum);
  });
}

#define KERNEL(name, Format)                                                       \
  extern "C" __global__ void __launch_bounds__(32 * kMaxRanks, 4)                  \
      name##_##Format(const __grid_constant__ Group group, const AllReduce job) {  \
    await_predecessor();                                                           \
    name<Format>(group, job);                                                      \
  }
#define BOTH_KERNELS(Format) KERNEL(one_shot, Format) KERNEL(two_shot, Format)
FOR_EACH_FORMAT(BOTH_KERNELS)
