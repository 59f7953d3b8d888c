/* Calls a metasched artifact for a processor from C or C++: a kernel or a whole model.
 *
 *     metasched *model = metasched_open("out", NULL);
 *     void *arguments[] = {input, output};
 *     if (!model || metasched_run(model, 0, arguments)) puts(metasched_error());
 *     metasched_close(model);
 *
 * Where a dimension is open, call through what metasched_for_shapes gives.
 *
 * This header is all that there is to compile, and one copy serves any number of artifacts. Link
 * with -ldl. It loads the rest from the artifact's folder, and all artifacts in a process share
 * one thread pool. Unlike Python's loader, it verifies no checksums. */
#ifndef METASCHED_H
#define METASCHED_H

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { METASCHED_MAX_RANK = 16, METASCHED_MAX_TEXT = 4096 };

/* A contiguous array in row-major order. A number is passed as an array of rank 0. */
typedef struct {
  char name[256];
  char role; /* 'c' for a constant, 'i' for an input and 'o' for an output. */
  char dtype[16];
  int rank;
  int64_t shape[METASCHED_MAX_RANK]; /* An open dimension is -1, and `bytes` is then 0. */
  size_t bytes;
  int is_updated; /* An input that the model writes to. It must overlap no other argument. */
  /* The rest is private. */
  int variant, code, bits, is_number, is_kept;
  int64_t floor, limit;
  void *data;
} metasched_argument;

typedef struct metasched metasched;

/* Opens the artifact in `folder`, or gives NULL. A kernel's `constants` go in the order of its
 * arguments, and are copied and packed here. A model has none. */
static inline metasched *metasched_open(const char *folder, const void *const *constants);

/* The same, for calls on up to `threads` threads. With 0, they get any --threads that the artifact was
 * made with, or else one for each physical core, as far as the process may use them. */
static inline metasched *metasched_open_with_threads(const char *folder, const void *const *constants, int threads);

/* Gives 0 on success. `arguments` are the inputs and then the outputs. `variant` counts through the
 * shapes that a model was built for, and is otherwise 0. Threads may call it at the same time,
 * and take turns if the model has state. A call that fails changes neither state nor inputs. */
static inline int metasched_run(const metasched *self, int variant, void *const *arguments);

/* The artifact for inputs of these shapes: one for each input, with the rank that it is described
 * with. NULL if it cannot take them. The result has one variant, whose description tells the
 * outputs' shapes. It is cheap, shares the weights and the state, and must be closed before `self`. */
static inline metasched *metasched_for_shapes(const metasched *self, const int64_t *const *shapes);

/* Puts the state that a model keeps between calls back to what it was when opened. */
static inline void metasched_reset(metasched *self);

/* Describes `arguments[position]` of metasched_run. NULL past the last argument or variant. */
static inline const metasched_argument *metasched_describe(const metasched *self, int variant, int position);

/* Why this thread's last call failed. */
static inline const char *metasched_error(void);

static inline void metasched_close(metasched *self);

/* ---------------------------------------------------------------------------------------------- */

/* DLPack's tensor and tvm-ffi's value, error and function, which are all fixed layouts. */
typedef struct {
  void *data;
  int32_t device_type, device, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t offset;
} metasched_tensor_;
typedef struct {
  int32_t type, padding;
  union { int64_t integer; double real; void *pointer; } as;
} metasched_value_;
typedef struct {
  uint64_t header[3];
  struct { const char *text; size_t length; } kind, message;
} metasched_raised_;
typedef int (*metasched_function_)(void *, const metasched_value_ *, int32_t, metasched_value_ *);
enum { METASCHED_INTEGER_ = 1, METASCHED_REAL_ = 3, METASCHED_TENSOR_ = 7, METASCHED_FLOAT_CODE_ = 2 };

/* A function of the artifact's library. It is called through the native library, with its binding. */
typedef struct { metasched_function_ function; void *binding; } metasched_callee_;

/* A call reads one copy and writes the other. They change roles once it has succeeded. */
typedef struct {
  metasched_argument initial, copies[2];
  int current;
  pthread_mutex_t lock;
} metasched_state_;

