// Stores into another GPU's memory, as the collectives and NCCL do. It waits for nothing.
// A copy engine would not do: the driver may stage a copy through host memory.
extern "C" __global__ void store_into_peer(ulonglong2* to, const ulonglong2* from) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  to[at] = from[at];
}
