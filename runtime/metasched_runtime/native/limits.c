/* What this process may use: which processors, how many cores, and how much memory.
 *
 * `root` is the folder that holds /proc and /sys: "" outside tests. */
#include "native.h"

#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_PATH = 4096 };

static long long least(long long a, long long b) { return a < b ? a : b; }

/* Reads up to two numbers. What the file does not hold stays as it was. */
static void read_numbers(const char *folder, const char *name, long long *first, long long *second) {
  char path[2 * MAX_PATH];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1) *second = 0;
  fclose(file);
}

/* What one control group allows, of version 2 or 1. LLONG_MAX is no limit. */
typedef long long (*Limit)(const char *folder);

static long long whole_cores(const char *folder) {
  long long quota = 0, period = 0;
  read_numbers(folder, "cpu.max", &quota, &period);
  read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
  read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
  return quota > 0 && period > 0 ? (quota + period - 1) / period : LLONG_MAX;
}

static long long bytes(const char *folder) {
  long long most = LLONG_MAX;
  read_numbers(folder, "memory.max", &most, NULL);
  read_numbers(folder, "memory.limit_in_bytes", &most, NULL);
  return most;
}

/* A limit binds all the groups below it. A container may see its own group at the top. */
static long long least_above(const char *root, const char *hierarchy, const char *group, Limit limit) {
  char folder[MAX_PATH];
  const size_t top = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s", root, hierarchy);
  if (top + strlen(group) >= sizeof folder) return LLONG_MAX;
  strcat(folder, strcmp(group, "/") ? group : "");
  long long most = limit(folder);
  for (char *slash; (slash = strrchr(folder + top, '/'));) {
    *slash = '\0';
    most = least(most, limit(folder));
  }
  return most;
}

static int is_listed(const char *word, char *list) {
  for (const char *each; (each = strsep(&list, ","));)
    if (!strcmp(each, word)) return 1;
  return 0;
}

static long long container_limit(const char *root, const char *controller, Limit limit) {
  long long most = least_above(root, "", "", limit);
  char line[MAX_PATH];
  snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE *file = fopen(line, "re");
  while (file && fgets(line, sizeof line, file)) { /* "4:cpu,cpuacct:/a/b", or "0::/a/b" */
    char *group = line;
    strsep(&group, ":");
    char *controllers = strsep(&group, ":");
    if (!group) continue;
    group[strcspn(group, "\n")] = '\0';
    if (!*controllers) most = least(most, least_above(root, "", group, limit));
    if (is_listed(controller, controllers)) most = least(most, least_above(root, controller, group, limit));
  }
  if (file) fclose(file);
  return most;
}

/* In cores, or INT_MAX for none. */
EXPORTED int metasched_native_quota(const char *root) { return least(container_limit(root, "cpu", whole_cores), INT_MAX); }

EXPORTED long long metasched_native_memory(const char *root) {
  return least(container_limit(root, "memory", bytes), (long long)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

#ifdef __linux__

typedef struct { cpu_set_t sets[MAX_PROCESSORS / CPU_SETSIZE]; } Mask;
#define HAS(mask, n) CPU_ISSET_S(n, sizeof(Mask), (mask).sets)

/* Told to bind its threads, OpenMP pins the main one to its first place. The process has them all. */
static void add_openmp_places(Mask *mask) {
  if (!(getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY"))) return;
  int (*count_places)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "omp_get_num_places");
  int (*size_of)(int) = (int (*)(int))dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
  void (*list)(int, int *) = (void (*)(int, int *))dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
  for (int place = count_places ? count_places() : 0; place--;) {
    int numbers[size_of(place) + 1];
    list(place, numbers);
    for (int i = 0; i < size_of(place); i++) CPU_SET_S(numbers[i], sizeof *mask, mask->sets);
  }
}

static Mask usable_processors(void) {
  Mask mask = {0};
  if (sched_getaffinity(0, sizeof mask, mask.sets))
    for (int n = sysconf(_SC_NPROCESSORS_ONLN); n-- > 0;) CPU_SET_S(n, sizeof mask, mask.sets);
  add_openmp_places(&mask);
  return mask;
}

void unpin(pthread_t thread) {
  const Mask mask = usable_processors();
  pthread_setaffinity_np(thread, sizeof mask, mask.sets);
}

/* Writes their numbers, and gives how many there are. */
EXPORTED int metasched_native_processors(int numbers[MAX_PROCESSORS]) {
  const Mask mask = usable_processors();
  int count = 0;
  for (int n = 0; n < MAX_PROCESSORS; n++)
    if (HAS(mask, n)) numbers[count++] = n;
  return count;
}

static int physical_cores(const char *root) {
  const Mask mask = usable_processors();
  Mask firsts = {0};
  for (int n = 0; n < MAX_PROCESSORS; n++) {
    if (!HAS(mask, n)) continue;
    char folder[MAX_PATH];
    long long first = n;
    snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%d/topology", root, n);
    read_numbers(folder, "thread_siblings_list", &first, NULL);
    CPU_SET_S(first, sizeof firsts, firsts.sets);
  }
  return CPU_COUNT_S(sizeof firsts, firsts.sets);
}

#else /* macOS, which has no affinity. */
#include <sys/sysctl.h>

void unpin(pthread_t thread) {}

EXPORTED int metasched_native_processors(int numbers[MAX_PROCESSORS]) {
  const int count = least(sysconf(_SC_NPROCESSORS_ONLN), MAX_PROCESSORS);
  for (int n = 0; n < count; n++) numbers[n] = n;
  return count;
}

int system_number(const char *name) {
  int number = 0;
  return sysctlbyname(name, &number, &(size_t){sizeof number}, NULL, 0) ? 0 : number;
}

/* Every loop would wait for the efficiency cores. */
static int physical_cores(const char *root) {
  const int fast = system_number("hw.perflevel0.physicalcpu");
  return fast ? fast : system_number("hw.physicalcpu");
}

#endif

EXPORTED int metasched_native_cores(const char *root) { return least(physical_cores(root), metasched_native_quota(root)); }

/* How many threads a call gets. The user has `asked` at loading, and set the `most` at building. Either may be 0. */
EXPORTED int metasched_native_threads(int most, int asked) {
  const char *variable = getenv("TVM_NUM_THREADS");
  if (asked < 1 && variable) asked = atoi(variable);
  int numbers[MAX_PROCESSORS];
  if (asked < 1 && most > 0) asked = least(most, least(metasched_native_processors(numbers), metasched_native_quota("")));
  if (asked < 1) asked = metasched_native_cores("");
  return least(asked, MAX_THREADS);
}
