/* A MOCK of the CUDA driver, for one GPU. cuda_machine.py compiles it. */
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>

int cuInit(int flags) { return INIT_STATUS; }
int cuDeviceGet(int *device, int number) { return *device = 0; }
int cuDeviceGetName(char *name, int size, int device) { return !strcpy(name, "Mock GPU"); }
int cuDeviceGetUuid_v2(char *uuid, int device) { return !memset(uuid, SERIAL, 16); }

int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = which == 75 ? CAPABILITY / 10 : CAPABILITY % 10;
  return 0;
}

int cuCtxGetCurrent(void **context) { return !!(*context = NULL); }

int cuDevicePrimaryCtxRetain(void **context, int device) {
  static int lock;
  if (!lock) lock = open(LOCK, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  return flock(lock, MODE | LOCK_NB) ? 46 : 0;
}

int cuGetErrorString(int status, const char **text) {
  *text = status == 46 ? "the mock is busy" : "the mock has mismatched versions";
  return 0;
}
