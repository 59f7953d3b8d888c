// Counting bank conflicts. Threads run one after another here, so a warp's request is put together
// afterwards, from each lane's n-th access at one place in the code.
#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <vector>

#include "runtime.h"

namespace emulator {
namespace {

constexpr int kBanks = 32, kWordBytes = 4;

struct Request {
  std::array<uint32_t, kWarpSize> addresses;  // 0 for a lane that takes no part.
  size_t bytes;
};

struct Place {
  std::array<size_t, kWarpSize> counts;
  std::vector<Request> requests;
};

bool is_counting;
uint64_t conflicts;
std::map<std::pair<int, const void*>, Place> places;  // By the warp and the code.

}  // namespace

void note_conflicts(const uint32_t* addresses, int count, size_t bytes) {
  std::set<uint32_t> words[kBanks];
  size_t passes = 1;
  for (int lane = 0; lane < count; ++lane) {
    for (size_t byte = 0; addresses[lane] && byte < bytes; byte += kWordBytes) {
      uint32_t word = (addresses[lane] + byte) / kWordBytes;
      words[word % kBanks].insert(word);
      passes = std::max(passes, words[word % kBanks].size());
    }
  }
  conflicts += passes - 1;
}

void note_access(const void* address, size_t bytes, const void* code) {
  if (!is_counting || !is_shared(address)) return;
  Place& place = places[{running.actor / kWarpSize, code}];
  size_t number = place.counts[lane()]++;
  if (number == place.requests.size()) place.requests.push_back({{}, bytes});
  place.requests[number].addresses[lane()] = shared_address(address);
}

void settle_requests() {
  for (auto& [_, place] : places) {
    for (Request& request : place.requests) {
      // One pass serves as many lanes as the banks have room for.
      int lanes = std::min<int>(kWarpSize, kBanks * kWordBytes / request.bytes);
      for (int first = 0; first < kWarpSize; first += lanes) {
        note_conflicts(request.addresses.data() + first, lanes, request.bytes);
      }
    }
  }
  places.clear();
}

extern "C" uint64_t emulator_bank_conflicts(bool counts_all) {
  is_counting = counts_all;
  return conflicts;
}

}  // namespace emulator
