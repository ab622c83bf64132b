// The all-reduce of large tensors, in a wire format that takes fewer bytes. Each thread moves whole Tiles.
#include "pipeline.cuh"
#include "wire.cuh"

struct NarrowWire {
  Call call;
  Vector* staging;  // [owner][block][slot][writer] of Rows: the owner's own holds its sums
  const Tile* input;
  Tile* output;
  u64 part, piece;  // Vectors of staging for each owner, and Tiles in a piece
  u32 width;        // Tiles of each piece in a chunk: a multiple of 8
};

// One Tile's place in a row of staging. A row has every Tile's first Vector, then every second one and so on, and
// then the headers. So neighbouring threads touch neighbouring bytes, and unused Vectors never cross the link.
// In a `bare` row every Tile is verbatim, and the headers are unused too.
template <class Wire>
class Cell {
 public:
  __device__ static u32 row_vectors(u32 width) { return width * kTileVectors + width / 8; }

  __device__ Cell(Vector* row, u32 width, u32 offset, bool bare)
      : first_(row + offset), header_(reinterpret_cast<u16*>(row + width * kTileVectors) + offset), width_(width),
        bare_(bare) {}

  // Says whether the Tile went verbatim, and leaves it as its readers will see it.
  __device__ bool send(Tile& tile) const {
    const u16 header = bare_ ? kVerbatim : Wire::pack(tile);
    if (!bare_) store_system(header_, header);
#pragma unroll
    for (int i = 0; i < kTileVectors; ++i)
      if (i < Wire::kVectors || header == kVerbatim) store_system(first_ + i * width_, tile.at[i]);
    if (header != kVerbatim) Wire::unpack(tile, header);
    return header == kVerbatim;
  }

  // What every Tile sends. The loads are in flight until `open` needs them.
  struct Packet {
    Vector at[Wire::kVectors];
    u16 header;
  };

  __device__ Packet load() const {
    Packet packet;
    packet.header = bare_ ? kVerbatim : load_system(header_);
#pragma unroll
    for (int i = 0; i < Wire::kVectors; ++i) packet.at[i] = load_system(first_ + i * width_);
    return packet;
  }

  __device__ Tile open(const Packet& packet) const {
    Tile tile = {};
#pragma unroll
    for (int i = 0; i < Wire::kVectors; ++i) tile.at[i] = packet.at[i];
    if (packet.header != kVerbatim) {
      Wire::unpack(tile, packet.header);
    } else {
#pragma unroll
      for (int i = Wire::kVectors; i < kTileVectors; ++i) tile.at[i] = load_system(first_ + i * width_);
    }
    return tile;
  }

 private:
  Vector* const first_;
  u16* const header_;
  const u32 width_;
  const bool bare_;
};

// Verbatim Tiles among packed ones cost a header, a second trip and part of a line each. A block of a lossless wire
// samples the last part that each thread sent in a step. Once more than one in this many were verbatim, its rows
// are bare for the rest of the call.
constexpr u32 kBareAbove = 12;

// Blocks in lockstep would all sit in a barrier at once, with the link idle. So they start in this many waves, each
// an empty step after the one before.
constexpr u32 kWaves = 4;

// A sum of Tiles, in fp32. It starts at minus zero, the one number that changes no other when it is added.
template <class Format>
class Sum {
 public:
  __device__ void add(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < kTileVectors; ++i) at_[i].add(tile.at[i]);
  }

  __device__ Tile rounded() const { return {{at_[0].packed(), at_[1].packed(), at_[2].packed(), at_[3].packed()}}; }

 private:
  static constexpr u64 kSigns = 0x8000800080008000;
  __device__ static Numbers<Format> start() { return Numbers<Format>(Vector{kSigns, kSigns}); }

  Numbers<Format> at_[kTileVectors] = {start(), start(), start(), start()};
};

