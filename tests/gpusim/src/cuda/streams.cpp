// Streams. Each is a thread with a queue. All are non-blocking, like PyTorch's, and none is ever
// being captured into a graph.

#include <signal.h>

#include <thread>
#include <utility>

#include "runtime.h"

using namespace gpusim;

namespace {

constexpr size_t kQueueDepth = 1024;  // a launch blocks once this much work is waiting

void run_stream(cudaStream_t stream) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (Lock lock(process().mutex);;) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    auto work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    while (!context_error(stream->device) && process().devices[stream->device].is_stuck)
      std::this_thread::sleep_for(kFaultPoll);
    if (work) work();
    work = nullptr;
    lock.lock();
    stream->finished++;
    process().progress.notify_all();
  }
}

}  // namespace

namespace gpusim {

cudaStream_t resolve(cudaStream_t stream) {
  bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? &process().devices[current_device].streams[0] : stream;
}

cudaError_t wait_for_stream(Lock& lock, cudaStream_t stream, uint64_t position) {
  while (stream->finished < position && !context_error(stream->device))
    process().progress.wait_for(lock, kFaultPoll);
  return context_error(stream->device);
}

cudaError_t submit(Lock& lock, cudaStream_t stream, Work work) {
  if (stream->submitted - stream->finished >= kQueueDepth)
    TRY(wait_for_stream(lock, stream, stream->submitted - kQueueDepth + 1));
  bool is_idle = stream->submitted == stream->finished;
  if (!work && is_idle && !process().devices[stream->device].is_stuck) return cudaSuccess;
  if (!std::exchange(stream->has_thread, true)) std::thread(run_stream, stream).detach();
  stream->queue.push_back(std::move(work));
  stream->submitted++;
  stream->has_work.notify_one();
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, Work work) {
  TRY(use_context());
  Lock lock(process().mutex);
  return submit(lock, resolve(stream), std::move(work));
}

}  // namespace gpusim

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  TRY(use_context());
  Lock lock(process().mutex);
  *stream = &process().devices[current_device].streams.emplace_back(current_device, priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  TRY(use_context());
  return *priority = resolve(stream)->priority, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  TRY(use_context());
  Lock lock(process().mutex);
  TRY(wait_for_stream(lock, resolve(stream), resolve(stream)->submitted));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  TRY(use_context());
  Lock lock(process().mutex);
  return resolve(stream)->finished == resolve(stream)->submitted ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode own = cudaStreamCaptureModeGlobal;
  return std::swap(own, *mode), cudaSuccess;
}
}