/* A number that depends on the inputs' shapes. Of the `kind` 'd', it is a dimension of an argument.
 * One of 'r' is required to be 0 or more, and one of 's' is so where the variant is the fastest. */
typedef struct { int argument, axis; char kind, *postfix; } metasched_formula_;

/* The private roles are 'p' for a packed constant, 's' for state, 'n' for its next value, 'u' for
 * the next value of the input of the same name, and 'z' for an open size, held in its `shape`. */
struct metasched {
  int tuned_threads, asked_threads;
  void *native, *library;
  void *ffi, *runtime; /* TVM's libraries, which only artifacts of format 1 name. */
  metasched_callee_ run, prepare;
  metasched_argument weights, *arguments;
  metasched_argument addresses; /* Of each weight, where builds share the file. */
  int count;
  metasched_state_ *state;
  metasched_formula_ *formulas;
  int formula_count;
  int is_borrowed, first_variant; /* For what metasched_for_shapes gives. */
};

static __thread char metasched_error_[METASCHED_MAX_TEXT];
#define METASCHED_NATIVE_ "libmetasched.so.1"
#define METASCHED_FAIL_(...) (snprintf(metasched_error_, METASCHED_MAX_TEXT, __VA_ARGS__) * 0 - 1)

static inline const char *metasched_error(void) { return metasched_error_; }

static inline const metasched_argument *metasched_describe(const metasched *self, int variant, int position) {
  for (const metasched_argument *a = self->arguments; a < self->arguments + self->count; a++)
    if (a->variant == variant && strchr("io", a->role) && position-- == 0) return a;
  return NULL;
}

static inline int64_t metasched_integer_(const metasched_argument *a, const void *data, size_t i) {
  const int is_signed = a->code == 0;
  if (a->bits == 8) return is_signed ? ((const int8_t *)data)[i] : ((const uint8_t *)data)[i];
  if (a->bits == 16) return is_signed ? ((const int16_t *)data)[i] : ((const uint16_t *)data)[i];
  if (a->bits == 32) return is_signed ? (int64_t)((const int32_t *)data)[i] : ((const uint32_t *)data)[i];
  return ((const int64_t *)data)[i];
}

static inline int metasched_check_indices_(const metasched_argument *a, const void *data) {
  for (size_t i = 0; a->floor < a->limit && i < a->bytes * 8 / a->bits; i++) {
    const int64_t index = metasched_integer_(a, data, i);
    if (index < a->floor || index >= a->limit)
      return METASCHED_FAIL_("'%s' holds the index %" PRId64 ". Its values must be from %" PRId64 " to %" PRId64 ".",
                             a->name, index, a->floor, a->limit - 1);
  }
  return 0;
}

/* The arguments of one call, as they are gathered. */
typedef struct { metasched_value_ *values; metasched_tensor_ *tensors; int count; } metasched_call_;

static inline void metasched_push_integer_(metasched_call_ *call, int64_t integer) {
  call->values[call->count].type = METASCHED_INTEGER_;
  call->values[call->count++].as.integer = integer;
}

static inline void metasched_push_(metasched_call_ *call, const metasched_argument *a, const void *data) {
  metasched_value_ *value = &call->values[call->count];
  if (a->is_number && a->code != METASCHED_FLOAT_CODE_) {
    metasched_push_integer_(call, metasched_integer_(a, data, 0));
  } else if (a->is_number) {
    value->type = METASCHED_REAL_;
    value->as.real = a->bits == 64 ? *(const double *)data : *(const float *)data;
    call->count++;
  } else {
    const metasched_tensor_ tensor = {(void *)data, 1, 0, a->rank, (uint8_t)a->code, (uint8_t)a->bits, 1, a->shape, NULL, 0};
    call->tensors[call->count] = tensor;
    value->type = METASCHED_TENSOR_;
    value->as.pointer = &call->tensors[call->count++];
  }
}