template <class Format, class Wire>
__device__ void narrow_wire(const Group& group, const NarrowWire& job) {
  const u32 threads = 32 * blockDim.y * blockDim.z;
  const u32 thread = (threadIdx.z * blockDim.y + threadIdx.y) * 32 + threadIdx.x;
  const u64 first = u64(blockIdx.x) * job.width, stride = u64(gridDim.x) * job.width;
  const int chunks = int((job.piece - first + stride - 1) / stride);
  const int last = (group.rank + group.size - 1) % group.size;  // the owner of a step's last turn
  Channel channel(group, threadIdx.z == 0 ? threadIdx.y : group.rank, job.call);
  bool bare = false, verbatim = false;    // this step's rows, and the last part that this thread sent
  __shared__ bool twins_bare[kMaxRanks];  // their rows of the step before

  for (int step = -int(blockIdx.x * kWaves / gridDim.x); step < chunks + 2; ++step) {
    for (u32 offset = thread; offset < job.width; offset += threads) {
      auto exists = [&](int chunk) { return chunk >= 0 && first + chunk * stride + offset < job.piece; };
      auto index = [&](int owner, int chunk) { return owner * job.piece + first + chunk * stride + offset; };
      auto cell = [&](int owner, int writer, int chunk) {
        const u32 row = (blockIdx.x * kPipelineSlots + chunk % kPipelineSlots) * group.size + writer;
        Vector* start = job.staging + owner * job.part + row * Cell<Wire>::row_vectors(job.width);
        return Cell<Wire>(start, job.width, offset, writer == group.rank ? bare : Wire::kLossless && twins_bare[writer]);
      };

      const int sent = step, summed = step - 1, fetched = step - 2;
      Sum<Format> sum;

      // Each turn writes and then reads, so its writes go up the link while it waits. The sum's write has a read
      // behind it too: the last fetch. The parts come in rank order. The ranks take the owners in different orders,
      // since reads of one line wait for each other.
      for (int turn = 0; turn < group.size - 1; ++turn) {
        const int writer = turn + (turn >= group.rank), owner = (group.rank + 1 + turn) % group.size;
        const bool fetches = exists(fetched) && owner != last;
        if (exists(sent)) {
          Tile tile = job.input[index(owner, sent)];
          verbatim = cell(owner, group.rank, sent).send(tile);
        }
        typename Cell<Wire>::Packet part = {}, theirs = {};
        if (exists(summed)) part = cell(group.rank, writer, summed).load();
        if (fetches) theirs = cell(owner, owner, fetched).load();
        if (exists(summed)) {
          if (turn == group.rank) sum.add(job.input[index(group.rank, summed)]);
          sum.add(cell(group.rank, writer, summed).open(part));
        }
        if (fetches) job.output[index(owner, fetched)] = cell(owner, owner, fetched).open(theirs);
      }
      if (exists(summed)) {
        if (group.rank == group.size - 1) sum.add(job.input[index(group.rank, summed)]);
        Tile tile = sum.rounded();
        cell(group.rank, group.rank, summed).send(tile);
        job.output[index(group.rank, summed)] = tile;
      }
      if (exists(fetched)) {
        const Cell<Wire> theirs = cell(last, last, fetched);
        job.output[index(last, fetched)] = theirs.open(theirs.load());
      }
    }
    end_step(channel, bare, Wire::kLossless ? twins_bare : nullptr);
    if (Wire::kLossless) bare = __syncthreads_count(verbatim) * kBareAbove > min(threads, job.width);
  }
}

#define KERNEL_OF(name, Format, Wire)                                                \
  extern "C" __global__ void __launch_bounds__(32 * kPipelineWarps, 1)               \
      name##_##Format(const __grid_constant__ Group group, const NarrowWire job) {   \
    pdl_prologue(group, job);                                                        \
    narrow_wire<Format, Wire>(group, job);                                           \
  }
KERNEL_OF(packed, bfloat16, PackedExponents)
KERNEL_OF(int8, bfloat16, Int8<bfloat16>)
KERNEL_OF(int8, float16, Int8<float16>)
