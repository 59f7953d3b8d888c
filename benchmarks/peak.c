/* Prints one core's GFLOP/s on independent multiply-adds: the median of many short runs.
 * With INSTRUCTION, that assembly is the step: %0 is a sum, %1 scratch, %2 and %3 the factors. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef float vector __attribute__((vector_size(BYTES)));
#ifndef CHAINS
#define CHAINS 12
#endif
enum { STEPS = 24000000 / CHAINS, RUNS = 301 };

static inline vector advance(vector sum, vector factor, vector term) {
#ifndef INSTRUCTION
  return sum * factor + term;
#else
  vector scratch;
#ifdef __aarch64__
  __asm__ volatile(INSTRUCTION : "+w"(sum), "=&w"(scratch) : "w"(factor), "w"(term));
#else
  __asm__ volatile(INSTRUCTION : "+v"(sum), "=&v"(scratch) : "v"(factor), "v"(term));
#endif
  return sum;
#endif
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(void) {
  volatile float seed = 0.5f, sink;
  double rates[RUNS];
  for (int run = 0; run < RUNS; run++) {
    vector sums[CHAINS], factor = (vector){0} + seed, term = factor + seed;
#pragma GCC unroll 24
    for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
    double start = now();
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
      for (int i = 0; i < CHAINS; i++) sums[i] = advance(sums[i], factor, term);
    }
#pragma GCC unroll 24
    for (int i = 0; i < CHAINS; i++) sink = sums[i][0] + sums[i][BYTES / 4 - 1];
    rates[run] = 2.0 * CHAINS * (BYTES / 4) * STEPS / (now() - start) / 1e9;
  }
  qsort(rates, RUNS, sizeof *rates, ascending);
  printf("%f\n", rates[RUNS / 2]);
  return 0;
}
