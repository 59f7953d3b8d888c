// What the parts of the runtime share.
#pragma once

#include <initializer_list>
#include <mutex>
#include <vector>

#include "emulator.h"

#pragma GCC visibility push(hidden)

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 1 << 20;

constexpr int kWarpgroupSize = 128;

// What makes an access. Those from wgmma on are asynchronous: no barrier waits for them.
enum class Role {
  thread,
  warp,          // In a matrix operation.
  block,         // Stands for all its threads and warps.
  wgmma,         // Those of one warpgroup.
  load,          // The TMA loads that signal one mbarrier.
  store_source,  // One thread's TMA stores, as they read shared memory.
  store_target,  // The same, as they write global memory.
  count,
};

// Who makes an access: a role, and a number within it. A thread's is its number in the block.
using Actor = uint16_t;

constexpr Actor actor_for(Role role, int number) { return int(role) * kMaxThreads + number; }
constexpr Role role_of(Actor actor) { return Role(actor / kMaxThreads); }
constexpr bool is_async(Actor actor) { return actor >= actor_for(Role::wgmma, 0); }

// There is one device, and one host thread at a time may use it.
inline std::mutex device_mutex;

// Whether this host thread is inside a launch. Host code is instrumented too, and goes unchecked.
[[gnu::tls_model("initial-exec")]] inline thread_local bool on_device_thread;

// The GPU thread that is running. Its stack is null before a launch's first thread starts.
struct Running {
  Actor actor;
  char* stack;
};
inline Running running;

// Which lane touches which element of a matrix is unspecified, so the warp is an actor of its own.
inline Actor warp_actor() { return actor_for(Role::warp, running.actor / kWarpSize); }

// threads.cc

struct Name {
  char text[64];
};
Name name_of(Actor actor);

// Abandons the launch, blaming the running thread. Destructors on the way do not run.
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]]
void fault(const char* kind, const char* format, ...);

// Waits for all 32 lanes, which must come with the same operands.
void converge_warp(std::initializer_list<uintptr_t> operands, int line);

// Waits until another thread calls notify(event). If none ever can, that is a fault of this kind.
void wait_for(const void* event, const char* kind, const char* what, int line);
void notify(const void* event);

const Device& current_device();
void require_sm_90(const char* what, int line);

// order.cc

// Time ticks whenever threads synchronise, and between blocks.
inline uint32_t now, block_start;
inline uint32_t settled;  // The block's accesses before this time, of every role, are over.
inline bool uses_clocks;  // Otherwise only its own accesses since then are over for an actor.
inline uint32_t tick() { return now++; }

struct Access {
  uint32_t time;  // 0 for never.
  Actor actor;
  bool several;  // Others made the same access concurrently.
  bool in_flight = false;  // It is a cp.async that its thread has yet to wait for.
};

// For each actor, the time up to which its accesses are known to be over.
struct Clock {
  struct Entry {
    Actor actor;
    uint32_t time;
  };
  std::vector<Entry> entries;  // In order of actor.

  uint32_t at(Actor actor) const;
  void advance(Actor actor, uint32_t time);
  void join(const Clock& other);
};

// The times at which a thread committed its groups of asynchronous operations.
struct Groups {
  std::vector<uint32_t> times;

  void commit() { times.push_back(tick()); }
  uint32_t all_but(size_t pending) const {
    return pending < times.size() ? times[times.size() - 1 - pending] : 0;
  }
};

void reset_time();
void order_block();  // Every thread of the block has reached a barrier, or its end.
void require_copies_awaited();

void publish(Clock& clock);  // Adds what the running thread has done, and what it knows.
void learn(Actor thread, const Clock& clock);
void learn(Actor actor, uint32_t time);
void begin_async(Actor actor);  // Call it before checking the operation's accesses.

// Whether an access of this block is over before the one that `actor` makes now.
bool precedes(Access past, Actor actor);
bool is_fenced(Access past, Actor actor);  // And whether fence.proxy.async lies between them.

// memory.cc

void begin_launch(const Launch& launch);
void begin_block();
void end_interval();  // Every thread of the block has reached a barrier, or its end.
void end_launch();
bool is_shared(const void* address);

// banks.cc
void note_conflicts(const uint32_t* addresses, int count, size_t bytes);
void note_access(const void* address, size_t bytes, const void* code);
void settle_requests();

void check_read(const void* address, size_t bytes, Actor actor);
void check_write(const void* address, size_t bytes, Actor actor);
void settle_writes();  // The writes checked so far have now been made.
void check_alignment(const void* address, size_t alignment, const char* what, int line);
void set_in_flight(const void* address, size_t bytes, bool is_in_flight);
char* shared_pointer(uint32_t address);

// wgmma's descriptors hold only the low bits of an address.
constexpr uint32_t kDescribedBytes = 1 << 18;
uint32_t described_address(uint32_t low_bits);

// Swizzling permutes the 16-byte pieces of each row of `width` bytes, by the address's own bits.
constexpr uint32_t swizzled(uint32_t address, uint32_t width) {
  return address ^ (address >> 7 & (width / 16 - 1)) << 4;
}

// async_copies.cc

void forget_copies(Actor thread);

// barriers.cc

void forget_barriers();
Actor loads_of(uint32_t mbarrier, int line);
void complete_bytes(uint32_t mbarrier, int bytes, int line);

// tma.cc

void forget_stores(Actor thread);

// wgmma.cc

inline bool has_sums;  // Whether this block has run a wgmma.
void check_sums(const char* verb, const void* address, size_t bytes);
void forget_products();

}  // namespace emulator

#pragma GCC visibility pop
