// cuBLAS computes nothing, but a matrix multiplication can take time on its stream.

#include "runtime.h"

using namespace gpusim;

namespace {

constexpr int kSlowGpuFactor = 4;
enum { kCublasOk = 0, kCublasExecutionFailed = 13 };

struct Handle {
  cudaStream_t stream = nullptr;
};

int multiply_on(cudaStream_t stream) {
  static const double healthy = std::stod(setting("GPUSIM_MATMUL_MS", "0")) / 1000;
  if (!healthy) return kCublasOk;
  int gpu = gpu_of(current_device);
  auto take_time = [gpu] {
    sleep_seconds(healthy * (has_fault(gpu, "slow") ? kSlowGpuFactor : 1));
  };
  return enqueue(stream, take_time) ? kCublasExecutionFailed : kCublasOk;
}

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) { return *handle = new Handle, kCublasOk; }
int cublasDestroy_v2(Handle* handle) { return delete handle, kCublasOk; }

int cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  return handle->stream = stream, kCublasOk;
}

int cublasGetStream_v2(Handle* handle, cudaStream_t* stream) {
  return *stream = handle->stream, kCublasOk;
}

// fallbacks.c sends every call with "gemm" in its name here.
int gpusim_multiply(Handle* handle) { return multiply_on(handle->stream); }

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, cudaStream_t stream) {
  return multiply_on(stream);
}

// PyTorch gives up unless it is offered an algorithm.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, kCublasOk;
}
}
