// One shot between two ranks, in packed exponents. It goes through the mailboxes, so unlike csrc/narrow_wire.cu it
// has no barriers and no pipeline to fill, whether the numbers pack or not.
//
// In a turn, each payload lane of a warp swaps one Tile. The warp has a channel for each Vector of a Tile, and one
// for the headers. The fourth Vectors follow a turn behind, side by side, once both ranks know which either needs.
#include "pipeline.cuh"
#include "wire.cuh"

struct PackedPair {
  Call call;
  const Tile* input;
  Tile* output;
  u64 tiles;
};

constexpr int kPairChannels = 2 * (kTileVectors + 1);  // of a warp group
constexpr int kHeaderBits = 9;                         // an exponent's eight, and one that only kVerbatim has
constexpr int kHeaderLanes = 3;                        // they hold a 32-bit word for each of those bits

// Once more of a turn's Tiles than this were verbatim on either rank, packing saves too little for its work.
// The warp's later turns are then bare: every Tile is verbatim, and no headers are sent.
constexpr int kPairBareAbove = kPayload / 2;
constexpr u32 kPayloadLanes = kAllLanes - 1;

__device__ inline Vector shuffle(Vector value, u32 lane) {
  auto word = [&](u64 bits) {
    return __shfl_sync(kAllLanes, u32(bits), lane) | u64(__shfl_sync(kAllLanes, u32(bits >> 32), lane)) << 32;
  };
  return {word(value.low), word(value.high)};
}

// Moves the Vectors of these `lanes` to lanes 1, 2 and so on.
__device__ inline Vector compact(Vector value, u32 lanes) {
  if (lanes == 0 || lanes == kPayloadLanes) return value;
  u32 source = 0;  // the last lane below which there are fewer of them than this lane's number
#pragma unroll
  for (u32 step = 16; step; step /= 2)
    if (u32(__popc(lanes & ((1u << (source + step)) - 1))) < threadIdx.x) source += step;
  return shuffle(value, source);
}

// Moves them back.
__device__ inline Vector expand(Vector value, u32 lanes) {
  return lanes == 0 || lanes == kPayloadLanes ? value : shuffle(value, __popc(lanes << (31 - threadIdx.x)));
}

__device__ inline Vector gather_headers(u16 header) {
  Vector words = {};
#pragma unroll
  for (int bit = 0; bit < kHeaderBits; ++bit) {
    const u64 lanes = __ballot_sync(kAllLanes, header >> bit & 1);
    if (threadIdx.x == 1 + bit / 4) (bit % 4 < 2 ? words.low : words.high) |= lanes << bit % 2 * 32;
  }
  return words;
}

__device__ inline u16 scatter_headers(Vector words) {
  u16 header = 0;
#pragma unroll
  for (int bit = 0; bit < kHeaderBits; ++bit) {
    const u32 word = u32((bit % 4 < 2 ? words.low : words.high) >> bit % 2 * 32);
    header |= (__shfl_sync(kAllLanes, word, 1 + bit / 4) >> threadIdx.x & 1) << bit;
  }
  return header >> (kHeaderBits - 1) ? kVerbatim : header;
}

// Without kPacks, every turn is bare.
template <class Format, bool kPacks>
__device__ void packed_pair(const Group& group, const PackedPair& job) {
  using Wire = PackedExponents;
  const int lane = threadIdx.x;
  const u64 first = ((blockIdx.x * blockDim.z + threadIdx.z) * 2 + threadIdx.y) * kPayload;
  const u64 stride = gridDim.x * blockDim.z * 2 * kPayload;
  const int turns = int((job.tiles + stride - 1 - first) / stride);
  auto length = [&](int turn) {
    return turn >= 0 && turn < turns ? int(min(job.tiles - first - turn * stride, u64(kPayload))) : 0;
  };
  auto live = [&](int turn) { return lane > 0 && lane <= length(turn); };
  auto index = [&](int turn) { return first + turn * stride + lane - 1; };
  auto channel = [&](int number) {
    return Channel(group, 1 - group.rank, job.call, threadIdx.y * kPairChannels / 2 + number, kPairChannels);
  };
  Channel channels[] = {channel(0), channel(1), channel(2)}, fourths = channel(3), headers = channel(4);
  int bare_from = turns;
  auto header_lanes = [&](int turn) { return kPacks && turn >= 0 && turn < bare_from ? kHeaderLanes : 0; };

  Vector own_fourth = {};  // these two are of this rank's Tile of `turn`
  u16 own_header = 0;
  Tile earlier = {};  // and these three of the peer's, of the turn before
  u16 earlier_header = 0;
  u32 verbatim = 0;  // the lanes whose fourth Vectors are on their way
  for (int turn = -1; turn <= turns; ++turn) {
    Tile next = live(turn + 1) ? job.input[index(turn + 1)] : Tile{}, theirs = {};
    const u16 next_header = header_lanes(turn + 1) ? Wire::pack(next) : kVerbatim;
    const Vector next_headers = header_lanes(turn + 1) ? gather_headers(next_header) : Vector{};

    // Each write is followed by a read on another channel, as in csrc/duplex.cuh. The headers share the third's trip.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      theirs.at[i] = channels[i].receive({}, length(turn));
      channels[i].send(next.at[i], length(turn + 1));
    }
    Vector their_headers = headers.peek(header_lanes(turn));
    theirs.at[2] = channels[2].receive({}, length(turn));
    their_headers = headers.receive_peeked(their_headers, header_lanes(turn));
    headers.send(next_headers, header_lanes(turn + 1));
    channels[2].send(next.at[2], length(turn + 1));
    earlier.at[3] = expand(fourths.receive({}, __popc(verbatim)), verbatim);

    const u16 header = header_lanes(turn) ? scatter_headers(their_headers) : kVerbatim;
    verbatim = __ballot_sync(kAllLanes, live(turn) && (own_header == kVerbatim || header == kVerbatim));
    fourths.send(compact(own_fourth, verbatim), __popc(verbatim));
    if (__popc(verbatim) > kPairBareAbove) bare_from = min(bare_from, turn + 2);

    if (live(turn - 1)) {
      if (kPacks && earlier_header != kVerbatim) Wire::unpack(earlier, earlier_header);
      const Tile own = job.input[index(turn - 1)];
#pragma unroll
      for (int i = 0; i < kTileVectors; ++i) {
        Numbers<Format> sum(group.rank ? earlier.at[i] : own.at[i]);
        sum.add(group.rank ? own.at[i] : earlier.at[i]);
        job.output[index(turn - 1)].at[i] = sum.packed();
      }
    }
    own_fourth = next.at[3], own_header = next_header;
    earlier = theirs, earlier_header = header;
  }
}

#define KERNEL_OF(Format, packs)                                                          \
  extern "C" __global__ void __launch_bounds__(32 * kPipelineWarps, 1)                    \
      packed_pair_##Format(const __grid_constant__ Group group, const PackedPair job) {   \
    pdl_prologue(group, job);                                                             \
    packed_pair<Format, packs>(group, job);                                               \
  }
KERNEL_OF(bfloat16, true)
KERNEL_OF(float16, false)
KERNEL_OF(float32, false)
