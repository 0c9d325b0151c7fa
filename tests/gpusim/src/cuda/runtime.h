// This process's CUDA state. A "device" is CUDA's ordinal, which CUDA_VISIBLE_DEVICES maps to a
// GPU. Nothing here is destroyed at exit, since other threads may still be using it.
#pragma once

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "../machine.h"

// Returns the error of a call that fails, and keeps it for cudaGetLastError.
#define TRY(call) \
  if (cudaError_t error = (call)) return gpusim::last_error = error

// What a cudaStream_t points to.
struct CUstream_st {
  int device;
  int priority = 0;
  std::deque<std::function<void()>> queue = {};
  uint64_t submitted = 0, finished = 0;
  bool has_thread = false;
  std::condition_variable has_work = {};
};

namespace gpusim {

using Work = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;

constexpr std::chrono::milliseconds kFaultPoll(50);  // how often a GPU's fault file is read

struct Device {
  int gpu;
  std::atomic<double> context_since = 0, checked_at = 0;
  std::atomic<cudaError_t> error = cudaSuccess;
  std::atomic<bool> is_stuck = false;
  std::deque<CUstream_st> streams = {};  // the first is the default stream
  size_t used = 0;
};

struct Allocation {
  size_t size;
  int device;
};

struct Process {
  pid_t pid = getpid();
  std::deque<Device> devices;
  std::map<const char*, Allocation> allocations;
  std::mutex mutex;                  // guards streams, events and allocations
  std::condition_variable progress;  // some stream has finished something

  Process() {
    for (int gpu : visible_gpus()) {
      int ordinal = devices.size();
      devices.emplace_back(gpu).streams.emplace_back(ordinal);
    }
  }
};

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;

// ---- devices.cpp ----

// The first call starts CUDA: CUDA_VISIBLE_DEVICES is read then and never again.
Process& process();

cudaError_t check_device(int device);
int gpu_of(int device);
bool has_context(int device);

// Most calls begin with this. It makes a context on the thread's device, if there is none yet.
cudaError_t use_context();

// The error that has made this device's context unusable, if any.
cudaError_t context_error(int device);

// The text that NVIDIA's runtime has for an error.
const char* error_text(cudaError_t error);

// ---- streams.cpp ----

// The stream itself, or for a special handle the current device's default stream.
cudaStream_t resolve(cudaStream_t stream);

// Runs `work` once the stream has done all that came before. Blocks only if its queue is full.
cudaError_t enqueue(cudaStream_t stream, Work work);

// The same, for a caller that holds the process's lock and has resolved the stream.
cudaError_t submit(Lock& lock, cudaStream_t stream, Work work);

// Waits until the stream has finished that many pieces of work, or its GPU has failed. It waits in
// C, where no Python signal handler can run.
cudaError_t wait_for_stream(Lock& lock, cudaStream_t stream, uint64_t position);

// ---- kernels.cpp ----

void register_kernel(const void* kernel, const char* mangled_name);

// What a launch with these arguments does, which for most kernels is nothing.
Work kernel_work(const void* kernel, dim3 grid, void** arguments);

}  // namespace gpusim
