/* The call table, in C and C++ alike. metasched writes its rows after this file, and a back end
 * adds what calls a kernel on its device. Every operand is 8 bytes: an address, or a number.
 * It needs stddef.h, stdint.h and string.h. */

typedef enum { ARGUMENT, WEIGHTS, SCRATCH, SIZE } Pool;

/* Where a number may depend on the open sizes, a row holds its position among the call's values. */
typedef int Value;

/* The type is in DLPack's terms, and a number has the rank -1. `past` is what it extends, or -1. */
typedef struct { uint8_t code, bits; int rank; const Value *shape; int past; } Argument;
/* A weight's `offset` is its position among all. */
typedef struct { Pool pool; Value at, offset; } Place;
typedef struct { int operand, bits; Value count, floor, limit; const char *user; } Bound;
typedef struct {
  int kernel;
  Value when; /* It is left out of a call in which this is negative. */
  int count;
  const Place *places;
  int bound_count;
  const Bound *bounds;
} Step;
typedef struct {
  void (*evaluate)(const uint64_t *arguments, int64_t *values);
  int is_prepare, has_weights;
  Value scratch_bytes;
  int count;
  const Argument *arguments;
  int step_count;
  const Step *steps;
} Entry;

typedef struct {
  const Entry *entry;
  const uint64_t *arguments;
  uint64_t weights, scratch;
  const uint64_t *weight_addresses; /* Where the weights do not lie together: that of each. */
  int64_t values[MOST_VALUES];
} Call;

typedef int (*Visit)(const Call *call, const Step *step, uint64_t *operands);

static inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t maximum(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t quotient(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }

static inline uint64_t operand(const Call *call, const Place *place) {
  const int64_t at = call->values[place->at];
  if (place->pool == ARGUMENT) return call->arguments[at] + call->values[place->offset];
  if (place->pool == WEIGHTS) return call->weight_addresses ? call->weight_addresses[place->offset] : call->weights + at;
  return place->pool == SCRATCH ? call->scratch + at : at;
}

static inline size_t bytes_of(const Call *call, const Argument *type) {
  size_t bytes = (type->bits + 7) / 8;
  for (int dim = 0; dim < type->rank; dim++) bytes *= call->values[type->shape[dim]];
  return bytes;
}

/* Visits each step, until a visit gives other than 0. */
static inline int walk(const Call *call, Visit visit) {
  for (const Step *step = call->entry->steps; step < call->entry->steps + call->entry->step_count; step++) {
    if (call->values[step->when] < 0) continue;
    uint64_t operands[MOST_OPERANDS];
    for (int i = 0; i < step->count; i++) operands[i] = operand(call, &step->places[i]);
    const int status = visit(call, step, operands);
    if (status) return status;
  }
  return 0;
}
