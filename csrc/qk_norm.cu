// MiniMax's RMS norm of Q and K across all heads, when each rank holds some of the heads.
// The ranks exchange two sums of squares a token. A token's result does not depend on the rest of the batch.
#include "mailbox.cuh"
#include "numbers.cuh"

constexpr int kWarps = kMaxRanks, kThreads = 32 * kWarps;
constexpr int kTokensPerMessage = 2 * kPayload;  // a Vector holds the sums of two tokens

// Widths and the stride count Vectors. A row of `qkv` starts with Q, which K follows.
struct QkNorm {
  const Vector* qkv;
  const Vector* weights[2];
  Vector* outputs[2];
  int tokens, stride, widths[2];
  float epsilon;
  u32 call;
};

__device__ inline float sum_over_lanes(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <class Format>
__device__ void qk_norm(const Group& group, const QkNorm& job) {
  __shared__ float squares[kTokensPerMessage * 2][kWarps];  // [token, then Q or K][warp]
  __shared__ Vector parts[kMaxRanks][32];
  __shared__ float totals[kTokensPerMessage * 2];
  const int lane = threadIdx.x, warp = threadIdx.y, thread = warp * 32 + lane;
  const int q_width = job.widths[0], width = q_width + job.widths[1];
  auto weight = [&](int column) {
    return column < q_width ? job.weights[0] + column : job.weights[1] + column - q_width;
  };
  for (int column = thread; column < width; column += kThreads) prefetch(weight(column));
  await_predecessor();
  Channel channel(group, warp < group.size ? warp : group.rank, job.call);

  const int batch = min((job.tokens + int(gridDim.x) - 1) / int(gridDim.x), kTokensPerMessage);
  for (int first = blockIdx.x * batch; first < job.tokens; first += gridDim.x * batch) {
    const int tokens = min(batch, job.tokens - first);
    const Vector* rows = job.qkv + u64(first) * job.stride;

    for (int token = 0; token < tokens; ++token) {
      float q = 0, k = 0;
      for (int column = thread; column < width; column += kThreads) {
        const Numbers<Format> numbers(rows[u64(token) * job.stride + column]);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < numbers.kCount; ++i) sum += numbers.at[i] * numbers.at[i];
        if (column < q_width) q += sum; else k += sum;
      }
      q = sum_over_lanes(q), k = sum_over_lanes(k);
      if (lane == 0) squares[token * 2][warp] = q, squares[token * 2 + 1][warp] = k;
    }
    __syncthreads();

    // Lane 1 carries the first four sums, lane 2 the next four, and so on.
    auto carried = [&](int i) { return lane >= 1 && (lane - 1) * 4 + i < tokens * 2; };
    if (warp < group.size) {
      Numbers<float32> mine(Vector{});
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (carried(i))
          for (int from = 0; from < kWarps; ++from) mine.at[i] += squares[(lane - 1) * 4 + i][from];
      parts[warp][lane] = channel.exchange(mine.packed(), (tokens + 1) / 2);
    }
    __syncthreads();
    if (warp == 0) {
      const Numbers<float32> all(sum_in_rank_order<float32>(parts, group.size, lane));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (carried(i)) totals[(lane - 1) * 4 + i] = all.at[i];
    }
    __syncthreads();

    for (int token = 0; token < tokens; ++token) {
      for (int column = thread; column < width; column += kThreads) {
        const bool is_q = column < q_width;
        const int own_width = is_q ? q_width : width - q_width;
        Numbers<Format> numbers(rows[u64(token) * job.stride + column]);
        const Numbers<Format> weights(*weight(column));
        // K heads that several ranks hold count once for each, in the sum and in the divisor alike.
        const float mean = totals[token * 2 + !is_q] / float(own_width * numbers.kCount * group.size);
        const float scale = rsqrtf(mean + job.epsilon);
#pragma unroll
        for (int i = 0; i < numbers.kCount; ++i) numbers.at[i] = numbers.at[i] * scale * weights.at[i];
        Vector* output = is_q ? job.outputs[0] + column : job.outputs[1] + column - q_width;
        output[u64(first + token) * own_width] = numbers.packed();
      }
    }
  }
}

#define KERNEL(Format)                                                             \
  extern "C" __global__ void __launch_bounds__(kThreads, 4)                        \
      qk_norm_##Format(const __grid_constant__ Group group, const QkNorm job) {    \
    qk_norm<Format>(group, job);                                                   \
  }
FOR_EACH_FORMAT(KERNEL)