static inline void metasched_push_all_(metasched_call_ *call, const metasched *self, char role) {
  for (const metasched_argument *a = self->arguments; a < self->arguments + self->count; a++)
    if (a->role == role && a->data) metasched_push_(call, a, a->data);
}

static inline int metasched_report_(const metasched *self) {
  const char *message = self->native ? ((const char *(*)(void))dlsym(self->native, "metasched_native_error"))() : NULL;
  if (message || !self->ffi) return METASCHED_FAIL_("%s", message ? message : "the kernel failed.");
  metasched_raised_ *raised;
  ((void (*)(metasched_raised_ **))dlsym(self->ffi, "TVMFFIErrorMoveFromRaised"))(&raised);
  const int status = METASCHED_FAIL_("%.*s", (int)raised->message.length, raised->message.text);
  ((int (*)(void *))dlsym(self->ffi, "TVMFFIObjectDecRef"))(raised);
  return status;
}

static inline int metasched_invoke_(const metasched *self, const metasched_callee_ *callee, metasched_call_ *call) {
  metasched_value_ result = {0, 0, {0}};
  call->values[0].as.pointer = callee->binding;
  const int skipped = !callee->binding;
  return callee->function(NULL, call->values + skipped, call->count - skipped, &result) ? metasched_report_(self) : 0;
}

