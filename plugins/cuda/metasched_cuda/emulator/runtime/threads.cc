// Runs a grid one block at a time, with a fiber for each thread.
//
// A thread runs until it has to wait for others. A warp runs until all its lanes are at a barrier
// or finished, or wait for an event that another warp brings about. When the whole block is at the
// same barrier, the next interval begins.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>

#include "runtime.h"

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace emulator {
namespace {

enum class State { ready, at_barrier, at_active_mask, at_shuffle, at_matrix, at_event, finished };

struct Wait {
  const void* event;
  const char *kind, *what;
};

struct Thread {
  State state;
  int line;
  dim3 index;
  bool started;
  unsigned mask;  // The lanes that a warp operation waits for.
  int source_lane;
  uint64_t sent, received;
  std::initializer_list<uintptr_t> operands;
  Wait wait;
  jmp_buf context;
};

Thread threads[kMaxThreads];
int thread_count;
bool was_notified;  // So a thread whose turn has passed may be ready again.
const Launch* current_launch;
jmp_buf scheduler, abandon;
const char* last_kind = "";
char last_reason[768];

// Staggered, or the tops of all stacks would compete for the same cache sets.
constexpr size_t kStackStride = kStackBytes + 4096 + 320;
char* stacks;

// Fibers begin with makecontext and switch with _longjmp, as swapcontext makes a system call.

Thread& self() { return threads[running.actor]; }

[[gnu::noinline]] void suspend(State state, int line) {
  settle_writes();
  self().state = state;
  self().line = line;
  if (!_setjmp(self().context)) _longjmp(scheduler, 1);
}

void run_fiber() {
  for (;;) {  // One turn for each block.
    forget_copies(running.actor);
    forget_stores(running.actor);
    current_launch->run_thread(*current_launch);
    suspend(State::finished, 0);
  }
}

[[gnu::noinline]] void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {running.stack, 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, run_fiber, 0);
  self().started = true;
  setcontext(&context);
}

void select_thread(const Thread& thread) {
  running.actor = &thread - threads;
  running.stack = stacks + running.actor * kStackStride;
  threadIdx = thread.index;
}

[[gnu::noinline]] void resume(Thread& thread) {
  select_thread(thread);
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.context, 1);
  start_fiber();
}

struct Warp {
  Thread* lanes;
  int size;

  template <typename Predicate>
  unsigned mask_of(Predicate holds) const {
    unsigned mask = 0;
    for (int i = 0; i < size; ++i) mask |= unsigned(holds(lanes[i])) << i;
    return mask;
  }

  unsigned waiting_with(const Thread& leader) const {
    return mask_of([&](auto& t) { return t.state == leader.state && t.line == leader.line; });
  }

  template <typename Result>
  void wake(unsigned group, Result result) {
    for (int i = 0; i < size; ++i) {
      if (!(group >> i & 1)) continue;
      lanes[i].received = result(lanes[i]);
      lanes[i].state = State::ready;
    }
  }

  bool complete_shuffle(const Thread& leader) {
    unsigned alive = mask_of([](auto& t) { return t.state != State::finished; });
    unsigned agreeing = mask_of([&](auto& t) { return t.mask == leader.mask; });
    unsigned group = leader.mask & alive;
    if (group & ~(waiting_with(leader) & agreeing)) return false;
    // A lane that takes no part gives an undefined value. All ones is a NaN in every float type.
    wake(group, [&](auto& t) {
      return group >> t.source_lane & 1 ? lanes[t.source_lane].sent : ~uint64_t(0);
    });
    return true;
  }

  bool complete_matrix(const Thread& leader) {
    if (waiting_with(leader) != ~0u) return false;
    for (Thread* t = lanes; t < lanes + size; ++t) {
      if (std::equal(t->operands.begin(), t->operands.end(), leader.operands.begin())) continue;
      select_thread(*t);
      fault("divergence", "its matrix operands on line %d differ from the first lane's", t->line);
    }
    wake(~0u, [](auto&) { return 0; });
    return true;
  }

  // Completes one warp operation, if any can be.
  bool advance() {
    if (was_notified && mask_of([](auto& t) { return t.state == State::ready; })) return true;
    const Thread* polling = nullptr;
    for (Thread* t = lanes; t < lanes + size; ++t) {
      if (t->state == State::at_shuffle && complete_shuffle(*t)) return true;
      if (t->state == State::at_matrix && complete_matrix(*t)) return true;
      if (t->state == State::at_active_mask && (!polling || t->line < polling->line)) polling = t;
    }
    if (!polling) return false;
    // Serving the earliest line first lets lanes that took a branch catch up with the others.
    unsigned group = waiting_with(*polling);
    wake(group, [&](auto&) { return group; });
    return true;
  }

  void run() {
    do {
      for (Thread* t = lanes; t < lanes + size; ++t) {
        if (t->state == State::ready) resume(*t);
      }
    } while (advance());
  }
};

// A thread that is stuck at an mbarrier holds up the others, so it is the one to report.
void check_no_event_is_awaited() {
  const Thread* stuck = nullptr;
  for (const Thread* t = threads + thread_count; t-- > threads;) {
    if (t->state != State::at_event) continue;
    if (!stuck || strcmp(t->wait.kind, "deadlock") == 0) stuck = t;
  }
  if (!stuck) return;
  select_thread(*stuck);
  fault(stuck->wait.kind, "waits for ever on line %d, for %s", stuck->line, stuck->wait.what);
}

