/* The process's thread pool.
 *
 * A caller posts its loop, with the chunks dealt into a queue for each thread, and starts on them
 * itself. Each thread does its own queue first, so that it keeps to the data that it had before,
 * and then steals from the others. A caller waits only for chunks that have been started. So a
 * worker that is asleep, slow or busy with another caller's loop holds nobody up.
 *
 * A caller may borrow the threads of OpenMP instead. Two pools that take turns would each spin
 * while the other works. */
#include "native.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

enum {
  MAX_LOOPS = 32,        /* Further callers at the same moment run their loops alone. */
  STACK_BYTES = 2 << 20, /* A kernel keeps buffers of up to 32 kB each there. */
  GUARD_BYTES = 1 << 20, /* A frame with such buffers could step over a single page. */
  SPINS_A_ROUND = 128,
  YIELD_AFTER_NS = 50000,
  SLEEP_AFTER_NS = 2000000,
};

/* The end of the range in the high half, and the next chunk in the low half. */
typedef struct { _Alignas(CACHE_LINE) _Atomic uint64_t range; } Queue;

/* Loops are static and reused, so a worker may look into one at any time. Only a chunk that it
 * has claimed, and not yet counted as done, lets it read the fields that are not atomic. */
typedef struct {
  _Alignas(CACHE_LINE) atomic_int threads; /* 0 while the loop is free. */
  int chunks;
  Body body;
  void *closure;
  _Alignas(CACHE_LINE) atomic_int done;
  atomic_bool has_failed;
  Error error;
  Queue queues[MAX_THREADS];
} Loop;

typedef struct {
  _Alignas(CACHE_LINE) atomic_bool is_asleep;
  pthread_mutex_t lock;
  pthread_cond_t alarm;
} Worker;

static Loop loops[MAX_LOOPS];
static Worker workers[MAX_THREADS]; /* Seat 0 is the caller's, and has no worker. */
static struct {
  _Alignas(CACHE_LINE) atomic_uint posts; /* What idle workers watch. */
  atomic_bool is_resting;                 /* Until the next post, they sleep and do not spin. */
  _Alignas(CACHE_LINE) atomic_int loops_used;
  atomic_int last_seat;
} pool;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

typedef struct { unsigned spins; int64_t since; } Patience;

/* Waits a moment. Gives false when the wait has lasted so long that sleeping is better. */
static bool spin(Patience *patience) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
  if (++patience->spins % SPINS_A_ROUND) return true;
  if (!patience->since) patience->since = now();
  const int64_t waited = now() - patience->since;
  if (waited > YIELD_AFTER_NS) sched_yield(); /* The thread that we wait for may need this core. */
  return waited < SLEEP_AFTER_NS;
}

static int claim(Queue *queue) {
  uint64_t range = atomic_load_explicit(&queue->range, memory_order_relaxed);
  while ((uint32_t)range < range >> 32)
    if (atomic_compare_exchange_weak(&queue->range, &range, range + 1)) return (uint32_t)range;
  return -1;
}

static void work_on(Loop *loop, int seat, int threads) {
  for (int owner = seat; owner < seat + threads; owner++) {
    Queue *queue = &loop->queues[owner < threads ? owner : owner - threads];
    int done = 0;
    for (int chunk; (chunk = claim(queue)) >= 0; done++) {
      if (!loop->body(chunk, &(Split){NULL, loop->chunks}, loop->closure)) continue;
      if (!atomic_exchange(&loop->has_failed, true)) loop->error = last_error;
      last_error.kind = NULL;
      if (seat) reclaim_workspaces();
    }
    if (done) atomic_fetch_add(&loop->done, done);
  }
}

/* Each thread wakes two more, since one thread would take long to wake dozens. */
static void wake_helpers(int seat, int threads) {
  for (int helper = 2 * seat + 1; helper <= 2 * seat + 2 && helper < threads; helper++) {
    Worker *worker = &workers[helper];
    if (!atomic_load(&worker->is_asleep)) continue;
    pthread_mutex_lock(&worker->lock);
    atomic_store(&worker->is_asleep, false);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->alarm);
  }
}

/* Gives whether any loop has a seat for this worker. */
static bool help(int seat) {
  bool is_wanted = false;
  for (Loop *loop = loops, *end = loops + atomic_load(&pool.loops_used); loop < end; loop++) {
    const int threads = atomic_load(&loop->threads);
    if (seat >= threads) continue;
    wake_helpers(seat, threads);
    work_on(loop, seat, threads);
    is_wanted = true;
  }
  return is_wanted;
}

/* `is_asleep` is set before the last look at the loops, so whoever posts after that sees it. */
static void sleep_until_wanted(int seat) {
  Worker *worker = &workers[seat];
  pthread_mutex_lock(&worker->lock);
  atomic_store(&worker->is_asleep, true);
  for (int i = 0; i < atomic_load(&pool.loops_used); i++)
    if (seat < atomic_load(&loops[i].threads)) atomic_store(&worker->is_asleep, false);
  while (atomic_load(&worker->is_asleep)) pthread_cond_wait(&worker->alarm, &worker->lock);
  pthread_mutex_unlock(&worker->lock);
}

