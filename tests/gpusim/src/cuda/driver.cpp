// The few calls of the driver API that PyTorch needs, in terms of the runtime. The two share their
// error numbers. A context's handle is its device's ordinal plus one.

#include <dlfcn.h>

#include "runtime.h"

using namespace gpusim;

static int not_supported() { return cudaErrorNotSupported; }

extern "C" {

int cuInit(unsigned) {
  int count;
  return cudaGetDeviceCount(&count);
}

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, cudaSuccess; }

int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

int cuGetErrorString(cudaError_t error, const char** text) {
  return *text = error_text(error), cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = has_context(device), cudaSuccess;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  return *context = device + 1, cudaSetDevice(device);
}

int cuCtxGetCurrent(intptr_t* context) {
  return *context = has_context(current_device) ? current_device + 1 : 0, cudaSuccess;
}

int cuCtxSetCurrent(intptr_t context) { return context ? cudaSetDevice(context - 1) : cudaSuccess; }

// PyTorch insists on finding every call that it may need, so one that is missing fails when made.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* own = dlsym(RTLD_DEFAULT, name);
  *function = own ? own : reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}
#endif

int cuLogsRegisterCallback() { return cudaSuccess; }
int cuLogsUnregisterCallback() { return cudaSuccess; }
}
