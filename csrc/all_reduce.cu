// All-reduce. A block is one warp group, and the blocks stride over the tensor.
#include "duplex.cuh"

struct AllReduce {
  Call call;
  Vector* input;
  Vector* output;
  u64 bytes;
  u32 island, counterparts;  // sets of ranks: this one's island, and those with its place in theirs
  u32 stagger;               // cycles between the starts of two blocks
};

// For islands of one size. Each rank sums its share of its island's tensors, swaps that with its counterparts,
// and hands the total out. An island's sum is rounded before it crosses, so the bits differ from other paths'.
template <class Format>
__device__ void islands(const Group& group, const AllReduce& job, Parts parts, Span input, Span output) {
  const int peer = threadIdx.y;
  auto place_in = [&](u32 ranks) { return ranks >> peer & 1 ? __popc(ranks & ((1u << peer) - 1)) : -1; };
  const int near = place_in(job.island), far = place_in(job.counterparts);
  const u32 share = input.share(__popc(job.island));
  Channel channel(group, peer, job.call);
  Turns::across_blocks().take(share, [&](u32 offset, int length, bool live) {
    const u32 index = near * share + offset;
    Vector value = {};
    if (near >= 0) value = channel.exchange(live ? input.load(index) : Vector{}, length);
    value = sum_over_warps<Format>(parts, value, near, __popc(job.island), far >= 0);
    if (far >= 0) value = channel.exchange(value, length);
    value = sum_over_warps<Format>(parts, value, far, __popc(job.counterparts), near >= 0);
    if (near >= 0) value = channel.exchange(value, length);
    if (near >= 0 && live) output.store(index, value);
  });
}

template <class Format>
__device__ void duplex(const Group& group, Call call, Parts parts, Span input, Span output) {
  const u32 share = input.share(group.size), first = threadIdx.y * share;
  const u32 start = blockIdx.x * kPayload, stride = gridDim.x * kPayload;
  auto message = [&](u32 turn) { return Message(start + turn * stride, share); };
  duplex<Format>(
      group, call, parts, (share + stride - 1 - start) / stride, message,
      [&](u32 turn) { return message(turn).live ? input.load(first + message(turn).offset) : Vector{}; },
      [&](u32 turn, Vector sum) {
        if (message(turn).live) output.store(first + message(turn).offset, sum);
      });
}

#define KERNEL_OF(name, Format, ...)                                                           \
  extern "C" __global__ void __launch_bounds__(32 * kMaxRanks, 4)                              \
      name##_##Format(const __grid_constant__ Group group, const AllReduce job) {              \
    __shared__ Vector parts[kMaxRanks][32];                                                    \
    pdl_prologue(group, job);                                                                  \
    start_in_turn(job.stagger);                                                                \
    name<Format>(group, __VA_ARGS__, parts, {job.input, job.bytes}, {job.output, job.bytes});  \
  }
#define KERNEL(Format)                                           \
  KERNEL_OF(one_shot, Format, job.call, Turns::across_blocks())  \
  KERNEL_OF(two_shot, Format, job.call, Turns::across_blocks())  \
  KERNEL_OF(duplex, Format, job.call)                            \
  KERNEL_OF(islands, Format, job)
FOR_EACH_FORMAT(KERNEL)
