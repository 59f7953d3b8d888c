// Barriers for a part of the block: __syncwarp, bar.sync and mbarriers.
#include <stdio.h>
#include <string.h>

#include <deque>

#include "runtime.h"

namespace emulator {
namespace {

constexpr unsigned kNamedBarriers = 16;
constexpr uint32_t kMaxCount = (1 << 20) - 1;  // Of an mbarrier's arrivals, and of its bytes.
// An mbarrier's eight bytes hold this plus its number, so that a store over them shows.
constexpr uint64_t kSignature = 0x6d62617272000000;

struct NamedBarrier {
  unsigned count;
  std::vector<Actor> arrived;
  Clock clock;
};

struct Mbarrier {
  Actor loads;
  uint32_t count;
  uint32_t pending_arrivals;
  int64_t pending_bytes = 0;  // Negative if they come before they are expected.
  uint32_t phase = 0;
  Clock arrived = {}, completed = {};
  char lack[96] = "";  // What the phase waits for, in words.

  void update() {
    if (pending_arrivals == 0 && pending_bytes == 0) {
      arrived.advance(loads, tick());
      completed = arrived;
      pending_arrivals = count;
      ++phase;
      notify(this);
    }
    snprintf(lack, sizeof lack, "phase %u of mbarrier %d, which lacks %u arrivals and %ld bytes",
             phase, loads % kMaxThreads, pending_arrivals, pending_bytes);
  }
};

Clock warp_clocks[kMaxThreads / kWarpSize];
NamedBarrier named_barriers[kNamedBarriers];
std::deque<Mbarrier> mbarriers;  // In the order of their initialisation.

char* place_of_mbarrier(uint32_t address, int line) {
  require_sm_90("the mbarrier", line);
  char* place = shared_pointer(address);
  check_alignment(place, sizeof kSignature, "the mbarrier", line);
  return place;
}

Mbarrier& mbarrier_at(uint32_t address, int line) {
  const char* place = place_of_mbarrier(address, line);
  check_read(place, sizeof kSignature, running.actor);
  uint64_t number = *reinterpret_cast<const uint64_t*>(place) - kSignature;
  if (number >= mbarriers.size()) {
    fault("uninitialised-read", "the mbarrier on line %d is not initialised, or was overwritten",
          line);
  }
  return mbarriers[number];
}

}  // namespace

void warp_barrier(unsigned mask, int line) {
  Clock& clock = warp_clocks[running.actor / kWarpSize];
  publish(clock);
  shuffle(mask, 0, lane(), line);
  learn(running.actor, clock);
  shuffle(mask, 0, lane(), line);  // Or a lane could publish again before the others have learnt.
}

void named_barrier(unsigned id, unsigned count, int line) {
  if (id >= kNamedBarriers || count == 0 || count % kWarpSize != 0) {
    fault("illegal-instruction", "line %d has barrier %u for %u threads, and needs one of %u for "
          "whole warps", line, id, count, kNamedBarriers);
  }
  converge_warp({id, count}, line);
  NamedBarrier& barrier = named_barriers[id];
  if (!barrier.arrived.empty() && barrier.count != count) {
    fault("divergence", "expects %u threads at barrier %u on line %d, and others expect %u", count,
          id, line, barrier.count);
  }
  barrier.count = count;
  barrier.arrived.push_back(running.actor);
  publish(barrier.clock);
  if (barrier.arrived.size() < count) {
    return wait_for(&barrier, "divergence", "the other threads of its bar.sync", line);
  }
  for (Actor thread : barrier.arrived) learn(thread, barrier.clock);
  barrier = {};
  notify(&barrier);
}

void init_mbarrier(uint32_t address, uint32_t count, int line) {
  char* place = place_of_mbarrier(address, line);
  if (count == 0 || count > kMaxCount) {
    fault("illegal-instruction", "the mbarrier on line %d cannot count %u arrivals", line, count);
  }
  if (mbarriers.size() == kMaxThreads) {
    fault("not-emulated", "a block initialises more than %d mbarriers", kMaxThreads);
  }
  check_write(place, sizeof kSignature, running.actor);
  *reinterpret_cast<uint64_t*>(place) = kSignature + mbarriers.size();
  mbarriers.push_back({actor_for(Role::load, mbarriers.size()), count, count});
  mbarriers.back().update();
}

void arrive_at_mbarrier(uint32_t address, uint32_t expected_bytes, int line) {
  Mbarrier& barrier = mbarrier_at(address, line);
  if (expected_bytes > kMaxCount) {
    fault("illegal-instruction", "the mbarrier on line %d cannot expect %u bytes", line,
          expected_bytes);
  }
  if (barrier.pending_arrivals == 0) {
    fault("deadlock", "arrives once too often on line %d, in %s", line, barrier.lack);
  }
  publish(barrier.arrived);
  barrier.pending_bytes += expected_bytes;
  --barrier.pending_arrivals;
  barrier.update();
}

void await_mbarrier(uint32_t address, uint32_t parity, int line) {
  Mbarrier& barrier = mbarrier_at(address, line);
  if (parity > 1) fault("illegal-instruction", "the parity on line %d is %u", line, parity);
  while (barrier.phase % 2 == parity) wait_for(&barrier, "deadlock", barrier.lack, line);
  learn(running.actor, barrier.completed);
}

Actor loads_of(uint32_t mbarrier, int line) { return mbarrier_at(mbarrier, line).loads; }

void complete_bytes(uint32_t mbarrier, int bytes, int line) {
  Mbarrier& barrier = mbarrier_at(mbarrier, line);
  barrier.pending_bytes -= bytes;
  barrier.update();
}

void forget_barriers() {
  for (Clock& clock : warp_clocks) clock.entries.clear();
  for (NamedBarrier& barrier : named_barriers) barrier = {};
  mbarriers.clear();
}

}  // namespace emulator
