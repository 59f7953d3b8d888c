// The functions that g++ calls from code built with -fsanitize.
#include "runtime.h"

using namespace emulator;

namespace {

// How each description of a failed check begins.
struct Location {
  const char* file;
  uint32_t line, column;
};

struct TypeCheck {
  Location location;
  const void* type;
  uint8_t log2_alignment;
};

}  // namespace

extern "C" {

void __tsan_init() {}

#define ACCESS(check, address, bytes)                       \
  if (!on_device_thread) return;                            \
  check(address, bytes, running.actor);                     \
  note_access(address, bytes, __builtin_return_address(0))

void __tsan_read_range(void* address, size_t bytes) { ACCESS(check_read, address, bytes); }
void __tsan_write_range(void* address, size_t bytes) { ACCESS(check_write, address, bytes); }

#define ACCESS_HOOKS(bytes)                                                          \
  void __tsan_read##bytes(void* address) { ACCESS(check_read, address, bytes); }     \
  void __tsan_write##bytes(void* address) { ACCESS(check_write, address, bytes); }

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

// Both the alignment check and the object-size check end here.
void __ubsan_handle_type_mismatch_v1_abort(const TypeCheck* check, uintptr_t address) {
  size_t alignment = size_t(1) << check->log2_alignment;
  if (address % alignment != 0) {
    fault("misaligned", "the access on line %u is %zu bytes past a multiple of %zu",
          check->location.line, address % alignment, alignment);
  }
  fault("out-of-bounds", "the access on line %u overruns a local array", check->location.line);
}

void __ubsan_handle_out_of_bounds_abort(const Location* location, uintptr_t index) {
  fault("out-of-bounds", "index %d on line %u is outside a local array", int(index),
        location->line);
}

void __ubsan_handle_divrem_overflow_abort(const Location* location, uintptr_t, uintptr_t) {
  fault("division-by-zero", "divides by zero on line %u", location->line);
}

}  // extern "C"
