// Tensor maps, and TMA's copies of a box between global and shared memory.
//
// In shared memory a box is dense, and then swizzled. What lies outside the tensor is loaded as
// zero, and is not stored.
#include <string.h>

#include <algorithm>

#include "cuda.h"
#include "runtime.h"

namespace emulator {
namespace {

constexpr int kMaxRank = 5;
constexpr int kPiece = 16;  // Bytes that stay together, and are aligned, at both ends of a copy.
constexpr uint32_t kSignature = 0x7e4502a9;

// What a CUtensorMap holds. Axes are innermost first.
struct TensorMap {
  char* base;
  uint64_t sizes[kMaxRank], strides[kMaxRank];  // The first stride is an element's bytes.
  uint16_t box[kMaxRank];
  uint8_t steps[kMaxRank];
  uint8_t rank;
  uint8_t width;  // Of the swizzle.
  uint32_t signature;
  const char* refusal;  // The driver gives no reason. A copy by the map gives this one.
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

Groups groups[kMaxThreads];

// Fills in the map, or returns why the driver would not.
const char* encode(TensorMap& map, unsigned type, unsigned rank, void* base, const uint64_t* sizes,
                   const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                   unsigned swizzle) {
  constexpr unsigned element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  if (type >= std::size(element_bytes)) return "its data type is unknown";
  if (swizzle > CU_TENSOR_MAP_SWIZZLE_128B) return "its swizzle is unknown";
  if (rank < 1 || rank > kMaxRank) return "its rank is not from 1 to 5";
  if (uintptr_t(base) % kPiece) return "its address is not a multiple of 16";
  map.base = static_cast<char*>(base);
  map.rank = rank;
  map.width = kPiece << swizzle;
  for (unsigned axis = 0; axis < rank; ++axis) {
    uint64_t stride = axis ? strides[axis - 1] : element_bytes[type];
    if (sizes[axis] < 1 || sizes[axis] > 1ull << 32) return "a size is not from 1 to 2^32";
    if (axis && stride % kPiece) return "a stride is not a multiple of 16 bytes";
    if (stride >= 1ull << 40) return "a stride is not below 2^40";
    if (box[axis] < 1 || box[axis] > 256) return "an extent of its box is not from 1 to 256";
    if (steps[axis] < 1 || steps[axis] > 8) return "an element stride is not from 1 to 8";
    map.sizes[axis] = sizes[axis];
    map.strides[axis] = stride;
    map.box[axis] = box[axis];
    map.steps[axis] = steps[axis];
  }
  unsigned row_bytes = box[0] * element_bytes[type];
  if (row_bytes % kPiece) return "a row of its box is not a multiple of 16 bytes";
  if (swizzle && row_bytes > map.width) return "a row of its box is wider than its swizzle";
  return nullptr;
}

const TensorMap& checked_map(Box box, int line) {
  require_sm_90("the TMA copy", line);
  check_alignment(box.map, 64, "the tensor map", line);
  check_read(box.map, sizeof(CUtensorMap), running.actor);
  const TensorMap& map = *static_cast<const TensorMap*>(box.map);
  const char* refusal = map.signature != kSignature ? "it was never encoded" : map.refusal;
  if (!refusal && map.rank != box.rank) refusal = "its rank is not that of the copy";
  if (refusal) fault("invalid-tensor-map", "the map on line %d is unusable: %s", line, refusal);
  if (map.steps[0] != 1) {
    fault("not-emulated", "the map on line %d has an element stride on its innermost axis", line);
  }
  if (map.width > kPiece && map.box[0] * map.strides[0] < map.width) {
    fault("not-emulated", "the box on line %d is narrower than its swizzle", line);
  }
  check_alignment(shared_pointer(box.shared), 128, "the box in shared memory", line);
  check_alignment(map.base + box.corner[0] * int64_t(map.strides[0]), kPiece,
                  "the box in global memory", line);
  return map;
}

// Calls visit(shared, global, bytes inside the tensor) for each piece. Returns the box's bytes.
template <typename Visit>
int for_each_piece(const TensorMap& map, Box box, Visit visit) {
  int64_t element = map.strides[0], row_bytes = map.sizes[0] * element;
  int within[kMaxRank + 1] = {};  // Where the row is in the box.
  uint32_t address = box.shared;
  while (!within[map.rank]) {
    char* row = map.base;
    bool is_inside = true;
    for (int axis = 1; axis < map.rank; ++axis) {
      uint64_t index = int64_t(box.corner[axis]) + within[axis];
      is_inside &= index < map.sizes[axis];
      row += index * map.strides[axis];
    }
    int64_t first = box.corner[0] * element;
    for (int64_t at = first; at < first + map.box[0] * element; at += kPiece, address += kPiece) {
      int bytes = is_inside && at >= 0 ? std::clamp<int64_t>(row_bytes - at, 0, kPiece) : 0;
      visit(shared_pointer(swizzled(address, map.width)), row + at, bytes);
    }
    int axis = 1;
    for (; axis < map.rank && (within[axis] += map.steps[axis]) >= map.box[axis]; ++axis) {
      within[axis] = 0;
    }
    within[map.rank] = axis == map.rank;
  }
  return address - box.shared;
}

}  // namespace

void load_box(Box box, uint32_t mbarrier, int line) {
  const TensorMap& map = checked_map(box, line);
  Actor actor = loads_of(mbarrier, line);
  begin_async(actor);
  int bytes = for_each_piece(map, box, [=](char* to, const char* from, int inside) {
    if (inside) check_read(from, inside, actor);
    check_write(to, kPiece, actor);
    memset(to, 0, kPiece);
    if (inside) memcpy(to, from, inside);
  });
  tick();
  complete_bytes(mbarrier, bytes, line);
}

void store_box(Box box, int line) {
  const TensorMap& map = checked_map(box, line);
  if (*std::min_element(box.corner, box.corner + box.rank) < 0) {
    fault("out-of-bounds", "the TMA store on line %d starts at a negative coordinate", line);
  }
  Actor source = actor_for(Role::store_source, running.actor);
  Actor target = actor_for(Role::store_target, running.actor);
  begin_async(source);
  begin_async(target);
  for_each_piece(map, box, [=](const char* from, char* to, int inside) {
    if (!inside) return;
    check_read(from, inside, source);
    check_write(to, inside, target);
    memcpy(to, from, inside);
  });
  tick();
}

void commit_stores() { groups[running.actor].commit(); }

void await_stores(int pending_groups, bool only_reads) {
  uint32_t time = groups[running.actor].all_but(pending_groups);
  learn(actor_for(Role::store_source, running.actor), time);
  if (!only_reads) learn(actor_for(Role::store_target, running.actor), time);
}

void forget_stores(Actor thread) { groups[thread].times.clear(); }

}  // namespace emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap* opaque, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (uintptr_t(opaque) % 64) return CUDA_ERROR_INVALID_VALUE;
  auto& map = *reinterpret_cast<emulator::TensorMap*>(opaque) = {};
  map.signature = emulator::kSignature;
  map.refusal = emulator::encode(map, type, rank, base, sizes, strides, box, steps, swizzle);
  return map.refusal ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
