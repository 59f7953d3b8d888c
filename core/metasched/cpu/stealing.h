/* Work stealing over TVM's thread pool, which by itself gives each thread a fixed share of a loop.
 * Cores differ in speed, by design or because of their neighbours, and all wait for the slowest.
 * entries.py defines THREADS and CHUNKS_A_THREAD before this file. */
#include <stdatomic.h>
#include <stdint.h>

enum { NEIGHBOURS = 4 };

typedef struct { void *barrier; int32_t count; } Team;
typedef int (*Share)(int number, Team *team, void *closure);
typedef int (*Launch)(Share share, void *closure, int count);

/* The kernels launch through this, and the loader sets it. Without a parallel loop there is none. */
extern Launch __TVMBackendParallelLaunch __attribute__((weak));
static Launch launch_on_pool;

typedef struct {
  Share share;
  void *closure;
  struct { _Alignas(64) atomic_int taken; } queues[THREADS];
} Loop;

/* A thread does its own chunks first, so that it keeps to the data that it had before. */
static int work(int thread, Team *pool, void *closure) {
  Loop *loop = closure;
  Team chunks = {pool->barrier, THREADS * CHUNKS_A_THREAD};
  const int visits = pool->count < THREADS || THREADS < NEIGHBOURS ? THREADS : NEIGHBOURS;
  for (int visit = 0; visit < visits; visit++) {
    const int owner = (thread + visit) % THREADS;
    for (int next; (next = atomic_fetch_add(&loop->queues[owner].taken, 1)) < CHUNKS_A_THREAD;)
      if (loop->share(owner * CHUNKS_A_THREAD + next, &chunks, loop->closure)) return -1;
  }
  return 0;
}

static int launch_with_stealing(Share share, void *closure, int count) {
  Loop loop = {share, closure};
  return launch_on_pool(work, &loop, count);
}

static void enable_stealing(void) {
  const Launch current = &__TVMBackendParallelLaunch ? __TVMBackendParallelLaunch : launch_with_stealing;
  if (current == launch_with_stealing) return;
  launch_on_pool = current;
  atomic_thread_fence(memory_order_release);
  __TVMBackendParallelLaunch = launch_with_stealing;
}
