// The part of CUDA's runtime API that the generated host code calls.
#pragma once

#include <stdio.h>
#include <string.h>

#include <utility>

#include "cuda.h"
#include "device_functions.h"
#include "emulator.h"
#include "ptx.h"

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoDevice = 100,
  cudaErrorLaunchFailure = 719,
  cudaErrorNotSupported = 801,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDefault };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaEvent_t = void*;
using cudaStream_t = struct CUstream_st*;

enum { cudaEnableDefault };
enum cudaDriverEntryPointQueryResult {
  cudaDriverEntryPointSuccess,
  cudaDriverEntryPointSymbolNotFound,
};

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 6 };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct cudaDeviceProp {
  char name[256];
  int major, minor;
};

namespace emulator {

// Defined with each program, since the runtime serves every architecture.
[[gnu::visibility("hidden")]] extern const Device device;

// How much dynamic shared memory each kernel of this program has asked for.
struct OptIn {
  void (*kernel)();
  size_t bytes;
  int device_number;
  OptIn* next;
};
static int current_number;
static OptIn* opt_ins;

static inline size_t shared_limit(void (*kernel)(), size_t dynamic_bytes) {
  for (OptIn* entry = opt_ins; entry; entry = entry->next) {
    if (entry->device_number != current_number) continue;
    if (entry->kernel == kernel && dynamic_bytes <= entry->bytes) return device.max_shared_bytes;
  }
  return 48 * 1024;
}

// The arguments lie in host memory, which a checked access would refuse.
template <typename... Parameters>
struct Invoker {
  template <size_t... I>
  [[gnu::no_sanitize("thread")]] static void call(const Launch& launch, std::index_sequence<I...>) {
    auto kernel = reinterpret_cast<void (*)(Parameters...)>(launch.kernel);
    kernel(*static_cast<Parameters*>(launch.arguments[I])...);
  }
  static void run_thread(const Launch& launch) {
    call(launch, std::index_sequence_for<Parameters...>());
  }
};

}  // namespace emulator

static inline const char* cudaGetErrorName(cudaError_t status) {
  switch (status) {
    case cudaErrorLaunchFailure: return emulator::fault_kind();
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorNotSupported: return "cudaErrorNotSupported";
    default: return "cudaErrorInvalidValue";
  }
}

static inline const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorLaunchFailure: return emulator::fault_reason();
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNotSupported: return "the emulator checks results and cannot time them";
    default: return "invalid argument";
  }
}

static inline cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

// Any number serves, and all share one memory.
static inline cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_number;
  return cudaSuccess;
}

static inline cudaError_t cudaSetDevice(int device) {
  emulator::current_number = device;
  return cudaSuccess;
}

static inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {"metasched emulator", emulator::device.major, emulator::device.minor};
  return cudaSuccess;
}

static inline cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = emulator::allocate(bytes);
  return *address ? cudaSuccess : cudaErrorMemoryAllocation;
}

static inline cudaError_t cudaFree(void* address) {
  return emulator::release(address) ? cudaSuccess : cudaErrorInvalidValue;
}

static inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes,
                                     cudaMemcpyKind kind) {
  const void* on_device = kind == cudaMemcpyHostToDevice ? to : from;
  if (!emulator::is_allocated(on_device, bytes)) return cudaErrorInvalidValue;
  memcpy(to, from, bytes);
  return cudaSuccess;
}

// Asking for more than the device has is reported by the launch, which knows the static size too.
template <typename Kernel>
static cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  auto* entry = static_cast<emulator::OptIn*>(malloc(sizeof(emulator::OptIn)));
  if (!entry) return cudaErrorMemoryAllocation;
  *entry = {reinterpret_cast<void (*)()>(kernel), size_t(bytes), emulator::current_number,
            emulator::opt_ins};
  emulator::opt_ins = entry;
  return cudaSuccess;
}

#include "cuda_graphs.h"

static inline cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned /* version */, unsigned long long /* flags */,
    cudaDriverEntryPointQueryResult* result = nullptr) {
  bool is_known = strcmp(name, "cuTensorMapEncodeTiled") == 0;
  *function = is_known ? reinterpret_cast<void*>(cuTensorMapEncodeTiled) : nullptr;
  if (result) *result = is_known ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Nothing is ever under way, so there is nothing to wait for. A capture forbids it all the same.
static inline cudaError_t cudaDeviceSynchronize() {
  return emulator::capture ? cudaErrorInvalidValue : cudaSuccess;
}

enum { cudaEventDisableTiming };
static inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return cudaSuccess; }
static inline cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
static inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
static inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) {
  return cudaSuccess;
}
