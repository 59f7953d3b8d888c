/* Runs a kernel with no Python, under an emulator: driver LIBRARY FUNCTION TENSOR...
 * Each tensor is FILE:DIMxDIM...[:DTYPE], and is written back to its file afterwards. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

enum { MAX_TENSORS = 16, MAX_RANK = 8 };

typedef struct { void *sync; int32_t tasks; } Group;

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) { puts(message); }
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  for (int i = 0; i < count; i++) fputs(parts[i], stdout);
}

static void *allocate(int type, int id, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

static int release(int type, int id, void *memory) { return free(memory), 0; }

static int launch(int (*task)(int, Group *, void *), void *closure, int tasks) {
  Group group = {0, 2};
  return task(0, &group, closure) | task(1, &group, closure);
}

static void provide(void *library, const char *name, void *function) {
  void **slot = dlsym(library, name);
  if (slot) *slot = function;
}

static DLDataType type_named(const char *name) {
  if (!name) name = "float32";
  int code = *name == 'i' ? kDLInt : *name == 'u' ? kDLUInt : *name == 'b' ? kDLBfloat : kDLFloat;
  return (DLDataType){code, atoi(strpbrk(name, "123456789")), 1};
}

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) return puts(dlerror()), 1;
  provide(library, "__TVMBackendAllocWorkspace", allocate);
  provide(library, "__TVMBackendFreeWorkspace", release);
  provide(library, "__TVMBackendParallelLaunch", launch);

  int count = argc - 3;
  static DLTensor tensors[MAX_TENSORS];
  static TVMFFIAny args[MAX_TENSORS], result;
  static int64_t shapes[MAX_TENSORS][MAX_RANK], sizes[MAX_TENSORS];
  for (int i = 0; i < count; i++) {
    FILE *file = fopen(strtok(argv[3 + i], ":"), "rb");
    char *shape = strtok(0, ":");
    DLDataType type = type_named(strtok(0, ":"));
    int rank = 0;
    sizes[i] = type.bits / 8;
    for (char *dim = strtok(shape, "x"); dim; dim = strtok(0, "x"))
      sizes[i] *= shapes[i][rank++] = atoi(dim);
    tensors[i] = (DLTensor){malloc(sizes[i]), {kDLCPU, 0}, rank, type, shapes[i]};
    if (fread(tensors[i].data, 1, sizes[i], file) != sizes[i]) return 1;
    args[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
  }
  if (((TVMFFISafeCallType)dlsym(library, argv[2]))(0, args, count, &result)) return 1;
  for (int i = 0; i < count; i++) fwrite(tensors[i].data, 1, sizes[i], fopen(argv[3 + i], "wb"));
  return 0;
}
