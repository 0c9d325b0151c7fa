// What a device says about itself.

#include <cstdio>
#include <cstring>

#include "runtime.h"

using namespace gpusim;

namespace {

cudaDeviceProp properties_of(int gpu) {
  cudaDeviceProp specs = {};
  snprintf(specs.name, sizeof specs.name, "%s", gpu_name().c_str());
  memcpy(specs.uuid.bytes, gpu_uuid_bytes(gpu).data(), sizeof specs.uuid.bytes);
  specs.pciBusID = gpu_bus(gpu);
  specs.totalGlobalMem = gpu_memory();
  // The rest is an A100's, whatever the name.
  specs.major = 8;
  specs.multiProcessorCount = 108;
  specs.warpSize = 32;
  specs.maxThreadsPerBlock = specs.maxThreadsDim[0] = specs.maxThreadsDim[1] = 1024;
  specs.maxThreadsDim[2] = 64;
  specs.maxGridSize[0] = INT32_MAX;
  specs.maxGridSize[1] = specs.maxGridSize[2] = 65535;
  specs.maxThreadsPerMultiProcessor = 2048;
  specs.maxBlocksPerMultiProcessor = 32;
  specs.regsPerBlock = specs.regsPerMultiprocessor = 65536;
  specs.sharedMemPerBlock = 48 << 10;
  specs.sharedMemPerBlockOptin = 163 << 10;
  specs.sharedMemPerMultiprocessor = 164 << 10;
  specs.l2CacheSize = 40 << 20;
  specs.unifiedAddressing = specs.concurrentKernels = specs.ECCEnabled = 1;
  return specs;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  TRY(check_device(device));
  return *properties = properties_of(gpu_of(device)), cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp specs;
  TRY(cudaGetDeviceProperties(&specs, device));
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = specs.major;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = specs.multiProcessorCount;
      break;
    case cudaDevAttrWarpSize:
      *value = specs.warpSize;
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *value = specs.maxThreadsPerBlock;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = specs.maxGridSize[0];
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = specs.sharedMemPerBlock;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = specs.sharedMemPerBlockOptin;
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = specs.sharedMemPerMultiprocessor;
      break;
    default:
      *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  TRY(check_device(device));
  snprintf(text, size, "0000:%02X:00.0", gpu_bus(gpu_of(device)));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
}
