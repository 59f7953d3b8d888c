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

typedef struct { Function function; Raise raise; int threads, chunks; } Binding;

_Thread_local Error last_error;
static _Thread_local const Binding *running;

void set_error(const char *kind, const char *message) {
  last_error.kind = kind;
  snprintf(last_error.message, sizeof last_error.message, "%s", message);
}

EXPORTED void metasched_native_raise(const char *kind, const char **parts, int32_t count) {
  set_error(kind, "");
  for (int i = 0; i < count; i++)
    if (parts[i]) strncat(last_error.message, parts[i], sizeof last_error.message - 1 - strlen(last_error.message));
}

static int launch(Body body, void *closure, int unused) {
  return running ? run_in_parallel(body, closure, running->chunks, running->threads)
                 : run_in_parallel(body, closure, 1, 1);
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

/* How many threads a kernel gets that was tuned for `tuned`. `asked` is the user's choice, or 0. */
static int count_threads(int tuned, int asked) {
  const char *variable = getenv("TVM_NUM_THREADS");
  if (asked < 1 && variable) asked = atoi(variable);
  if (asked < 1) {
    const int cores = usable_cores();
    asked = 0 < tuned && tuned < cores ? tuned : cores;
  }
  return asked < MAX_THREADS ? asked : MAX_THREADS;
}

static int divide_up(int a, int b) { return (a + b - 1) / b; }

/* A library's loops come cut for the threads that it was tuned for. Fewer take several pieces at once. */
static int count_chunks(const int *pieces, int threads) {
  if (!pieces) return threads; /* The loops of format 1 are not cut, and split well only by the thread. */
  return divide_up(*pieces, divide_up(*pieces, threads * CHUNKS_A_THREAD));
}

/* The function `name` of a library that dlopen gave, or NULL. Its errors go to `raise`, if given. */
EXPORTED Binding *metasched_native_bind(void *library, const char *name, int tuned, int asked, Raise raise) {
  int threads = count_threads(tuned, asked);
  fill(library, "__TVMBackendParallelLaunch", launch);
  fill(library, "__TVMBackendAllocWorkspace", take_workspace);
  fill(library, "__TVMBackendFreeWorkspace", return_workspace);
  fill(library, "__TVMBackendGetFuncFromEnv", refuse_packed_call);
  fill(library, "metasched_set_error", metasched_native_raise);
  /* Chunks run in any order, so only a loop in one chunk can get past a barrier. */
  if (fill(library, "__TVMBackendParallelBarrier", pass_barrier)) threads = 1;

  const int chunks = count_chunks(dlsym(library, "metasched_chunks"), threads);
  const Function function = (Function)dlsym(library, name);
  Binding *binding = function ? malloc(sizeof *binding) : NULL;
  if (binding) *binding = (Binding){function, raise, threads < chunks ? threads : chunks, chunks};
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
