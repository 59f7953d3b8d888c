/* The native library: all that a compiled kernel needs from outside itself, besides libc.
 *
 *     binding.c    connects a kernel's library to the rest, and calls it
 *     pool.c       runs parallel loops
 *     workspace.c  lends memory for intermediate values
 *     features.c   says which instructions the processor has
 *     limits.c     says how many cores, and how much memory, the process may use
 *
 * The Python package and every artifact hold a copy, and a process uses the one that it loaded
 * first, found by its soname. So a change to an exported function needs a new name in build.py,
 * and the caller of an added one must do without it. */
#ifndef METASCHED_NATIVE_H
#define METASCHED_NATIVE_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { CACHE_LINE = 64, MAX_THREADS = 512, MAX_PROCESSORS = 8192, CHUNKS_A_THREAD = 8 };

/* `kind` names a Python exception, and is NULL where there is no error. */
typedef struct { const char *kind; char message[1024]; } Error;

/* TVM's form of a parallel loop's body, which does part `chunk` of `split->chunks`. */
typedef struct { void *barrier; int32_t chunks; } Split;
typedef int (*Body)(int chunk, Split *split, void *closure);

extern _Thread_local Error last_error;
void set_error(const char *kind, const char *message);

int run_in_parallel(Body body, void *closure, int chunks, int threads);

void *take_workspace(int device_type, int device, uint64_t bytes, int type_code, int type_bits);
int return_workspace(int device_type, int device, void *memory);
void reclaim_workspaces(void);
void free_workspaces(void);

EXPORTED int metasched_native_threads(int most, int asked);
void unpin(pthread_t thread); /* From the processor that its creator is pinned to. */
int system_number(const char *name); /* On macOS. */

#endif
