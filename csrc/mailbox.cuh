// The mailbox protocol: how one warp swaps up to 31 Vectors with the matching warp of another rank.
// vllm_overlay/collectives/runtime/layout.py mirrors the constants and structures.
//
// A block is one or more warp groups, each with one warp for each rank. Warp group g of one rank talks to that of
// another through two slots in each one's inbox, used in turn. Every slot has one writer and one reader.
//
// Arrival. Only an aligned 8-byte word is assumed to arrive whole, and in no order. So the lowest bit of
// every word is a tag, which flips each time that word is written, and the reader waits for every tag. The
// data bits that the tags displace travel in lane 0, the header. No value is reserved, nothing is cleared,
// and no flag stands apart from its data, so there is no fence and no atomic.
//
// Reuse. A rank sends message k only after it has read message k-1, which the peer sent only after reading
// message k-2. So the slot of k-2 is free for k. Short messages leave the later lanes out, so each lane
// counts its own messages. The counts live on the device, where a replayed CUDA graph advances them too.
//
// Waiting. A block waits only for its twins, and the host launches no more blocks than fit on a GPU at once.
#pragma once

#include "ptx.cuh"

constexpr int kMaxRanks = 8;
constexpr int kMaxWarps = 32;   // in a block
constexpr int kPayload = 31;    // Vectors in a message: every lane but the header
constexpr int kSlots = 2;
constexpr int kLineLanes = 4;   // whole 64-byte lines are written, which the host takes without reading first
constexpr u32 kAllLanes = ~0u;

constexpr int kEagerPolls = 16;               // before a waiting warp backs off
constexpr u64 kLongestNap = 1'000'000;        // nanoseconds, as are the next three
constexpr u64 kWatchAfter = 1'000'000;        // waited before AbortState is read at all
constexpr u64 kLongestWatch = 20'000'000;     // between two reads of it
constexpr u64 kLongestTick = 100'000'000;     // a longer one is the clock being set or the machine paused

enum Fault : u32 { kNoFault, kLate, kPeerExited, kOtherCall, kStoppedElsewhere };

// One for the group, in host memory.
struct AbortState {
  u64 stopped;                        // sticky: ends every wait, and voids every result since
  u64 deadline;                       // nanoseconds; kept here so that captured graphs see it change
  u64 deadline_resets;                // changes while a rank's host is at work, which restarts every deadline
  u64 halts;                          // whether stopping also ends the CUDA context
  u64 peer_exited[kMaxRanks];         // set by the hosts when that rank's process has ended
  u64 faults[kMaxRanks][kMaxRanks];   // [who gave up][on whom]
};

// An inbox is [warp group][sender][slot][lane], in host memory or in its reader's GPU, pair by pair.
struct Group {
  Vector* outboxes[kMaxRanks];  // the inbox in which that rank gets this one's messages
  Vector* inboxes[kMaxRanks];   // the inbox in which this rank gets that one's
  AbortState* abort_state;
  u32* counts;                  // this rank's own, [warp group][peer][lane]
  int rank, size;
};

struct Call {
  u32 op_tag;      // describes the collective: ranks that disagree about it stop rather than add unrelated numbers
  u32 poll_delay;  // cycles from sending to the first poll: one that comes too early costs a whole trip to the host
};

// Begins a kernel that may be launched early. Its parameters are in no cache yet, so it asks for all of
// them at once, before the wait. The nap is only there to keep the compiler from dropping the loads.
template <class Job>
__device__ void pdl_prologue(const Group& group, const Job& job) {
  constexpr u32 kLineWords = 8, kGroupWords = sizeof group / 4, kJobWords = sizeof job / 4;
  u32 mixed = blockDim.y ^ gridDim.x ^ u32(u64(group.outboxes[threadIdx.y]) ^ u64(group.inboxes[threadIdx.y]) >> 3);
#pragma unroll
  for (u32 word = 0; word < kGroupWords; word += kLineWords) mixed ^= reinterpret_cast<const u32*>(&group)[word];
#pragma unroll
  for (u32 word = 0; word < kJobWords + kLineWords - 2; word += kLineWords)
    mixed ^= reinterpret_cast<const u32*>(&job)[min(word, kJobWords - 2)];  // the last word may be padding
  if (mixed == 0x9e3779b9) __nanosleep(0);
  await_predecessor();
}

// One warp's link to the matching warp of one peer. The whole warp makes it, and calls it together.
class Channel {
 public:
  // A warp may have `count` links to its peer, of which this is `number`. Each takes a warp group's slots.
  __device__ Channel(const Group& group, int peer, Call call, int number = 0, int count = 1)
      : group_(group), peer_(peer), call_(call), lane_(threadIdx.x),
        warp_group_((blockIdx.x * blockDim.z + threadIdx.z) * count + number),
        count_(group.counts + (warp_group_ * group.size + peer) * 32 + lane_), sent_(*count_) {}

  __device__ ~Channel() {
    if (peer_ != group_.rank) *count_ = sent_;
  }

  // Lanes 1 to `length` give a Vector and get the peer's. Once the group has stopped they get zeros.
  __device__ Vector exchange(Vector mine, int length) {
    if (peer_ == group_.rank) return mine;
    if (stopped_ || length == 0) return {};
    write(mine, length);
    spin(call_.poll_delay);
    return read(length);
  }

  // The halves of an exchange, with no poll delay. Each `send` is followed by a `receive` with the same arguments.
  __device__ void send(Vector mine, int length) {
    if (peer_ != group_.rank && !stopped_ && length) write(mine, length);
  }

