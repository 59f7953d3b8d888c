/* Connects a kernel's library to the pool and the workspaces, and calls its functions.
 *
 * The library reaches these through slots: pointers that it exports, and that its loader fills. */
#include "native.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* tvm-ffi's calling convention. */
typedef struct { int32_t type, padding; void *address; } Value;
typedef int (*Function)(void *self, const Value *arguments, int32_t count, Value *result);
typedef void (*Raise)(const char *kind, const char *message);

/* `chunks` is 0 where each loop asks. */
typedef struct { Function function; Raise raise; int threads, chunks; } Binding;

_Thread_local Error last_error;
static _Thread_local const Binding *running;
static _Thread_local int next_chunks;

void set_error(const char *kind, const char *message) {
  last_error.kind = kind;
  snprintf(last_error.message, sizeof last_error.message, "%s", message);
}

EXPORTED void metasched_native_raise(const char *kind, const char **parts, int32_t count) {
  set_error(kind, "");
  for (int i = 0; i < count; i++)
    if (parts[i]) strncat(last_error.message, parts[i], sizeof last_error.message - 1 - strlen(last_error.message));
}

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static int64_t within(int64_t count, int64_t most) { return count < 1 ? 1 : count < most ? count : most; }

/* A loop of `steps` asks how many chunks to cut itself into, and is then launched. A step can be
 * divided into `width` parts, each of which repeats some work. So that is left to uneven shares. */
static int64_t cut(int64_t steps, int64_t width) {
  const int threads = running ? running->threads : 1;
  const int64_t turns = divide_up(steps, threads), most = threads > 1 ? threads * CHUNKS_A_THREAD : 1;
  const int is_even = 8 * steps >= 7 * turns * threads;
  return next_chunks = is_even ? within(steps, most) : within(steps * width, turns * threads);
}

static int launch(Body body, void *closure, int unused) {
  if (!running) return run_in_parallel(body, closure, 1, 1);
  const int chunks = running->chunks ? running->chunks : next_chunks;
  return run_in_parallel(body, closure, chunks, running->threads < chunks ? running->threads : chunks);
}

static int pass_barrier(int chunk, Split *split) { return 0; }

static int refuse_packed_call(void *library, const char *name, void **function) {
  metasched_native_raise("RuntimeError", (const char *[]){"the kernel calls ", name, ", and artifacts run without TVM."}, 3);
  return -1;
}

/* A slot that is filled is left alone: another binding's call may be reading it. */
static int fill(void *library, const char *name, void *function) {
  void *_Atomic *slot = dlsym(library, name);
  if (slot && !atomic_load(slot)) atomic_store(slot, function);
  return slot != NULL;
}

/* The loops of release 0.1 come cut for the threads that it was tuned for. Fewer take several pieces at once. */
static int count_chunks(const int *pieces, int threads) {
  if (!pieces) return threads; /* The loops of format 1 are not cut, and split well only by the thread. */
  return divide_up(*pieces, divide_up(*pieces, threads * CHUNKS_A_THREAD));
}

/* The function `name` of a library that dlopen gave, or NULL. Its errors go to `raise`, if given. */
EXPORTED Binding *metasched_native_bind(void *library, const char *name, int most, int asked, Raise raise) {
  int threads = metasched_native_threads(most, asked);
  fill(library, "__TVMBackendParallelLaunch", launch);
  fill(library, "__TVMBackendAllocWorkspace", take_workspace);
  fill(library, "__TVMBackendFreeWorkspace", return_workspace);
  fill(library, "__TVMBackendGetFuncFromEnv", refuse_packed_call);
  fill(library, "metasched_set_error", metasched_native_raise);
  /* Chunks run in any order, so only a loop in one chunk can get past a barrier. */
  if (fill(library, "__TVMBackendParallelBarrier", pass_barrier)) threads = 1;

  const int chunks = fill(library, "metasched_cut", cut) ? 0 : count_chunks(dlsym(library, "metasched_chunks"), threads);
  const Function function = (Function)dlsym(library, name);
  Binding *binding = function ? malloc(sizeof *binding) : NULL;
  if (binding) *binding = (Binding){function, raise, threads, chunks};
  return binding;
}

EXPORTED void metasched_native_unbind(Binding *binding) {
  free(binding);
  free_workspaces(); /* They may have been sized for this kernel. */
}

/* call(address of a binding, arguments of its function...) */
EXPORTED int metasched_native_call(void *self, const Value *arguments, int32_t count, Value *result) {
  const Binding *binding = running = arguments[0].address;
  last_error.kind = NULL;
  const int status = binding->function(NULL, arguments + 1, count - 1, result);
  running = NULL;
  if (!status) return 0;
  reclaim_workspaces();
  if (last_error.kind && binding->raise) binding->raise(last_error.kind, last_error.message);
  return status;
}

/* Why this thread's last call failed. NULL if a library of format 1 has told libtvm_ffi instead. */
EXPORTED const char *metasched_native_error(void) { return last_error.kind ? last_error.message : NULL; }
