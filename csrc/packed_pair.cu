// One shot between two ranks, in packed exponents. It goes through the mailboxes, so unlike csrc/narrow_wire.cu it
// has no barriers and no pipeline to fill, whether the numbers pack or not.
//
// Each warp has a channel for each Vector of a Tile. In a turn, lane 1 carries the Tiles' headers and each later lane
// a Tile. The fourth Vectors follow a turn behind, once both ranks know up to which lane either needs them.
#include "mailbox.cuh"
#include "wire.cuh"

struct PackedPair {
  Call call;
  const Tile* input;
  Tile* output;
  u64 tiles;
};

constexpr int kPairChannels = 2 * kTileVectors;  // of a block
constexpr int kHeaderLane = 1;
constexpr int kPairTiles = kPayload - kHeaderLane;
constexpr int kHeaderBits = 9;  // an exponent's eight, and one that only kVerbatim has

// Lane 1's Tile, which was zeros, gets a 32-bit word for each bit of the headers.
__device__ inline void gather_headers(Tile& tile, u16 header) {
#pragma unroll
  for (int bit = 0; bit < kHeaderBits; ++bit) {
    const u64 lanes = __ballot_sync(kAllLanes, header >> bit & 1);
    if (threadIdx.x == kHeaderLane) tile.word(bit / 2) |= lanes << bit % 2 * 32;
  }
}

__device__ inline u16 scatter_headers(Tile& tile) {
  u16 header = 0;
#pragma unroll
  for (int bit = 0; bit < kHeaderBits; ++bit)
    header |= (__shfl_sync(kAllLanes, u32(tile.word(bit / 2) >> bit % 2 * 32), kHeaderLane) >> threadIdx.x & 1) << bit;
  return header >> (kHeaderBits - 1) ? kVerbatim : header;
}

extern "C" __global__ void __launch_bounds__(64, 8)
    packed_pair_bfloat16(const __grid_constant__ Group group, const PackedPair job) {
  using Wire = PackedExponents;
  pdl_prologue(group, job);
  const int lane = threadIdx.x;
  const u64 first = (blockIdx.x * 2 + threadIdx.y) * kPairTiles, stride = gridDim.x * 2 * kPairTiles;
  const int turns = int((job.tiles + stride - 1 - first) / stride);
  auto length = [&](int turn) {
    return turn >= 0 && turn < turns ? kHeaderLane + int(min(job.tiles - first - turn * stride, u64(kPairTiles))) : 0;
  };
  auto live = [&](int turn) { return lane > kHeaderLane && lane <= length(turn); };
  auto index = [&](int turn) { return first + turn * stride + lane - kHeaderLane - 1; };
  auto channel = [&](int i) { return Channel(group, 1 - group.rank, job.call, threadIdx.y * kTileVectors + i, kPairChannels); };
  Channel channels[] = {channel(0), channel(1), channel(2)}, fourths = channel(3);

  Vector own_fourth = {};  // these two are of this rank's Tile of `turn`
  u16 own_header = 0;
  Tile earlier = {};  // and these three of the peer's, of the turn before
  u16 earlier_header = 0;
  int fourths_due = 0;
  for (int turn = -1; turn <= turns; ++turn) {
    Tile next = live(turn + 1) ? job.input[index(turn + 1)] : Tile{}, theirs = {};
    const u16 next_header = Wire::pack(next);
    gather_headers(next, next_header);
#pragma unroll
    for (int i = 0; i < Wire::kVectors; ++i) {
      theirs.at[i] = channels[i].receive({}, length(turn));
      channels[i].send(next.at[i], length(turn + 1));
    }
    const u16 header = scatter_headers(theirs);
    earlier.at[Wire::kVectors] = fourths.receive({}, fourths_due);
    fourths_due = 31 - __clz(__ballot_sync(kAllLanes, own_header == kVerbatim || header == kVerbatim) | 1);
    fourths.send(own_fourth, fourths_due);

    if (live(turn - 1)) {
      if (earlier_header != kVerbatim) Wire::unpack(earlier, earlier_header);
#pragma unroll
      for (int i = 0; i < kTileVectors; ++i) {
        Numbers<bfloat16> sum(job.input[index(turn - 1)].at[i]);  // of two numbers, in either order
        sum.add(earlier.at[i]);
        job.output[index(turn - 1)].at[i] = sum.packed();
      }
    }
    own_fourth = next.at[Wire::kVectors], own_header = next_header;
    earlier = theirs, earlier_header = header;
  }
}
