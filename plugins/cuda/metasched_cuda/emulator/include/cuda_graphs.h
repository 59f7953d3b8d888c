// Streams, launches and graphs, for cuda_runtime.h. Work that is not captured is done at once, so
// a fault comes back from the call that caused it.
#pragma once

#define CUDART_VERSION 13000

namespace emulator {

constexpr int kMostArguments = 64;

// A launch with a copy of its arguments, or else a copy of memory.
struct Node {
  Launch launch;
  int count;
  size_t sizes[kMostArguments];
  struct { alignas(128) char bytes[128]; } values[kMostArguments];
  void* to;
  const void* from;
  size_t copied;
  Node* next;

  void take(void** arguments) {
    for (int i = 0; i < count; ++i) memcpy(values[i].bytes, arguments[i], sizes[i]);
  }

  cudaError_t run() {
    if (!launch.kernel) {
      if (!is_allocated(to, copied) || !is_allocated(from, copied)) return cudaErrorInvalidValue;
      memcpy(to, from, copied);
      return cudaSuccess;
    }
    void* arguments[kMostArguments];
    for (int i = 0; i < count; ++i) arguments[i] = values[i].bytes;
    launch.arguments = arguments;
    launch.max_shared_bytes = shared_limit(launch.kernel, launch.dynamic_shared_bytes);
    return emulator::launch(launch) ? cudaSuccess : cudaErrorLaunchFailure;
  }
};

struct Graph {
  cudaStream_t stream;
  Node *first, *last;
};

static Graph* capture;

static inline cudaError_t submit(Node& node, cudaStream_t stream) {
  if (!capture || capture->stream != stream) return node.run();
  Node* kept = static_cast<Node*>(memcpy(aligned_alloc(alignof(Node), sizeof node), &node, sizeof node));
  (capture->last ? capture->last->next : capture->first) = kept;
  capture->last = kept;
  return cudaSuccess;
}

}  // namespace emulator

using cudaGraphNode_t = emulator::Node*;
using cudaGraph_t = emulator::Graph*;
using cudaGraphExec_t = emulator::Graph*;  // It has its graph's nodes, and not copies of them.
struct cudaGraphEdgeData;
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum { cudaStreamNonBlocking, cudaStreamCaptureModeRelaxed };

struct cudaKernelNodeParams {
  void* func;
  dim3 gridDim, blockDim;
  unsigned sharedMemBytes;
  void** kernelParams;
};

template <typename... Parameters, typename... Values>
static cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                                      void (*kernel)(Parameters...), Values&&... values) {
  static_assert(sizeof...(Parameters) <= emulator::kMostArguments);
  emulator::Node node = {{&emulator::device, config->gridDim, config->blockDim,
                          config->dynamicSmemBytes, 0, emulator::Invoker<Parameters...>::run_thread,
                          reinterpret_cast<void (*)()>(kernel)},
                         sizeof...(Parameters), {sizeof(Parameters)...}};
  [&](Parameters... converted) {
    void* arguments[] = {&converted..., nullptr};
    node.take(arguments);
  }(std::forward<Values>(values)...);
  return emulator::submit(node, config->stream);
}

static inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                          cudaStream_t stream) {
  emulator::Node node = {};
  node.to = to, node.from = from, node.copied = bytes;
  return emulator::submit(node, stream);
}

static inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = static_cast<cudaStream_t>(malloc(1));
  return cudaSuccess;
}

static inline cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  free(stream);
  return cudaSuccess;
}

static inline cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
  if (emulator::capture) return cudaErrorInvalidValue;
  emulator::capture = static_cast<emulator::Graph*>(calloc(1, sizeof(emulator::Graph)));
  emulator::capture->stream = stream;
  return cudaSuccess;
}

static inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* is) {
  *is = cudaStreamCaptureStatus(emulator::capture && emulator::capture->stream == stream);
  return cudaSuccess;
}

static inline cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, void*, cudaGraph_t*,
    const cudaGraphNode_t** last, const cudaGraphEdgeData**, size_t* count) {
  *last = &emulator::capture->last, *count = **last != nullptr;
  return cudaStreamIsCapturing(stream, status);
}

static inline cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = std::exchange(emulator::capture, nullptr);
  return cudaSuccess;
}

static inline cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                                        unsigned long long) {
  *ready = graph;
  return cudaSuccess;
}

static inline cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t, cudaGraphNode_t node,
                                                           const cudaKernelNodeParams* changed) {
  if (changed->func != reinterpret_cast<void*>(node->launch.kernel)) return cudaErrorInvalidValue;
  node->launch.grid = changed->gridDim, node->launch.block = changed->blockDim;
  node->launch.dynamic_shared_bytes = changed->sharedMemBytes;
  node->take(changed->kernelParams);
  return cudaSuccess;
}

static inline cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t) {
  for (emulator::Node* node = ready->first; node; node = node->next) {
    if (cudaError_t status = node->run()) return status;
  }
  return cudaSuccess;
}

static inline cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

static inline cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  while (graph->first) free(std::exchange(graph->first, graph->first->next));
  free(graph);
  return cudaSuccess;
}