  __device__ Vector receive(Vector mine, int length) {
    if (peer_ == group_.rank) return mine;
    return stopped_ || length == 0 ? Vector{} : read(length);
  }

  // A `receive` from a peer in two halves. The first poll is in flight between them, beside other channels' reads.
  __device__ Vector peek(int length) const { return length && used(length) ? load_system(arrival()) : Vector{}; }

  __device__ Vector receive_peeked(Vector peeked, int length) {
    return stopped_ || length == 0 ? Vector{} : read(length, peeked, has_tags(peeked, tag()));
  }

 private:
  struct Patience {
    u64 deadline_resets = 0, reset_at = 0;
  };

  __device__ bool used(int length) const { return lane_ / kLineLanes <= length / kLineLanes; }
  __device__ u64 tag() const { return ~sent_ / kSlots & 1; }  // inboxes start as zeros, so the first tag is 1
  __device__ u32 op_tag() const { return (call_.op_tag + sent_) << 1; }

  __device__ void write(Vector mine, int length) const {
    const u64 lows = __ballot_sync(kAllLanes, mine.low & 1), highs = __ballot_sync(kAllLanes, mine.high & 1);
    if (lane_ == 0) mine = {lows << 32 | op_tag(), highs << 32};
    if (used(length)) store_system(slot(group_.outboxes[peer_], group_.rank), with_lowest_bits(mine, tag(), tag()));
  }

  __device__ Vector read(int length, Vector theirs = {}, bool arrived = false) {
    const u32 expected = op_tag();
    Fault fault = await(used(length) && !arrived ? arrival() : nullptr, tag(), theirs);
    sent_ += used(length);
    if (!fault && __any_sync(kAllLanes, lane_ == 0 && (u32(theirs.low) & ~1u) != expected)) fault = kOtherCall;
    if (fault) {
      stop(fault);
      return {};
    }
    const u32 their_lows = __shfl_sync(kAllLanes, u32(theirs.low >> 32), 0);
    const u32 their_highs = __shfl_sync(kAllLanes, u32(theirs.high >> 32), 0);
    return with_lowest_bits(theirs, their_lows >> lane_ & 1, their_highs >> lane_ & 1);
  }

  __device__ static Vector with_lowest_bits(Vector value, u64 low, u64 high) {
    return {(value.low & ~1ull) | low, (value.high & ~1ull) | high};
  }

  __device__ bool has_tags(Vector value, u64 tag) const { return (value.low & 1) == tag && (value.high & 1) == tag; }
  __device__ const Vector* arrival() const { return slot(group_.inboxes[peer_], peer_); }

  __device__ Vector* slot(Vector* inbox, int writer) const {
    return inbox + ((warp_group_ * group_.size + writer) * kSlots + sent_ % kSlots) * 32 + lane_;
  }

  // Polls until every lane that has a slot has seen both its tags. A lane that has stops polling.
  __device__ Fault await(const Vector* from, u64 tag, Vector& value) const {
    auto arrived = [&] {
      if (from) {
        value = load_system(from);
        if (has_tags(value, tag)) from = nullptr;
      }
      return !__any_sync(kAllLanes, from != nullptr);
    };
#pragma unroll 1
    for (int polls = 0; polls < kEagerPolls; ++polls)
      if (arrived()) return kNoFault;

    // Naps grow with the wait, so polls leave a narrow link to the writes and still add little delay.
    // AbortState is read more rarely yet: many warps reading its one line stall all other work on the GPU.
    Patience patience;
    for (u64 waited = 0, watch_at = kWatchAfter, before = nanoseconds();;) {
      __nanosleep(u32(min(waited / 32, kLongestNap)));
      const u64 now = nanoseconds();
      waited += min(now - before, kLongestTick);
      before = now;
      const bool watches = lane_ == 0 && waited > watch_at;
      if (watches) watch_at = waited + min(waited, kLongestWatch);
      const u32 fault = __shfl_sync(kAllLanes, u32(watches ? watch(waited, patience) : kNoFault), 0);
      if (arrived()) return kNoFault;  // a peer may have sent its last message and then left
      if (fault) return Fault(fault);
    }
  }

  __device__ Fault watch(u64 waited, Patience& patience) const {
    const AbortState* abort_state = group_.abort_state;
    if (const u64 resets = load_system(&abort_state->deadline_resets); resets != patience.deadline_resets)
      patience = {resets, waited};
    waited -= patience.reset_at;
    const u64 deadline = load_system(&abort_state->deadline);
    if (load_system(&abort_state->peer_exited[peer_])) return kPeerExited;
    // Ranks that wait for a waiting rank expire together. All of them record it, and the host follows the chain.
    if (load_system(&abort_state->stopped)) return waited > deadline / 2 ? kLate : kStoppedElsewhere;
    return waited > deadline ? kLate : kNoFault;
  }

  // The fence puts `stopped` in memory before anything that this rank computes from now on.
  __device__ void stop(Fault fault) {
    stopped_ = true;
    if (lane_ == 0) {
      AbortState* abort_state = group_.abort_state;
      u64* record = &abort_state->faults[group_.rank][peer_];
      if (fault != kStoppedElsewhere && !load_system(record)) store_system(record, fault);
      store_system(&abort_state->stopped, 1);
      fence_system();
      if (load_system(&abort_state->halts)) halt();
    }
    __syncwarp();
  }

  const Group& group_;
  const int peer_;
  const Call call_;
  const int lane_, warp_group_;
  u32* const count_;
  u32 sent_;
  bool stopped_ = false;
};
