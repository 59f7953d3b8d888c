/* For scaling.py: stands between a model's library and the pool, and times each chunk on one thread. */
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef struct { void *barrier; int32_t chunks; } Split;
typedef int (*Body)(int chunk, Split *split, void *closure);
typedef int (*Launch)(Body body, void *closure, int unused);
typedef int64_t (*Cut)(int64_t steps, int64_t width);
typedef int (*Kernel)(void *self, const void *args, int32_t count, void *result);

enum { KERNELS = 512, EVENTS = 1 << 21 };

/* Rows of a kernel's number, a loop's number within the call or -1 for the whole kernel, and ns. */
int64_t events[EVENTS][3], event_count, loop_count;
static Kernel kernels[KERNELS];
static Launch launch;
static Cut cut;
static int chunks, running;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int64_t note(int64_t loop, int64_t since) {
  int64_t *event = events[event_count++ % EVENTS], end = now();
  event[0] = running, event[1] = loop, event[2] = end - since;
  return end;
}

static int64_t noted_cut(int64_t steps, int64_t width) { return chunks = cut(steps, width); }

static int timed_launch(Body body, void *closure, int unused) {
  int status = 0;
  for (int64_t chunk = 0, since = now(); chunk < chunks; chunk++, since = note(loop_count, since))
    status |= body(chunk, &(Split){0, chunks}, closure);
  loop_count++;
  return status;
}

#define TIMED(n) \
  static int timed_##n(void *self, const void *args, int32_t count, void *result) { \
    const int64_t since = now(); \
    const int status = kernels[running = n](self, args, count, result); \
    return note(-1, since), status; \
  }
#define NAME(n) timed_##n,
#define EIGHT(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define MANY(F, n) EIGHT(F, n##0) EIGHT(F, n##1) EIGHT(F, n##2) EIGHT(F, n##3) EIGHT(F, n##4) EIGHT(F, n##5) EIGHT(F, n##6) EIGHT(F, n##7)
#define ALL(F) MANY(F, 00) MANY(F, 01) MANY(F, 02) MANY(F, 03) MANY(F, 04) MANY(F, 05) MANY(F, 06) MANY(F, 07)
ALL(TIMED)
static const Kernel timed[KERNELS] = {ALL(NAME)};

/* Takes the library's table of kernels, and its two slots. */
void intercept(Kernel (*table)[2], int count, Launch *launch_slot, Cut *cut_slot) {
  const uintptr_t page = (uintptr_t)table / getpagesize() * getpagesize();
  mprotect((void *)page, (uintptr_t)(table + count) - page, PROT_READ | PROT_WRITE);
  for (int n = 0; n < count; n++) kernels[n] = table[n][0], table[n][0] = timed[n];
  launch = *launch_slot, *launch_slot = timed_launch;
  cut = *cut_slot, *cut_slot = noted_cut;
}

static int nothing(int chunk, Split *split, void *closure) { return 0; }

/* What the pool, and the clock, take for a loop with nothing to do. The runtime binds it as a kernel. */
Launch __TVMBackendParallelLaunch;
Cut metasched_cut;
double barrier_ns, clock_ns;

int __tvm_ffi_calibrate(void) {
  enum { CALLS = 100000 };
  int64_t since = now();
  for (int i = 0; i < CALLS; i++) metasched_cut(1 << 20, 1), __TVMBackendParallelLaunch(nothing, 0, 0);
  barrier_ns = (double)(now() - since) / CALLS;
  since = now();
  for (int i = 0; i < CALLS; i++) now();
  clock_ns = (double)(now() - since) / CALLS;
  return 0;
}
