/* The entry point that Python calls. The compiled `run` checks shapes, types and strides. This
 * adds what it cannot see, at a few nanoseconds where Python would take microseconds. */
#include <stdint.h>
#include <tvm/ffi/c_api.h>

int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result);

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

/* guarded_run(number of outputs, arguments of run...). The outputs come last. */
int __tvm_ffi_guarded_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  const int64_t first_output = count - args[0].v_int64;
  for (int i = 1; i < count; i++) {
    const DLTensor *tensor = as_tensor(&args[i]);
    if (!tensor) continue;
    if (begin(tensor) & (item_bytes(tensor) - 1)) return refuse("an array's elements are misaligned");
    for (int j = 1; i >= first_output && j < i; j++) {
      const DLTensor *other = as_tensor(&args[j]);
      if (other && begin(tensor) < end(other) && begin(other) < end(tensor))
        return refuse("an output overlaps another argument");
    }
  }
  return __tvm_ffi_run(self, args + 1, count - 1, result);
}
