// NVML, as far as PyTorch uses it. It ignores CUDA_VISIBLE_DEVICES and does not start CUDA.
// A handle is the GPU's index plus one.

#include <cuda_runtime_api.h>

#include <cstdio>

#include "machine.h"

using namespace gpusim;

enum { kNvmlOk = 0, kNvmlInvalidArgument = 2, kNvmlNotSupported = 3, kNvmlGpuIsLost = 15 };

extern "C" {

int nvmlInit() { return kNvmlOk; }
int nvmlInit_v2() { return kNvmlOk; }
int nvmlShutdown() { return kNvmlOk; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = gpu_count(), kNvmlOk; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = CUDART_VERSION, kNvmlOk; }

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, intptr_t* handle) {
  if (gpu >= unsigned(gpu_count())) return kNvmlInvalidArgument;
  *handle = gpu + 1;
  return has_fault(gpu, "lost") ? kNvmlGpuIsLost : kNvmlOk;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, intptr_t* handle) {
  unsigned bus;
  if (sscanf(id, "%*x:%x", &bus) != 1) return kNvmlInvalidArgument;
  return nvmlDeviceGetHandleByIndex_v2(bus - gpu_bus(0), handle);
}

int nvmlDeviceGetUUID(intptr_t handle, char* text, unsigned size) {
  snprintf(text, size, "%s", gpu_uuid(handle - 1).c_str());
  return kNvmlOk;
}

int nvmlDeviceGetComputeRunningProcesses(intptr_t, unsigned* count) { return *count = 0, kNvmlOk; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }
}