static void *serve(void *argument) {
  const int seat = (int)(intptr_t)argument;
  for (Patience patience = {0};;) {
    const unsigned seen = atomic_load(&pool.posts);
    if (help(seat)) patience = (Patience){0}; /* Loops for fewer threads do not keep it awake. */
    bool is_patient;
    do is_patient = spin(&patience) && !atomic_load_explicit(&pool.is_resting, memory_order_relaxed);
    while (is_patient && atomic_load_explicit(&pool.posts, memory_order_relaxed) == seen);
    if (is_patient) continue;
    sleep_until_wanted(seat);
    patience = (Patience){0};
  }
  return NULL;
}

/* Where the system refuses a thread, the others take its chunks. */
static void start_worker(int seat) {
  pthread_mutex_init(&workers[seat].lock, NULL);
  pthread_cond_init(&workers[seat].alarm, NULL);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setguardsize(&attributes, GUARD_BYTES);
  sigset_t blocked, before; /* Signals are for the program's own threads, a kernel's faults aside. */
  sigfillset(&blocked);
  static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  pthread_t thread;
  if (!pthread_create(&thread, &attributes, serve, (void *)(intptr_t)seat)) {
    unpin(thread);
#ifdef __linux__
    pthread_setname_np(thread, "metasched");
#endif
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
}

static void grow_pool(int threads) {
  for (int last; (last = atomic_load(&pool.last_seat)) + 1 < threads;)
    if (atomic_compare_exchange_strong(&pool.last_seat, &last, last + 1)) start_worker(last + 1);
}

static Loop *take_free_loop(int threads) {
  for (int i = 0; i < MAX_LOOPS; i++) {
    if (!atomic_compare_exchange_strong(&loops[i].threads, &(int){0}, threads)) continue;
    for (int used = atomic_load(&pool.loops_used); used <= i;)
      if (atomic_compare_exchange_weak(&pool.loops_used, &used, i + 1)) break;
    return &loops[i];
  }
  return NULL;
}

static void deal(Loop *loop, Body body, void *closure, int chunks, int threads) {
  loop->body = body, loop->closure = closure, loop->chunks = chunks;
  atomic_store_explicit(&loop->done, 0, memory_order_relaxed);
  atomic_store_explicit(&loop->has_failed, false, memory_order_relaxed);
  for (int seat = 0, first = 0; seat < threads; seat++) {
    const int end = (seat + 1) * chunks / threads;
    atomic_store_explicit(&loop->queues[seat].range, (uint64_t)end << 32 | first, memory_order_release);
    first = end;
  }
}

static int outcome(const Loop *loop) {
  if (!atomic_load(&loop->has_failed)) return 0;
  last_error = loop->error;
  if (!last_error.kind) set_error("RuntimeError", "a parallel loop has failed.");
  return -1;
}

/* `GOMP_parallel` and `omp_get_thread_num`. */
typedef struct { void (*parallel)(void (*)(void *), void *, unsigned, unsigned); int (*seat)(void); } OpenMp;
typedef struct { Loop loop; int threads; int (*seat)(void); } Region;

static _Thread_local const OpenMp *borrowed;
static bool has_forked; /* In a child, OpenMP would wait for ever for its parent's threads. */

/* This thread's loops run on OpenMP's threads from now on, or with NULL on the pool's again. */
EXPORTED void metasched_native_borrow(const OpenMp *openmp) { borrowed = has_forked ? NULL : openmp; }

static void work_in_region(void *argument) {
  Region *region = argument;
  const int seat = region->seat();
  if (seat < region->threads) work_on(&region->loop, seat, region->threads);
}

/* The team has its usual size, since OpenMP ends the threads that a smaller one leaves out. */
static int run_borrowed(Body body, void *closure, int chunks, int threads) {
  Region region;
  region.threads = threads, region.seat = borrowed->seat;
  deal(&region.loop, body, closure, chunks, threads);
  borrowed->parallel(work_in_region, &region, 0, 0);
  return outcome(&region.loop);
}

int run_in_parallel(Body body, void *closure, int chunks, int threads) {
  if (borrowed && threads > 1) return run_borrowed(body, closure, chunks, threads);
  grow_pool(threads);
  Loop *loop = threads > 1 ? take_free_loop(threads) : NULL;
  if (!loop) return body(0, &(Split){NULL, 1}, closure);
  deal(loop, body, closure, chunks, threads);
  atomic_store_explicit(&pool.is_resting, false, memory_order_relaxed);
  atomic_fetch_add(&pool.posts, 1);
  wake_helpers(0, threads);
  work_on(loop, 0, threads);
  for (Patience patience = {0}; atomic_load(&loop->done) < chunks;)
    if (!spin(&patience)) nanosleep(&(struct timespec){0, YIELD_AFTER_NS}, NULL);
  const int status = outcome(loop);
  atomic_store_explicit(&loop->threads, 0, memory_order_release);
  return status;
}

/* Before another library's threads start work, which spinning workers would hold up. */
EXPORTED void metasched_native_rest(void) { atomic_store(&pool.is_resting, true); }

/* A child has none of the workers, and none of the callers whose loops were running. */
static void forget_after_fork(void) {
  const int seats = pool.last_seat + 1;
  for (int i = 0; i < MAX_LOOPS; i++) {
    if (!loops[i].threads) continue;
    memset(loops[i].queues, 0, seats * sizeof(Queue));
    loops[i].threads = 0;
  }
  memset(workers, 0, seats * sizeof *workers);
  pool.last_seat = 0;
  has_forked = true;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_after_fork); }
