/* What every kernel's library holds besides its kernels.
 *
 * The compiled `run` checks shapes, types and strides. `guarded_run` adds what that cannot see, at
 * a few nanoseconds where Python would take microseconds. */
#include <stdint.h>
#include <tvm/ffi/c_api.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result);

/* Slots that the runtime fills. That of release 0.1 knows only the first. */
void (*metasched_set_error)(const char *kind, const char **parts, int32_t count);
int64_t (*metasched_cut)(int64_t steps, int64_t width);

/* How many chunks a parallel loop is cut into, which depends on the threads that it is loaded with. */
__attribute__((visibility("hidden"))) int64_t metasched_count_chunks(int64_t steps, int64_t width) {
  return metasched_cut ? metasched_cut(steps, width) : steps < 1 ? 1 : steps;
}

/* Generated code reports errors to these. With its own, the library needs no libtvm_ffi. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  if (metasched_set_error) metasched_set_error(kind, parts, count);
}

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

static const DLTensor *as_tensor(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFIDLTensorPtr) return value->v_ptr;
  if (value->type_index == kTVMFFITensor) return (const DLTensor *)(value->v_obj + 1);
  return 0;
}

static uintptr_t item_bytes(const DLTensor *tensor) { return (tensor->dtype.bits + 7) / 8; }

static uintptr_t begin(const DLTensor *tensor) {
  return (uintptr_t)tensor->data + tensor->byte_offset;
}

static uintptr_t end(const DLTensor *tensor) {
  uintptr_t bytes = item_bytes(tensor);
  for (int dim = 0; dim < tensor->ndim; dim++) bytes *= tensor->shape[dim];
  return begin(tensor) + bytes;
}

static int refuse(const char *reason) {
  TVMFFIErrorSetRaisedFromCStr("ValueError", reason);
  return -1;
}

/* Whether one argument of `run` is a cache that extends another. A linked library has its own. */
__attribute__((weak, visibility("hidden"))) int metasched_extends(const TVMFFIAny *args, int output, int input) { return 0; }

/* guarded_run(number of outputs, arguments of run...). The outputs come last. */
int __tvm_ffi_guarded_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  const int64_t first_output = --count - args++->v_int64;
  uintptr_t begins[count], ends[count];
  for (int i = 0; i < count; i++) {
    const DLTensor *tensor = as_tensor(&args[i]);
    begins[i] = tensor ? begin(tensor) : 0, ends[i] = tensor ? end(tensor) : 0;
    /* Loads may be at any address, and weights that are mapped from a checkpoint often are. */
    if (tensor && i >= first_output && begins[i] & (item_bytes(tensor) - 1)) return refuse("an output's elements are misaligned");
    for (int j = 0; i >= first_output && j < i; j++) {
      if (begins[i] >= ends[j] || begins[j] >= ends[i]) continue;
      if (begins[i] != begins[j] || !metasched_extends(args, i, j))
        return refuse("an output overlaps another argument");
    }
  }
  return __tvm_ffi_run(self, args, count, result);
}

/* evict(tensors...) pushes them out of every cache, for timing a kernel on cold weights. */
int __tvm_ffi_evict(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
#ifdef __x86_64__
  static unsigned features, unused;
  if (!features) __get_cpuid_count(7, 0, &unused, &features, &unused, &unused);
#endif
  for (int i = 0; i < count; i++) {
    const uintptr_t last = end(as_tensor(&args[i]));
    for (uintptr_t line = begin(as_tensor(&args[i])); line < last; line += 64) {
#ifdef __x86_64__
      if (features & bit_CLFLUSHOPT) __asm__ volatile("clflushopt (%0)" : : "r"(line));
      else __asm__ volatile("clflush (%0)" : : "r"(line));
#else
      __asm__ volatile("dc civac, %0" : : "r"(line));
#endif
    }
  }
  __sync_synchronize();
  return 0;
}
