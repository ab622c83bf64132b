// Runs the kernels on a CPU, as unkindly as PTX allows. Each GPU thread is a fiber; warps run in a seeded
// random order; and each 8 bytes of a system-scope store arrive on their own, late and out of order.
// Half of the stores that nobody polls are held back for as long as the fences allow, so a missing release fence
// shows however the host schedules the ranks.
#include <setjmp.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstddef>
#include <functional>
#include <random>
#include <vector>

#include "kernels.inc"  // Written by __init__.py, as is launchers.inc.

namespace {

struct Fiber {
  jmp_buf place;
  bool started, done;
  alignas(16) char stack[32 << 10];
};
struct Barrier {
  int waiting;
  u32 passed;
};
struct Store {
  u64* to;
  u64 value;
  bool is_short;  // two bytes
};

Fiber fibers[kMaxWarps][32];
jmp_buf scheduler;
Barrier warp_barriers[kMaxWarps], block_barrier;
u32 warp_values[kMaxWarps][2][32];
int block_threads;
bool halted;
std::function<void()> kernel;
std::vector<Store> in_flight, held;
size_t released, fenced[kMaxWarps];  // how many held stores have arrived, and came before each warp's last fence
const Group* running_group;
std::minstd_rand random_bits;
u32 watches;

int this_warp() { return threadIdx.z * blockDim.y + threadIdx.y; }
Fiber& this_fiber() { return fibers[this_warp()][threadIdx.x]; }

void yield() {
  if (!_setjmp(this_fiber().place)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    kernel();
    this_fiber().done = true;
    yield();
  }
}

// _longjmp makes no system call, so a context is used only to get onto each stack once.
[[gnu::noinline]] void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack, .ss_size = sizeof fiber.stack};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void wait_at(Barrier& barrier, int threads) {
  const u32 passed = barrier.passed;
  if (++barrier.waiting == threads) barrier = {0, passed + 1};
  while (barrier.passed == passed) yield();
}

void arrive(Store store) {
  if (store.is_short) __atomic_store_n(reinterpret_cast<u16*>(store.to), u16(store.value), __ATOMIC_SEQ_CST);
  else __atomic_store_n(store.to, store.value, __ATOMIC_SEQ_CST);
}

// Stores to one address keep their order, and no others do.
void deliver(size_t count) {
  while (count-- && !in_flight.empty()) {
    const u64* address = in_flight[random_bits() % in_flight.size()].to;
    auto store = std::find_if(in_flight.begin(), in_flight.end(), [&](Store each) { return each.to == address; });
    arrive(*store);
    in_flight.erase(store);
  }
}

void release(size_t count) {
  while (released < count) arrive(held[released++]);
}

bool is_polled(const void* address) {
  const Group& group = *running_group;
  auto within = [&](const void* start, size_t bytes) { return u64(address) - u64(start) < bytes; };
  return within(group.abort_state, sizeof(AbortState)) ||
         std::any_of(group.outboxes, group.outboxes + group.size, [&](Vector* box) { return within(box, INBOX_BYTES); });
}

void send(Store store) {
  const bool polled = is_polled(store.to);
  if (polled) release(fenced[this_warp()]);
  (polled || u64(store.to) / 64 % 2 ? in_flight : held).push_back(store);
}

void run_block(int warps) {
  block_threads = 32 * warps;
  for (int warp = 0; warp < warps; ++warp)
    for (Fiber& fiber : fibers[warp]) fiber.done = false;
  for (int running = block_threads; running && !halted;) {
    const u32 warp = random_bits() % warps, first = random_bits();
    for (u32 i = 0; i < 32; ++i) {
      threadIdx = {(first + i) % 32, warp % blockDim.y, warp / blockDim.y};
      if (this_fiber().done) continue;
      resume(this_fiber());
      running -= this_fiber().done;
    }
    deliver(random_bits() % 48);
    if (random_bits() % 512 == 0) usleep(random_bits() % 300);
  }
}

template <class Job>
bool launch(void (*function)(Group, Job), const Group* group, const Job* job, u32 blocks, u32 warp_groups) {
  running_group = group;
  held.clear(), released = 0, std::ranges::fill(fenced, 0);
  kernel = [=] { function(*group, *job); };
  gridDim.x = blocks, blockDim = {32, u32(group->size), warp_groups};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(blockDim.y * warp_groups);
  deliver(in_flight.size());
  release(held.size());
  return !halted;
}

}  // namespace

const u32* warp_gather(u32 value) {
  Barrier& barrier = warp_barriers[this_warp()];
  u32* values = warp_values[this_warp()][barrier.passed % 2];
  values[threadIdx.x] = value;
  wait_at(barrier, 32);
  return values;
}

void __syncthreads() { wait_at(block_barrier, block_threads); }
void __nanosleep(u32 time) {
  if (threadIdx.x == 0) usleep(time / 1000);
}
u64 load_system(const u64* from) {
  watches += from == &running_group->abort_state->deadline;
  return __atomic_load_n(from, __ATOMIC_SEQ_CST);
}
void store_system(u64* to, u64 value) { send({to, value}); }
u16 load_system(const u16* from) { return __atomic_load_n(from, __ATOMIC_SEQ_CST); }
void store_system(u16* to, u16 value) { send({reinterpret_cast<u64*>(to), value, true}); }
void halt() { halted = true; }

void fence_system() {
  deliver(in_flight.size());
  fenced[this_warp()] = held.size();
}

u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

#define LAUNCHER(Job)                                                                            \
  bool launch_##Job(void (*function)(Group, Job), Group* group, Job* job, u32 blocks, u32 warp_groups) { \
    return launch(function, group, job, blocks, warp_groups);                                          \
  }

extern "C" {
void seed(u32 value) { random_bits.seed(value + 1); }
u32 reads_of_the_deadline() { return watches; }
#include "launchers.inc"
}
