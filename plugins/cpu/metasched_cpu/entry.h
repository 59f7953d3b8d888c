/* Runs the call table on a processor. entries.py puts the table and `kernels` before this file. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, KEPT_BYTES = 32 << 20, SPARES = 16, MOST_DIMENSIONS = 64 };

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

static int is_real(const Argument *type) { return type->code == kDLFloat || type->code == kDLBfloat; }

/* Whether `value` is a number of `type`. A real one becomes the bits of a double. */
static int take_number(const TVMFFIAny *value, const Argument *type, uint64_t *operand) {
  const int is_whole = value->type_index == kTVMFFIInt || value->type_index == kTVMFFIBool;
  *operand = is_whole && is_real(type) ? (TVMFFIAny){.v_float64 = value->v_int64}.v_uint64 : value->v_uint64;
  return is_whole || (is_real(type) && value->type_index == kTVMFFIFloat);
}

/* Whether `value` is a contiguous tensor of `type` in host memory. */
static int take_tensor(const TVMFFIAny *value, const Argument *type, const int64_t *values, uint64_t *operand) {
  const DLTensor *tensor = as_tensor(value);
  if (!tensor || tensor->device.device_type != kDLCPU || tensor->ndim != type->rank) return 0;
  if (tensor->dtype.code != type->code || tensor->dtype.bits != type->bits || tensor->dtype.lanes != 1) return 0;
  int64_t count = 1, is_strided = 0;
  for (int dim = type->rank; dim--; count *= tensor->shape[dim]) {
    if (tensor->shape[dim] != values[type->shape[dim]]) return 0;
    is_strided |= tensor->strides && tensor->shape[dim] > 1 && tensor->strides[dim] != count;
  }
  /* No kernel touches an empty one, whose strides and address may be anything. */
  *operand = count ? (uintptr_t)tensor->data + tensor->byte_offset : (uintptr_t)"";
  return !count || !is_strided;
}

/* How many of the first 64-bit indices are surely in range. It tests two at once, with no branch. */
static int64_t pass_over(const int64_t *indices, int64_t count, uint64_t floor, uint64_t last) {
  typedef uint64_t Pair __attribute__((vector_size(16), aligned(8), may_alias));
  const Pair *pairs = (const Pair *)indices, low = {floor, floor}, high = {last, last};
  Pair signs = {0, 0};
  for (int64_t i = 0; i < count / 4 * 2; i += 2)
    signs |= ((pairs[i] - low) | (high - pairs[i])) | ((pairs[i + 1] - low) | (high - pairs[i + 1]));
  return (signs[0] | signs[1]) >> 63 ? 0 : count / 4 * 4;
}

static int check(const Bound *bound, const void *indices, const int64_t *values) {
  const int64_t floor = values[bound->floor], limit = values[bound->limit], count = values[bound->count];
  for (int64_t i = bound->bits == 64 ? pass_over(indices, count, floor, limit - 1) : 0; i < count; i++) {
    int64_t index = bound->bits == 64 ? ((const int64_t *)indices)[i] : ((const int32_t *)indices)[i];
    if (floor <= index && index < limit) continue;
    char reason[512];
    snprintf(reason, sizeof reason, "the inputs lead to the index %lld, and %s takes only %lld to %lld.",
             (long long)index, bound->user, (long long)floor, (long long)limit - 1);
    return fail("IndexError", reason);
  }
  return 0;
}

/* The kernels check nothing, and take open sizes as numbers, so they read no tensor's type or shape. */
static int call_kernel(const Call *call, const Step *step, uint64_t *operands) {
  static int64_t unread[MOST_DIMENSIONS];
  for (const Bound *bound = step->bounds; bound < step->bounds + step->bound_count; bound++)
    if (check(bound, (void *)operands[bound->operand], call->values)) return -1;
  DLTensor tensors[MOST_OPERANDS];
  TVMFFIAny values[MOST_OPERANDS], result = {0};
  for (int i = 0; i < step->count; i++) {
    const Place *place = &step->places[i];
    const Argument *type = place->pool == ARGUMENT ? &call->entry->arguments[call->values[place->at]] : NULL;
    if (place->pool == SIZE || (type && type->rank < 0)) {
      values[i] = (TVMFFIAny){.type_index = type && is_real(type) ? kTVMFFIFloat : kTVMFFIInt, .v_uint64 = operands[i]};
    } else {
      tensors[i] = (DLTensor){.data = (void *)operands[i], .device = {kDLCPU, 0}, .shape = unread};
      values[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
    }
  }
  return kernels[step->kernel][call->entry->is_prepare](NULL, values, step->count, &result);
}

/* An output that extends an input starts with it. Where they share memory, it is there already. */
static void carry_caches_over(const Call *call) {
  for (int i = 0; i < call->entry->count; i++) {
    const int past = call->entry->arguments[i].past;
    if (past < 0 || call->arguments[i] == call->arguments[past]) continue;
    const size_t bytes = bytes_of(call, &call->entry->arguments[past]);
    memcpy((void *)call->arguments[i], (void *)call->arguments[past], bytes);
  }
}

/* A model's arguments follow the number of its entry and its weights. */
static int leading(void) { return entries->has_weights ? 2 : 0; }
static const Entry *chosen(const TVMFFIAny *args) { return &entries[leading() ? args[0].v_int64 : 0]; }

static int run(const Entry *entry, const TVMFFIAny *args, int count) {
  if (count != leading() + entry->count) return fail("TypeError", "wrong number of arguments");
  const DLTensor *weights = leading() ? as_tensor(&args[1]) : NULL;
  const TVMFFIAny *given = args + leading();
  uint64_t arguments[entry->count];
  Call call;
  call.entry = entry, call.arguments = arguments, call.weights = weights ? (uintptr_t)weights->data : 0;
  call.weight_addresses = weights && weights->dtype.bits == 64 ? weights->data : NULL;

  int is_right = 1;
  for (int i = 0; i < entry->count; i++)
    if (entry->arguments[i].rank < 0) is_right &= take_number(&given[i], &entry->arguments[i], &arguments[i]);
  entry->evaluate(arguments, call.values);
  for (int i = 0; i < entry->count; i++)
    if (entry->arguments[i].rank >= 0) is_right &= take_tensor(&given[i], &entry->arguments[i], call.values, &arguments[i]);
  if (!is_right) return fail("TypeError", "an argument is not a contiguous array of the right shape and type");

  Scratch *scratch = take_scratch(call.values[entry->scratch_bytes]);
  if (!scratch) return fail("MemoryError", "no memory for the intermediate values");
  call.scratch = (uintptr_t)scratch->memory;
  carry_caches_over(&call);
  const int status = walk(&call, call_kernel);
  return_scratch(scratch);
  return status;
}

int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  return run(chosen(args), args, count);
}

#if HAS_PREPARE
int __tvm_ffi_prepare(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  return run(&entries[1], args, count);
}
#endif

int metasched_extends(const TVMFFIAny *args, int output, int input) {
  const Entry *entry = chosen(args);
  output -= leading(), input -= leading();
  return input >= 0 && output < entry->count && entry->arguments[output].past == input;
}
