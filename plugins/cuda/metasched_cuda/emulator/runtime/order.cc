// Which accesses of a block are over before which others.
//
// __syncthreads ends every access of threads and warps. All else is told by vector clocks: a thread
// learns of an access by waiting for it, or by synchronising with a thread that knows of it.
// Asynchronous operations take effect at once, and count as in flight for whoever has not learnt.
#include <algorithm>
#include <map>

#include "runtime.h"

namespace emulator {
namespace {

// A clock has a second entry for an actor: up to when a proxy fence has followed its accesses.
constexpr Actor kFenced = actor_for(Role::count, 0);
constexpr Actor kBlock = actor_for(Role::block, 0);

uint32_t interval_start;
uint32_t common[2 * kFenced];  // What every thread knew at the last __syncthreads.
Clock clocks[kMaxThreads];     // What each has learnt since.
Clock warpgroup_clock;  // What all threads of the wgmma that is being checked have learnt.

struct Start {
  uint32_t time;
  Actor thread;
};
std::map<Actor, Start> in_flight;  // Each actor's last operation, until all know that it is over.

template <typename Entries>
auto position_of(Entries& entries, Actor actor) {
  return std::partition_point(entries.begin(), entries.end(),
                              [=](Clock::Entry entry) { return entry.actor < actor; });
}

Clock& clock_to_change(Actor thread) {
  uses_clocks = true;
  return clocks[thread];
}

uint32_t known_to(Actor observer, Actor actor) {
  bool is_wgmma = role_of(observer) == Role::wgmma;
  return std::max(common[actor], (is_wgmma ? warpgroup_clock : clocks[running.actor]).at(actor));
}

}  // namespace

uint32_t Clock::at(Actor actor) const {
  auto entry = position_of(entries, actor);
  return entry != entries.end() && entry->actor == actor ? entry->time : 0;
}

void Clock::advance(Actor actor, uint32_t time) {
  auto entry = position_of(entries, actor);
  if (entry == entries.end() || entry->actor != actor) entry = entries.insert(entry, {actor, 0});
  entry->time = std::max(entry->time, time);
}

void Clock::join(const Clock& other) {
  for (auto [actor, time] : other.entries) advance(actor, time);
}

void reset_time() {
  now = interval_start = 0;
  std::fill(std::begin(common), std::end(common), 0);
  for (Clock& clock : clocks) clock.entries.clear();
  in_flight.clear();
}

void order_block() {
  for (int thread = 0; uses_clocks && thread < kMaxThreads; ++thread) {
    for (auto [actor, time] : clocks[thread].entries) common[actor] = std::max(common[actor], time);
    clocks[thread].entries.clear();
  }
  for (auto last = in_flight.begin(); last != in_flight.end();) {
    last = last->second.time <= common[last->first] ? in_flight.erase(last) : std::next(last);
  }
  common[kBlock] = tick();
  interval_start = now;
  uses_clocks = !in_flight.empty();
  if (!uses_clocks) settled = now;
}

// The next block may get the same shared memory. Writes to global memory finish by themselves.
void require_copies_awaited() {
  for (auto [actor, start] : in_flight) {
    if (role_of(actor) != Role::load && role_of(actor) != Role::store_source) continue;
    running.actor = start.thread;
    fault("unawaited-copy", "the block ends before any wait for %s", name_of(actor).text);
  }
  in_flight.clear();
}

void publish(Clock& clock) {
  clock.join(clocks[running.actor]);
  clock.advance(warp_actor(), now);
  clock.advance(running.actor, tick());
}

void learn(Actor thread, const Clock& clock) { clock_to_change(thread).join(clock); }

void learn(Actor actor, uint32_t time) { clock_to_change(running.actor).advance(actor, time); }

void begin_async(Actor actor) {
  tick();
  uses_clocks = true;
  in_flight[actor] = {now, running.actor};
  if (role_of(actor) != Role::wgmma) return;
  const Clock* first = clocks + running.actor / kWarpgroupSize * kWarpgroupSize;
  warpgroup_clock = *first;
  for (const Clock* clock = first; clock < first + kWarpgroupSize; ++clock) {
    for (auto& [other, time] : warpgroup_clock.entries) time = std::min(time, clock->at(other));
  }
}

// The fence covers what its thread has written, and every write that it knows of.
void fence_async_proxy(int line) {
  require_sm_90("the proxy fence", line);
  Clock known;
  publish(known);
  known.advance(kBlock, common[kBlock]);
  for (auto [actor, time] : known.entries) {
    if (!is_async(actor)) learn(kFenced + actor, time);
  }
}

bool precedes(Access past, Actor actor) {
  if (past.time < interval_start) {
    if (!is_async(past.actor)) return true;
  } else if (past.several) {
    return false;
  }
  // A TMA copy follows what its thread has done. A wgmma has no one thread.
  bool is_own = is_async(actor) ? past.actor == running.actor && role_of(actor) != Role::wgmma
                                : past.actor == actor;
  return is_own || past.time <= known_to(actor, past.actor);
}

bool is_fenced(Access past, Actor actor) {
  return past.time <= known_to(actor, kFenced + past.actor) ||
         past.time <= known_to(actor, kFenced + kBlock);
}

long long cycles() { return tick(); }

}  // namespace emulator