// Returns whether the block has finished. Otherwise all of it must be at one barrier.
bool check_convergence() {
  Thread* end = threads + thread_count;
  Thread* waiting = std::find_if(threads, end, [](auto& t) { return t.state != State::finished; });
  if (waiting == end) return true;
  check_no_event_is_awaited();
  for (Thread* t = threads; t < end; ++t) {
    if (t->state == State::at_shuffle || t->state == State::at_matrix) {
      select_thread(*t);
      fault("divergence", "not all lanes reach the %s on line %d",
            t->state == State::at_matrix ? "matrix operation" : "shuffle", t->line);
    }
  }
  for (Thread* t = threads; t < end; ++t) {
    if (t->state == State::at_barrier && t->line == waiting->line) continue;
    select_thread(*t);
    fault("divergence", "does not reach the barrier on line %d, where %s waits", waiting->line,
          name_of(waiting - threads).text);
  }
  return false;
}

void run_block() {
  begin_block();
  forget_barriers();
  forget_products();
  bool finished = false;
  while (!finished) {
    for (int i = 0; i < thread_count; ++i) threads[i].state = State::ready;
    do {
      was_notified = false;
      for (int first = 0; first < thread_count; first += kWarpSize) {
        Warp{threads + first, std::min(kWarpSize, thread_count - first)}.run();
      }
    } while (was_notified);
    finished = check_convergence();
    end_interval();
  }
  require_copies_awaited();
}

void check_extents(const char* what, dim3 size, dim3 limit) {
  if (size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z) {
    return;
  }
  fault("launch-limit", "a %s of (%u, %u, %u) is empty or exceeds (%u, %u, %u)", what, size.x,
        size.y, size.z, limit.x, limit.y, limit.z);
}

void create_threads(dim3 block) {
  thread_count = block.x * block.y * block.z;
  if (thread_count > kMaxThreads) {
    fault("launch-limit", "a block of %d threads exceeds %d", thread_count, kMaxThreads);
  }
  if (!stacks) {
    void* mapped = mmap(nullptr, kMaxThreads * kStackStride, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) fault("launch-limit", "the host has no room for the threads' stacks");
    madvise(mapped, kMaxThreads * kStackStride, MADV_NOHUGEPAGE);
    stacks = static_cast<char*>(mapped);
  }
  for (unsigned i = 0; i < unsigned(thread_count); ++i) {
    threads[i].index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
    threads[i].started = false;
  }
}

[[gnu::noinline]] bool run_grid(const Launch& launch) {
  if (_setjmp(abandon)) return false;
  check_extents("grid", launch.grid, {0x7fffffff, 65535, 65535});
  check_extents("block", launch.block, {1024, 1024, 64});
  create_threads(launch.block);
  begin_launch(launch);
  gridDim = launch.grid;
  blockDim = launch.block;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
    }
  }
  return true;
}

}  // namespace

bool launch(const Launch& launch) {
  std::lock_guard lock(device_mutex);
  current_launch = &launch;
  on_device_thread = true;
  bool clean = run_grid(launch);
  on_device_thread = false;
  running.stack = nullptr;
  end_launch();
  return clean;
}

void barrier(int line) { suspend(State::at_barrier, line); }

int lane() { return running.actor % kWarpSize; }

unsigned active_mask(int line) {
  suspend(State::at_active_mask, line);
  return self().received;
}

uint64_t shuffle(unsigned mask, uint64_t value, int source_lane, int line) {
  if (!(mask >> lane() & 1)) {
    fault("divergence", "is not in the mask %#x of its own shuffle on line %d", mask, line);
  }
  self().mask = mask;
  self().sent = value;
  self().source_lane = source_lane;
  suspend(State::at_shuffle, line);
  return self().received;
}

void converge_warp(std::initializer_list<uintptr_t> operands, int line) {
  self().operands = operands;
  suspend(State::at_matrix, line);
}

void wait_for(const void* event, const char* kind, const char* what, int line) {
  self().wait = {event, kind, what};
  suspend(State::at_event, line);
}

void notify(const void* event) {
  for (Thread* t = threads; t < threads + thread_count; ++t) {
    if (t->state != State::at_event || t->wait.event != event) continue;
    t->state = State::ready;
    was_notified = true;
  }
}

void trap(int line) { fault("trap", "calls __trap on line %d", line); }

const Device& current_device() { return *current_launch->device; }

void require_sm_90(const char* what, int line) {
  if (current_device().major >= 9) return;
  fault("illegal-instruction", "%s on line %d needs sm_90 or later", what, line);
}

Name name_of(Actor actor) {
  Name name;
  auto print = [&](const char* format, auto... values) {
    snprintf(name.text, sizeof name.text, format, values...);
    return name;
  };
  int number = actor % kMaxThreads;
  auto [x, y, z] = threads[number].index;
  switch (role_of(actor)) {
    case Role::thread: return print("thread (%u, %u, %u)", x, y, z);
    case Role::warp: return print("warp %d", number);
    case Role::wgmma: return print("a wgmma of warpgroup %d", number);
    case Role::load: return print("a TMA load on mbarrier %d", number);
    default: return print("a TMA store of thread (%u, %u, %u)", x, y, z);
  }
}

void fault(const char* kind, const char* format, ...) {
  int used = 0;
  if (running.stack) {
    used = snprintf(last_reason, sizeof last_reason, "block (%u, %u, %u), %s: ", blockIdx.x,
                    blockIdx.y, blockIdx.z, name_of(running.actor).text);
  }
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_reason + used, sizeof last_reason - used, format, arguments);
  va_end(arguments);
  last_kind = kind;
  _longjmp(abandon, 1);
}

const char* fault_kind() { return last_kind; }
const char* fault_reason() { return last_reason; }

}  // namespace emulator
