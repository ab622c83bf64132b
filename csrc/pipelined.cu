// Collectives for large tensors. The data go through host memory bare, at the link's full rate, and the
// mailboxes only say when they are there. A sum is written once, and every other rank reads that one copy.
#include "numbers.cuh"
#include "pipeline.cuh"

struct Pipelined {
  Call call;
  Vector* staging;       // [owner][block][slot][writer][width]: the owner's own row holds its sums
  const Vector* pieces;  // what to sum, or null where `sums` is given
  Vector* sums;          // this rank's piece of them
  Vector* all_sums;      // or null where they stay with their owners
  u64 part, piece;       // Vectors of staging for each owner, and in a piece
  u32 width;             // Vectors of each piece in a chunk
};

template <class Format>
__device__ void pipelined(const Group& group, const Pipelined& job) {
  const u32 threads = 32 * blockDim.y * blockDim.z;
  const u32 thread = (threadIdx.z * blockDim.y + threadIdx.y) * 32 + threadIdx.x;
  const u64 first = u64(blockIdx.x) * job.width, stride = u64(gridDim.x) * job.width;
  const int chunks = int((job.piece - first + stride - 1) / stride);
  const int summing = job.pieces != nullptr, sharing = job.all_sums != nullptr;
  Channel channel(group, threadIdx.z == 0 ? threadIdx.y : group.rank, job.call);

  for (int step = 0; step < chunks + summing + sharing; ++step) {
    for (u32 offset = thread; offset < job.width; offset += threads) {
      auto index = [&](int chunk) { return first + chunk * stride + offset; };
      auto exists = [&](int chunk) { return chunk >= 0 && index(chunk) < job.piece; };
      auto cell = [&](int owner, int writer, int chunk) {
        const u32 row = (blockIdx.x * kPipelineSlots + chunk % kPipelineSlots) * group.size + writer;
        return job.staging + owner * job.part + row * job.width + offset;
      };
      Vector parts[kMaxRanks];  // all of a stage's loads are in flight together

      if (summing && exists(step)) {
        for_others(group, [&](int owner) { parts[owner] = job.pieces[owner * job.piece + index(step)]; });
        for_others(group, [&](int owner) { store_system(cell(owner, group.rank, step), parts[owner]); });
      }
      if (const int chunk = step - summing; exists(chunk)) {
        Vector own = summing ? job.pieces[group.rank * job.piece + index(chunk)] : job.sums[index(chunk)];
        if (summing) {
          for_others(group, [&](int writer) { parts[writer] = load_system(cell(group.rank, writer, chunk)); });
          Numbers<Format> sum(group.rank == 0 ? own : parts[0]);
#pragma unroll
          for (int rank = 1; rank < kMaxRanks; ++rank)
            if (rank < group.size) sum.add(rank == group.rank ? own : parts[rank]);
          own = sum.packed();
        }
        if (sharing) store_system(cell(group.rank, group.rank, chunk), own);
        (sharing ? job.all_sums + group.rank * job.piece : job.sums)[index(chunk)] = own;
      }
      if (const int chunk = step - summing - 1; sharing && exists(chunk)) {
        for_others(group, [&](int owner) { parts[owner] = load_system(cell(owner, owner, chunk)); });
        for_others(group, [&](int owner) { job.all_sums[owner * job.piece + index(chunk)] = parts[owner]; });
      }
    }
    end_step(channel);
  }
}

#define KERNEL(Format)                                                                \
  extern "C" __global__ void __launch_bounds__(32 * kPipelineWarps, 1)                \
      pipelined_##Format(const __grid_constant__ Group group, const Pipelined job) {  \
    pdl_prologue(group, job);                                                         \
    pipelined<Format>(group, job);                                                    \
  }
FOR_EACH_FORMAT(KERNEL)
