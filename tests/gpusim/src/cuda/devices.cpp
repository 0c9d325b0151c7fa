// Devices, their contexts, and the errors that a fault gives them.

#include <dlfcn.h>

#include <utility>

#include "runtime.h"

using namespace gpusim;

namespace gpusim {

Process& process() {
  static Process& state = *new Process;
  return state;
}

cudaError_t check_device(int device) {
  if (process().pid != getpid()) return cudaErrorInitializationError;  // forked after it began
  if (process().devices.empty()) return cudaErrorNoDevice;
  return size_t(device) < process().devices.size() ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t use_context() {
  TRY(check_device(current_device));
  Device& device = process().devices[current_device];
  if (double none = 0; device.context_since.compare_exchange_strong(none, now()))
    record_context(device.gpu);
  return context_error(current_device);
}

int gpu_of(int device) { return process().devices[device].gpu; }
bool has_context(int device) {
  return !check_device(device) && process().devices[device].context_since;
}

cudaError_t context_error(int ordinal) {
  Device& device = process().devices[ordinal];
  if (device.error || std::chrono::duration<double>(now() - device.checked_at) < kFaultPoll)
    return device.error;
  device.checked_at = now();
  auto fault = fault_of(device.gpu);
  device.is_stuck = fault && fault->kind == "stuck";
  if (fault && fault->kind == "lost") device.error = cudaErrorLaunchFailure;
  if (fault && fault->kind == "ecc" && fault->since >= device.context_since)
    device.error = cudaErrorECCUncorrectable;
  return device.error;
}

const char* error_text(cudaError_t error) {
  // PyTorch loads the runtime with RTLD_GLOBAL, so it is there unless the caller is not PyTorch.
  auto describe = (const char* (*)(cudaError_t))dlsym(RTLD_DEFAULT, "cudaGetErrorString");
  return describe ? describe(error) : "unknown error";
}

}  // namespace gpusim

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  TRY(check_device(0));
  return *count = process().devices.size(), cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  TRY(check_device(current_device));
  return *device = current_device, cudaSuccess;
}

// Since CUDA 12, this makes the context at once.
cudaError_t cudaSetDevice(int device) {
  TRY(check_device(device));
  current_device = device;
  if (!has_context(device)) TRY(use_context());
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  TRY(use_context());
  Lock lock(process().mutex);
  auto& streams = process().devices[current_device].streams;
  for (size_t at = 0; at < streams.size(); at++)
    TRY(wait_for_stream(lock, &streams[at], streams[at].submitted));
  return cudaSuccess;
}
}
