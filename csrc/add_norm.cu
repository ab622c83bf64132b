// All-reduce, residual add and RMS norm. A block takes one row at a time, with a thread for each Vector.
// The bits depend neither on the number of shots nor on the block's shape.
#include "duplex.cuh"

struct AddNorm {
  Call call;
  Vector* input;
  const Vector* residual;  // or null
  const Vector* weight;
  Vector* normed;
  Vector* total;           // the sum with the residual added
  int rows, width;         // in Vectors
  int gemma;               // scales by 1 + weight, and does not round before it
  float epsilon;
  u32 stagger;             // cycles between the starts of two warp groups
};

// The add and the norm of summed rows. The whole block makes it, and calls it together.
template <class Format>
class Norm {
 public:
  __device__ explicit Norm(const AddNorm& job)
      : job_(job), lane_(threadIdx.x), warp_(threadIdx.z * blockDim.y + threadIdx.y), column_(warp_ * 32 + lane_),
        live_(column_ < job.width), weight_(live_ ? job.weight[column_] : Vector{}),
        share_(__fdividef(1, job.width * Numbers<Format>::kCount)) {}

  __device__ u64 start(int row) const { return u64(row) * job_.width; }
  __device__ Span input(int row) const { return {job_.input + start(row), job_.width * sizeof(Vector)}; }
  __device__ Vector residual(int row) const {
    return live_ && job_.residual ? job_.residual[start(row) + column_] : Vector{};
  }

  // A barrier must come between two calls. No thread reads `sums` once another has returned.
  __device__ void finish(int row, const Vector* sums, Vector residual) const {
    __shared__ float squares[kMaxWarps];
    // One multiprocessor runs all these warps, so those with no column keep out of the way.
    Numbers<Format> numbers(Vector{});
    if (warp_ * 32 < job_.width) {
      if (live_) numbers = Numbers<Format>(sums[column_]);
      if (job_.residual) numbers.add(residual);
      const float own_squares = sum_over_lanes(numbers.sum_of_squares());
      if (lane_ == 0) squares[warp_] = own_squares;
      if (live_) job_.total[start(row) + column_] = numbers.packed();
    }
    __syncthreads();
    if (warp_ * 32 >= job_.width) return;

    const float scale = rsqrtf(sum_over_lanes(lane_ * 32 < job_.width ? squares[lane_] : 0) * share_ + job_.epsilon);
    const Numbers<Format> weights(weight_);
#pragma unroll
    for (float& number : numbers.at) number *= scale;
    if (!job_.gemma) numbers = Numbers<Format>(numbers.packed());
#pragma unroll
    for (int i = 0; i < numbers.kCount; ++i) numbers.at[i] *= job_.gemma ? weights.at[i] + 1 : weights.at[i];
    if (live_) job_.normed[start(row) + column_] = numbers.packed();
  }

 private:
  const AddNorm& job_;
  const int lane_, warp_, column_;
  const bool live_;
  const Vector weight_;
  const float share_;
};

// With no shots, the input is the sum already.
template <class Format, int kShots>
__device__ void add_norm(const Group& group, const AddNorm& job) {
  __shared__ Vector parts[kMaxWarps][32], sums[kMaxWarps * 32];
  const Norm<Format> norm(job);
  for (int row = blockIdx.x; row < job.rows; row += gridDim.x) {
    const Vector residual = norm.residual(row);
    const Span input = norm.input(row), output = {sums, job.width * sizeof(Vector)};
    const Parts own = parts + threadIdx.z * blockDim.y;
    if (kShots == 1) one_shot<Format>(group, job.call, Turns::within_block(), own, input, output);
    if (kShots == 2) two_shot<Format>(group, job.call, Turns::within_block(), own, input, output);
    if (kShots || row != blockIdx.x) __syncthreads();
    norm.finish(row, kShots ? sums : input.data, residual);
  }
}

// A block's next rows travel while it norms one.
// A row is one turn; the widest are two halves, as a message has 31 Vectors.
template <class Format>
__device__ void duplex_add_norm(const Group& group, const AddNorm& job) {
  __shared__ Vector parts[kMaxWarps][32], sums[kMaxWarps * 32];
  const Norm<Format> norm(job);
  const u32 share = norm.input(0).share(group.size), first = threadIdx.y * share;
  const u32 wide = share > blockDim.z * kPayload;
  const u32 turns = (job.rows + gridDim.x - 1 - blockIdx.x) / gridDim.x << wide;
  auto row = [&](u32 turn) { return int(blockIdx.x + (turn >> wide) * gridDim.x); };
  auto message = [&](u32 turn) {
    const u32 half = (share + wide) >> wide, start = (turn & wide) * half;
    return Message(start + threadIdx.z * kPayload, turn < turns ? min(start + half, share) : 0);
  };
  auto exists = [&](u32 turn) { return message(turn).live && first + message(turn).offset < job.width; };
  duplex<Format>(
      group, job.call, parts + threadIdx.z * blockDim.y, turns, message,
      [&](u32 turn) { return exists(turn) ? norm.input(row(turn)).data[first + message(turn).offset] : Vector{}; },
      [&](u32 turn, Vector sum) {
        if (exists(turn)) sums[first + message(turn).offset] = sum;
        if ((turn & wide) != wide) return;
        const Vector residual = norm.residual(row(turn));
        __syncthreads();
        norm.finish(row(turn), sums, residual);
      });
}

#define KERNEL_OF(name, Format, ...)                                             \
  extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, 1)                \
      name##_##Format(const __grid_constant__ Group group, const AddNorm job) {  \
    pdl_prologue(group, job);                                                    \
    start_in_turn(job.stagger);                                                  \
    __VA_ARGS__(group, job);                                                     \
  }
#define KERNEL(Format)                                       \
  KERNEL_OF(add_norm_alone, Format, add_norm<Format, 0>)     \
  KERNEL_OF(add_norm_one_shot, Format, add_norm<Format, 1>)  \
  KERNEL_OF(add_norm_two_shot, Format, add_norm<Format, 2>)  \
  KERNEL_OF(add_norm_duplex, Format, duplex_add_norm<Format>)
FOR_EACH_FORMAT(KERNEL)
