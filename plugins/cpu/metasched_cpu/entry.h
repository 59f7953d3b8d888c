/* What runs a linked model. entries.py writes the tables that follow this file. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>

enum { HUGE_PAGE = 2 << 20, KEPT_BYTES = 32 << 20, SPARES = 16 };
typedef enum { ARGUMENT, WEIGHTS, SCRATCH, SIZE } Pool;

/* Where a number may depend on the open sizes, a table holds its position among the call's values. */
typedef int Value;

typedef struct { DLDataType dtype; int32_t rank; int64_t *shape; } Type;
typedef struct { DLDataType dtype; int32_t rank; const Value *shape; int past; } Argument; /* `past` is -1, or what it extends. */
typedef struct { Pool pool; Value at, offset; } Place; /* A weight's `offset` is its position among all. */
typedef struct { TVMFFISafeCallType run; int count; const Type *parameters; } Kernel;
typedef struct { int operand; Value count, floor, limit; const char *user; } Bound;
typedef struct {
  const Kernel *kernel;
  const Place *places;
  int bound_count;
  const Bound *bounds;
  /* For a recurrence: each round moves on by `strides`, and reads the last result as `carried`. */
  const Value *strides;
  Value rounds;
  int carried;
} Step;
typedef struct {
  void (*evaluate)(const TVMFFIAny *sizes, int64_t *values);
  int size_count, value_count;
  Value scratch_bytes;
  int count;
  const Argument *arguments;
  int step_count;
  const Step *steps;
} Entry;

int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result);

static inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t maximum(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t quotient(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }

typedef struct { char *memory; size_t bytes; } Scratch;

/* The scratch memory of finished calls: as many blocks as there have been calls at one time. */
static Scratch *_Atomic spares[SPARES];

static void free_scratch(Scratch *scratch) {
  if (scratch) free(scratch->memory);
  free(scratch);
}

__attribute__((destructor)) static void free_spares(void) {
  for (int i = 0; i < SPARES; i++) free_scratch(atomic_exchange(&spares[i], NULL));
}

static void return_scratch(Scratch *scratch) {
  for (int i = 0; i < SPARES; i++)
    if (atomic_compare_exchange_strong(&spares[i], &(Scratch *){NULL}, scratch)) return;
  free_scratch(scratch);
}

/* A spare that is far too large is given up, so that one huge call does not hold its memory. */
static Scratch *take_scratch(size_t bytes) {
  Scratch *scratch = NULL;
  for (int i = 0; !scratch && i < SPARES; i++) scratch = atomic_exchange(&spares[i], NULL);
  if (scratch && bytes <= scratch->bytes && scratch->bytes <= 4 * bytes + KEPT_BYTES) return scratch;
  free_scratch(scratch);
  if (!(scratch = calloc(1, sizeof *scratch))) return NULL;
  scratch->bytes = bytes + HUGE_PAGE;
  if (posix_memalign((void **)&scratch->memory, bytes < HUGE_PAGE / 4 ? 256 : HUGE_PAGE, scratch->bytes)) {
    free(scratch);
    return NULL;
  }
#ifdef MADV_HUGEPAGE
  madvise(scratch->memory, scratch->bytes, MADV_HUGEPAGE);
#endif
  return scratch;
}

static int fail(const char *kind, const char *reason) {
  TVMFFIErrorSetRaisedFromCStr(kind, reason);
  return -1;
}

static const DLTensor *as_tensor(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFIDLTensorPtr) return value->v_ptr;
  return value->type_index == kTVMFFITensor ? (const DLTensor *)(value->v_obj + 1) : NULL;
}

/* The data of `value`, if that is a contiguous tensor of `type` in host memory. */
static char *data_of(const TVMFFIAny *value, const Argument *type, const int64_t *values) {
  const DLTensor *tensor = as_tensor(value);
  if (!tensor || tensor->device.device_type != kDLCPU || tensor->ndim != type->rank) return NULL;
  if (memcmp(&tensor->dtype, &type->dtype, sizeof type->dtype)) return NULL;
  int64_t count = 1, is_strided = 0;
  for (int dim = type->rank; dim--; count *= tensor->shape[dim]) {
    if (tensor->shape[dim] != values[type->shape[dim]]) return NULL;
    is_strided |= tensor->strides && tensor->shape[dim] > 1 && tensor->strides[dim] != count;
  }
  if (!count) return ""; /* No kernel touches it, and its strides and address may be anything. */
  return is_strided ? NULL : (char *)tensor->data + tensor->byte_offset;
}