/* The first value is kept for the binding. */
#define METASCHED_CALL_(name, self) \
  metasched_value_ name##_values[(self)->count + 4]; \
  metasched_tensor_ name##_tensors[(self)->count + 4]; \
  memset(name##_values, 0, sizeof name##_values); \
  metasched_call_ name = {name##_values, name##_tensors, 1}

static inline size_t metasched_padded_(const metasched_argument *a) { return (a->bytes + 63) / 64 * 64; }

/* The position in metasched_run's arguments of the input that `update` is the next value of. */
static inline int metasched_target_(const metasched *self, const metasched_argument *update) {
  int position = 0;
  const metasched_argument *a;
  while ((a = metasched_describe(self, update->variant, position)) && strcmp(a->name, update->name)) position++;
  return position;
}

static inline int metasched_check_apart_(const metasched *self, const metasched_argument *update, void *const *arguments) {
  const int target = metasched_target_(self, update);
  const uintptr_t begin = (uintptr_t)arguments[target];
  int position = 0;
  for (const metasched_argument *a = self->arguments; a < self->arguments + self->count; a++) {
    if (a->variant != update->variant || !strchr("io", a->role)) continue;
    const uintptr_t other = (uintptr_t)arguments[position];
    if (position++ != target && begin < other + a->bytes && other < begin + update->bytes)
      return METASCHED_FAIL_("'%s' is updated in place, and it overlaps '%s'.", update->name, a->name);
  }
  return 0;
}

/* The compiled code, which only reads its inputs. The inputs' next values go to `updates`. */
static inline int metasched_compute_(const metasched *self, int variant, void *const *arguments, char *updates) {
  const metasched_state_ *state = self->state;
  char *old_state = state ? (char *)state->copies[state->current].data : NULL;
  char *new_state = state ? (char *)state->copies[!state->current].data : NULL;
  METASCHED_CALL_(call, self);
  metasched_push_integer_(&call, 0); /* The number of outputs, which is counted below. */
  if (self->weights.data) {
    metasched_push_integer_(&call, self->first_variant + variant);
    const metasched_argument *weights = self->addresses.data ? &self->addresses : &self->weights;
    metasched_push_(&call, weights, weights->data);
  }
  metasched_push_all_(&call, self, 'c');
  metasched_push_all_(&call, self, 'p');
  for (const metasched_argument *a = self->arguments; a < self->arguments + self->count; a++) {
    if (a->variant != variant || strchr("cp", a->role)) continue;
    if (a->role == 'z') {
      metasched_push_integer_(&call, a->shape[0]);
    } else if (strchr("io", a->role)) {
      if (metasched_check_indices_(a, *arguments)) return -1;
      metasched_push_(&call, a, *arguments++);
    } else {
      char **next = a->role == 's' ? &old_state : a->role == 'n' ? &new_state : &updates;
      metasched_push_(&call, a, *next);
      *next += metasched_padded_(a);
    }
    call.values[1].as.integer += !strchr("zis", a->role);
  }
  return metasched_invoke_(self, &self->run, &call);
}

static inline int metasched_run(const metasched *self, int variant, void *const *arguments) {
  const metasched_argument *const end = self->arguments + self->count, *a;
  if (variant < 0 || variant > end[-1].variant) return METASCHED_FAIL_("there is no variant %d.", variant);
  if (self->formula_count) return METASCHED_FAIL_("a dimension is open, so call metasched_for_shapes first.");
  size_t bytes = 0;
  for (a = self->arguments; a < end; a++) {
    if (a->variant != variant || a->role != 'u') continue;
    if (metasched_check_apart_(self, a, arguments)) return -1;
    bytes += metasched_padded_(a);
  }
  void *updates = NULL;
  if (bytes && posix_memalign(&updates, 64, bytes)) return METASCHED_FAIL_("no memory for the updated inputs.");

  metasched_state_ *state = self->state;
  if (state) pthread_mutex_lock(&state->lock);
  const int status = metasched_compute_(self, variant, arguments, (char *)updates);
  if (state && !status) state->current = !state->current;
  if (state) pthread_mutex_unlock(&state->lock);

  const char *update = (const char *)updates;
  for (a = self->arguments; update && !status && a < end; a++) {
    if (a->variant != variant || a->role != 'u') continue;
    memcpy(arguments[metasched_target_(self, a)], update, a->bytes);
    update += metasched_padded_(a);
  }
  free(updates);
  return status;
}

/* Up to a semicolon, `postfix` has numbers, operators, and @INPUT.AXIS for an input's extent. */
static inline int64_t metasched_evaluate_(char *postfix, const int64_t *const *shapes) {
  int64_t stack[METASCHED_MAX_TEXT / 2], *top = stack;
  for (; *postfix != ';'; postfix++) {
    if (*postfix == '@') {
      const int64_t *shape = shapes[strtol(postfix + 1, &postfix, 10)];
      *top++ = shape[strtol(postfix + 1, &postfix, 10)];
    } else if (strchr("+*/<>", *postfix)) {
      const char symbol = *postfix++;
      const int64_t b = *--top, a = top[-1];
      if (symbol == '/') top[-1] = b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
      else top[-1] = symbol == '+' ? a + b : symbol == '*' ? a * b : (a < b) == (symbol == '<') ? a : b;
    } else {
      *top++ = strtoll(postfix, &postfix, 10);
    }
  }
  return top[-1];
}

static inline int metasched_refuse_sizes_(const metasched *sized, const char *reason) {
  char sizes[1024] = "";
  for (const metasched_argument *a = sized->arguments; a < sized->arguments + sized->count; a++)
    if (a->role == 'z') snprintf(strchr(sizes, 0), sizeof sizes - strlen(sizes), " %.64s=%" PRId64, a->name, a->shape[0]);
  return METASCHED_FAIL_("%s%s%s%.2000s", *sizes ? "with" : "", sizes, *sizes ? ": " : "", reason);
}

/* Makes `sized` one variant of `self`. Gives 0, or 1 if a later one is faster, or -1 if it does not fit. */
static inline int metasched_resolve_(const metasched *self, metasched *sized, const int64_t *const *shapes) {
  int first = 0, position = 0, is_slower = 0;
  const char *unmet = NULL;
  while (self->arguments[first].variant != sized->first_variant) first++;
  for (sized->count = 0; first + sized->count < self->count; sized->count++) {
    if (self->arguments[first + sized->count].variant != sized->first_variant) break;
    sized->arguments[sized->count] = self->arguments[first + sized->count];
  }
  for (const metasched_formula_ *f = self->formulas; f < self->formulas + self->formula_count; f++) {
    if (self->arguments[f->argument].variant != sized->first_variant) continue;
    const int64_t value = metasched_evaluate_(f->postfix, shapes);
    if (f->kind == 'd') sized->arguments[f->argument - first].shape[f->axis] = value;
    if (f->kind == 'r' && value < 0 && !unmet) unmet = strchr(f->postfix, ';') + 1;
    is_slower |= f->kind == 's' && value < 0;
  }
  for (metasched_argument *a = sized->arguments; a < sized->arguments + sized->count; a++) {
    a->variant = 0;
    a->bytes = (a->bits + 7) / 8;
    for (int dim = 0; dim < a->rank; a->bytes *= a->shape[dim++]) {
      if (a->role != 'i' || a->shape[dim] == shapes[position][dim]) continue;
      char reason[512];
      snprintf(reason, sizeof reason, "dimension %d of '%s' must be %" PRId64 ", and is %" PRId64 ".", dim, a->name,
               a->shape[dim], shapes[position][dim]);
      return metasched_refuse_sizes_(sized, reason);
    }
    position += a->role == 'i';
  }
  return unmet ? metasched_refuse_sizes_(sized, unmet) : is_slower;
}

static inline metasched *metasched_for_shapes(const metasched *self, const int64_t *const *shapes) {
  metasched *sized = (metasched *)malloc(sizeof *sized + self->count * sizeof *self->arguments);
  int status = sized && !self->is_borrowed ? 1 : METASCHED_FAIL_("out of memory, or this handle has its shapes already.");
  const int variants = status > 0 ? self->arguments[self->count - 1].variant + 1 : 0;
  for (int variant = 0; status && variant < variants; variant++) {
    *sized = *self;
    sized->arguments = (metasched_argument *)(sized + 1);
    sized->formula_count = 0, sized->is_borrowed = 1, sized->first_variant = variant;
    status = metasched_resolve_(self, sized, shapes);
  }
  if (status) free(sized);
  return status ? NULL : sized;
}

static inline void metasched_reset(metasched *self) {
  metasched_state_ *state = self->state;
  if (!state) return;
  pthread_mutex_lock(&state->lock);
  memcpy(state->copies[state->current].data, state->initial.data, state->initial.bytes);
  pthread_mutex_unlock(&state->lock);
}

static inline int metasched_allocate_(metasched_argument *a) {
  const size_t huge_page = 2 << 20;
  if (posix_memalign(&a->data, a->bytes < huge_page ? 256 : huge_page, a->bytes + 1))
    return METASCHED_FAIL_("no memory for '%s'.", a->name);
#ifdef MADV_HUGEPAGE
  if (a->bytes >= huge_page) madvise(a->data, a->bytes, MADV_HUGEPAGE);
#endif
  return 0;
}

static inline int metasched_prepare_(metasched *self, const void *const *constants) {
  METASCHED_CALL_(call, self);
  for (metasched_argument *a = self->arguments; a < self->arguments + self->count; a++) {
    if (a->role == 'c' && !constants) return METASCHED_FAIL_("the constant '%s' is missing.", a->name);
    if (a->role == 'c' && metasched_check_indices_(a, *constants)) return -1;
    if ((a->role == 'p' || a->is_kept) && metasched_allocate_(a)) return -1;
    if (a->is_kept) memcpy(a->data, *constants, a->bytes);
    if (a->role == 'c') metasched_push_(&call, a, *constants++);
  }
  metasched_push_all_(&call, self, 'p');
  return self->prepare.function ? metasched_invoke_(self, &self->prepare, &call) : 0;
}

static inline int metasched_load_(void **handle, const char *folder, const char *name) {
  char path[3 * METASCHED_MAX_TEXT];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  *handle = dlopen(path, RTLD_NOW);
  return *handle ? 0 : METASCHED_FAIL_("cannot load %.200s: %.3000s", name, dlerror());
}

/* Asked for by its bare name, the loader gives the copy that this process loaded first. */
static inline void metasched_load_native_(metasched *self, const char *folder, const char *prefix) {
  void *own = NULL;
  char name[64];
  snprintf(name, sizeof name, "%s" METASCHED_NATIVE_, prefix);
  if (metasched_load_(&own, folder, name)) metasched_load_(&own, folder, METASCHED_NATIVE_);
  self->native = dlopen(METASCHED_NATIVE_, RTLD_NOW);
  if (own && self->native) dlclose(own);
  else if (own) self->native = own;
}

static inline void metasched_bind_(const metasched *self, metasched_callee_ *callee, const char *name) {
  callee->function = (metasched_function_)dlsym(self->library, name);
  if (!self->native) return;
  typedef void *(*binder)(void *, const char *, int, int, void *);
  const binder bind = (binder)dlsym(self->native, "metasched_native_bind");
  callee->binding = bind(self->library, name, self->tuned_threads, self->asked_threads, NULL);
  callee->function = callee->binding ? (metasched_function_)dlsym(self->native, "metasched_native_call") : NULL;
}

static inline void metasched_unbind_(const metasched *self, const metasched_callee_ *callee) {
  if (callee->binding) ((void (*)(void *))dlsym(self->native, "metasched_native_unbind"))(callee->binding);
}

static inline int metasched_load_kernels_(metasched *self, const char *folder, const char *name) {
  static const char *const slots[] = {"__TVMBackendParallelLaunch", "__TVMBackendParallelBarrier",
                                      "__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace"};
  if (metasched_load_(&self->library, folder, name)) return -1;
  for (size_t i = 0; self->runtime && i < sizeof slots / sizeof *slots; i++) {
    void **slot = (void **)dlsym(self->library, slots[i]);
    if (slot) *slot = dlsym(self->runtime, slots[i] + 2);
  }
  metasched_bind_(self, &self->run, "__tvm_ffi_guarded_run");
  metasched_bind_(self, &self->prepare, "__tvm_ffi_prepare");
  return 0;
}

/* Format 1 names TVM's libraries by their paths on the machine that made it. */
static inline int metasched_load_tvm_(void **handle, const char *path) {
  const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
  *handle = dlopen(name, RTLD_NOW | RTLD_GLOBAL);
  *handle = *handle ? *handle : dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  return *handle ? 0 : METASCHED_FAIL_("cannot load %.200s: %.3000s", name, dlerror());
}

/* Its artifacts bring no native library. Where the loader finds none, they run on TVM's pool. */
static inline int metasched_load_tvm_pool_(metasched *self, const char *path) {
  char threads[16];
  snprintf(threads, sizeof threads, "%d", self->asked_threads > 0 ? self->asked_threads : self->tuned_threads);
  setenv("TVM_NUM_THREADS", threads, 0);
  setenv("TVM_BIND_THREADS", "0", 0);
  return metasched_load_tvm_(&self->runtime, path);
}

static inline int metasched_is_in_cpuinfo_(const char *flag) {
  FILE *file = fopen("/proc/cpuinfo", "r");
  char word[64];
  int is_found = !file;
  while (!is_found && fscanf(file, "%63s", word) == 1) is_found = !strcmp(word, flag);
  if (file) fclose(file);
  return is_found;
}

/* An instruction that the processor lacks would end the process. */
static inline int metasched_require_feature_(const metasched *self, const char *name) {
  typedef int (*test)(const char *);
  const test has = self->native ? (test)dlsym(self->native, "metasched_native_has_feature") : metasched_is_in_cpuinfo_;
  return has(name) ? 0 : METASCHED_FAIL_("this processor lacks %.64s. Build the artifact again here.", name);
}

static inline int metasched_parse_(metasched_argument *a, const char *line) {
  int used = 0;
  memset(a, 0, sizeof *a);
  if (sscanf(line, "%d %c %15s %d %d %d %d %" SCNd64 " %" SCNd64 " %zu %d%n", &a->variant, &a->role, a->dtype, &a->code,
             &a->bits, &a->is_number, &a->is_kept, &a->floor, &a->limit, &a->bytes, &a->rank, &used) != 11)
    return METASCHED_FAIL_("metasched.txt is damaged.");
  if (a->rank > METASCHED_MAX_RANK) return METASCHED_FAIL_("an array has over %d dimensions.", METASCHED_MAX_RANK);
  char *rest = (char *)line + used;
  for (int dim = 0; dim < a->rank; dim++) a->shape[dim] = strtoll(rest, &rest, 10);
  snprintf(a->name, sizeof a->name, "%s", rest + (*rest == ' '));
  return 0;
}

/* Maps the file that `line` describes, so that all processes share the copy in the page cache. */
static inline int metasched_map_(metasched_argument *blob, const char *what, const char *folder, const char *line) {
  char path[2 * METASCHED_MAX_TEXT];
  if (metasched_parse_(blob, line)) return -1;
  snprintf(path, sizeof path, "%s/%s", folder, blob->name);
  FILE *file = fopen(path, "rb");
  const int is_whole = file && !fseek(file, 0, SEEK_END) && (size_t)ftell(file) == blob->bytes;
  void *data = is_whole ? mmap(NULL, blob->bytes, PROT_READ, MAP_PRIVATE, fileno(file), 0) : MAP_FAILED;
  if (file) fclose(file);
  if (data == MAP_FAILED) return METASCHED_FAIL_("the %s are missing or damaged: %.2000s", what, path);
  blob->data = data;
#ifdef MADV_HUGEPAGE
  static const int advice[] = {MADV_HUGEPAGE, 25 /* MADV_COLLAPSE */, 22 /* MADV_POPULATE_READ */};
  for (size_t i = 0; i < sizeof advice / sizeof *advice; i++) madvise(data, blob->bytes, advice[i]);
#endif
  return 0;
}

static inline int metasched_locate_weights_(metasched *self, const char *folder, const char *line) {
  metasched_argument places, *addresses = &self->addresses;
  if (metasched_map_(&places, "places of the weights", folder, line)) return -1;
  *addresses = places;
  addresses->data = NULL, addresses->bits = 64, addresses->shape[0] /= 8;
  const int status = metasched_allocate_(addresses);
  for (int64_t i = 0; !status && i < addresses->shape[0]; i++)
    ((uint64_t *)addresses->data)[i] = (uintptr_t)self->weights.data + ((const uint64_t *)places.data)[i];
  munmap(places.data, places.bytes);
  return status;
}

static inline int metasched_load_state_(metasched *self, const char *folder, const char *line) {
  metasched_state_ *state = self->state = (metasched_state_ *)calloc(1, sizeof *state);
  if (!state || pthread_mutex_init(&state->lock, NULL)) return METASCHED_FAIL_("out of memory.");
  if (metasched_map_(&state->initial, "initial values of the state", folder, line)) return -1;
  for (int i = 0; i < 2; i++)
    if (metasched_parse_(&state->copies[i], line) || metasched_allocate_(&state->copies[i])) return -1;
  metasched_reset(self);
  return 0;
}

static inline int metasched_add_argument_(metasched *self, const char *line) {
  void *grown = realloc(self->arguments, (self->count + 1) * sizeof *self->arguments);
  if (!grown) return METASCHED_FAIL_("out of memory.");
  self->arguments = (metasched_argument *)grown;
  metasched_argument *added = &self->arguments[self->count++];
  if (metasched_parse_(added, line)) return -1;
  for (metasched_argument *a = self->arguments; added->role == 'u' && a < added; a++)
    a->is_updated |= a->role == 'i' && !strcmp(a->name, added->name);
  return 0;
}

/* It belongs to the argument on the line before, or to that one's variant. */
static inline int metasched_add_formula_(metasched *self, const char *line) {
  metasched_formula_ formula = {self->count - 1, 0, 0, NULL};
  int used = 0;
  if (!self->count || sscanf(line, "%c %d %n", &formula.kind, &formula.axis, &used) != 2 || !strchr(line, ';'))
    return METASCHED_FAIL_("metasched.txt is damaged.");
  void *grown = realloc(self->formulas, (self->formula_count + 1) * sizeof formula);
  if (grown) self->formulas = (metasched_formula_ *)grown;
  if (!grown || !(formula.postfix = strdup(line + used))) return METASCHED_FAIL_("out of memory.");
  self->formulas[self->formula_count++] = formula;
  return 0;
}

/* Acts on one line of metasched.txt. */
static inline int metasched_follow_(metasched *self, const char *folder, const char *key, const char *value) {
  if (!strcmp(key, "format")) return atoi(value) > 3 ? METASCHED_FAIL_("it needs a newer metasched.h.") : 0;
  if (!strcmp(key, "feature")) return metasched_require_feature_(self, value);
  /* The native library has been loaded, or else trying again says why not. */
  if (!strcmp(value, "./" METASCHED_NATIVE_)) return self->native ? 0 : metasched_load_(&self->native, folder, value);
  if (!strcmp(key, "threads")) {
    self->tuned_threads = atoi(value);
    return 0;
  }
  if (!strcmp(key, "ffi")) return metasched_load_tvm_(&self->ffi, value);
  if (!strcmp(key, "runtime")) return self->native ? 0 : metasched_load_tvm_pool_(self, value);
  if (!strcmp(key, "library")) return metasched_load_kernels_(self, folder, value);
  if (!strcmp(key, "weights")) return metasched_map_(&self->weights, "weights", folder, value);
  if (!strcmp(key, "places")) return metasched_locate_weights_(self, folder, value);
  if (!strcmp(key, "state")) return metasched_load_state_(self, folder, value);
  if (!strcmp(key, "formula")) return metasched_add_formula_(self, value);
  return metasched_add_argument_(self, value);
}

static inline metasched *metasched_open(const char *folder, const void *const *constants) {
  return metasched_open_with_threads(folder, constants, 0);
}

static inline metasched *metasched_open_build_(const char *folder, const char *prefix, FILE *file, int threads) {
  char key[16], text[METASCHED_MAX_TEXT];
  metasched *self = (metasched *)calloc(1, sizeof *self);
  int status = self ? 0 : METASCHED_FAIL_("out of memory.");
  if (self) self->asked_threads = threads;
  if (self) metasched_load_native_(self, folder, prefix);
  while (!status && fscanf(file, "%15s %4095[^\n]", key, text) == 2) status = metasched_follow_(self, folder, key, text);
  if (!status && !(self->run.function && self->count)) status = METASCHED_FAIL_("metasched.txt is damaged.");
  if (status) metasched_close(self);
  return status ? NULL : self;
}

/* Takes the first build that loads. The second one's own files start with "2-", and so on. */
static inline metasched *metasched_open_with_threads(const char *folder, const void *const *constants, int threads) {
  char prefix[16] = "", path[METASCHED_MAX_TEXT];
  metasched *self = NULL;
  for (int next = 2; !self && next < 100; snprintf(prefix, sizeof prefix, "%d-", next++)) {
    snprintf(path, sizeof path, "%s/%smetasched.txt", folder, prefix);
    FILE *file = fopen(path, "r");
    if (!file && !*prefix) (void)METASCHED_FAIL_("%.2000s is not an artifact for a processor.", folder);
    if (!file) continue; /* It may be the same as the first. */
    self = metasched_open_build_(folder, prefix, file, threads);
    fclose(file);
  }
  if (!self || !metasched_prepare_(self, constants)) return self;
  metasched_close(self);
  return NULL;
}

/* The native library stays loaded, since the threads that it has started live on. */
static inline void metasched_close(metasched *self) {
  if (!self || self->is_borrowed) {
    free(self);
    return;
  }
  for (int i = 0; i < self->count; i++) free(self->arguments[i].data);
  for (int i = 0; i < self->formula_count; i++) free(self->formulas[i].postfix);
  free(self->formulas);
  metasched_unbind_(self, &self->run);
  metasched_unbind_(self, &self->prepare);
  if (self->library) dlclose(self->library);
  if (self->state) {
    pthread_mutex_destroy(&self->state->lock);
    if (self->state->initial.data) munmap(self->state->initial.data, self->state->initial.bytes);
    for (int i = 0; i < 2; i++) free(self->state->copies[i].data);
    free(self->state);
  }
  if (self->weights.data) munmap(self->weights.data, self->weights.bytes);
  free(self->addresses.data);
  free(self->arguments);
  free(self);
}

#endif