static int check(const Bound *bound, const DLTensor *indices, const int64_t *values) {
  const int64_t floor = values[bound->floor], limit = values[bound->limit];
  for (int64_t i = 0; i < values[bound->count]; i++) {
    int64_t index = indices->dtype.bits == 64 ? ((int64_t *)indices->data)[i] : ((int32_t *)indices->data)[i];
    if (floor <= index && index < limit) continue;
    char reason[512];
    snprintf(reason, sizeof reason, "the inputs lead to the index %lld, and %s takes only %lld to %lld.",
             (long long)index, bound->user, (long long)floor, (long long)limit - 1);
    return fail("IndexError", reason);
  }
  return 0;
}

/* `weights` holds their bytes, or as 64-bit numbers the address of each. */
static char *weight(const DLTensor *weights, const Place *place, int64_t at) {
  return weights->dtype.bits == 64 ? (char *)((const intptr_t *)weights->data)[place->offset] : (char *)weights->data + at;
}

/* The kernels check nothing, and take open sizes as numbers, so the tensors' shapes go unread. */
static int run_step(const Step *step, char *const *arguments, const DLTensor *weights, char *scratch, const int64_t *values) {
  const Kernel *kernel = step->kernel;
  DLTensor tensors[kernel->count];
  TVMFFIAny operands[kernel->count], result = {0};
  for (int i = 0; i < kernel->count; i++) {
    const Type *type = &kernel->parameters[i];
    const Pool pool = step->places[i].pool;
    const int64_t at = values[step->places[i].at];
    if (pool == SIZE) {
      operands[i] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = at};
      continue;
    }
    char *data = pool == ARGUMENT ? arguments[at] + values[step->places[i].offset] : pool == WEIGHTS ? weight(weights, &step->places[i], at) : scratch + at;
    tensors[i] = (DLTensor){data, {kDLCPU, 0}, type->rank, type->dtype, type->shape, NULL, 0};
    operands[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
  }
  for (int i = 0; i < step->bound_count; i++)
    if (check(&step->bounds[i], &tensors[step->bounds[i].operand], values)) return -1;
  if (!step->strides) return kernel->run(NULL, operands, kernel->count, &result);
  for (int64_t round = 0; round < values[step->rounds]; round++) {
    if (kernel->run(NULL, operands, kernel->count, &result)) return -1;
    tensors[step->carried].data = tensors[kernel->count - 1].data;
    for (int i = 0; i < kernel->count; i++)
      if (values[step->strides[i]]) tensors[i].data = (char *)tensors[i].data + values[step->strides[i]];
  }
  return 0;
}

/* An output that extends an input starts with it. Where they share memory, it is there already. */
static void carry_caches_over(const Entry *entry, char *const *arguments, const int64_t *values) {
  for (int i = entry->size_count; i < entry->count; i++) {
    const int past = entry->arguments[i].past;
    if (past < 0 || arguments[i] == arguments[past]) continue;
    const Argument *type = &entry->arguments[past];
    size_t bytes = (type->dtype.bits + 7) / 8;
    for (int dim = 0; dim < type->rank; dim++) bytes *= values[type->shape[dim]];
    memcpy(arguments[i], arguments[past], bytes);
  }
}

/* run(number of the entry, weights, open sizes..., inputs..., outputs...) */
static int run_model(const Entry *entries, const TVMFFIAny *args, int count) {
  const Entry *entry = &entries[args[0].v_int64];
  if (count != 2 + entry->count) return fail("TypeError", "wrong number of arguments");
  int64_t values[entry->value_count];
  entry->evaluate(&args[2], values);
  char *arguments[entry->count];
  for (int i = entry->size_count; i < entry->count; i++)
    if (!(arguments[i] = data_of(&args[2 + i], &entry->arguments[i], values)))
      return fail("TypeError", "an argument is not a contiguous array of the right shape and type");
  Scratch *scratch = take_scratch(values[entry->scratch_bytes]);
  if (!scratch) return fail("MemoryError", "no memory for the model's intermediate values");
  carry_caches_over(entry, arguments, values);
  int status = 0;
  for (int i = 0; !status && i < entry->step_count; i++)
    status = run_step(&entry->steps[i], arguments, as_tensor(&args[1]), scratch->memory, values);
  return_scratch(scratch);
  return status;
}
