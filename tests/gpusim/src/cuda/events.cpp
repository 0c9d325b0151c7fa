// Events. One stands for the position in a stream at which it was last recorded.

#include <memory>

#include "runtime.h"

using namespace gpusim;

struct CUevent_st {
  cudaStream_t stream = nullptr;
  uint64_t position = 0;
  std::shared_ptr<double> time;
};

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  TRY(use_context());
  *event = new CUevent_st;
  if (!(flags & cudaEventDisableTiming)) (*event)->time = std::make_shared<double>();
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  TRY(use_context());
  Lock lock(process().mutex);
  stream = resolve(stream);
  if (auto time = event->time) TRY(submit(lock, stream, [time] { *time = now(); }));
  event->stream = stream;
  event->position = stream->submitted;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// This and cudaEventSynchronize use the event's context, and make none. PyTorch counts on that: in
// 2.6 its watchdog queries events from a thread that has never chosen a device.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  TRY(check_device(current_device));
  Lock lock(process().mutex);
  if (!event->stream) return cudaSuccess;
  TRY(context_error(event->stream->device));
  return event->stream->finished >= event->position ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(check_device(current_device));
  Lock lock(process().mutex);
  if (event->stream) TRY(wait_for_stream(lock, event->stream, event->position));
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->time || !end->time) return last_error = cudaErrorInvalidResourceHandle;
  for (cudaEvent_t event : {start, end})
    if (cudaError_t error = cudaEventQuery(event)) return error;
  return *milliseconds = (*end->time - *start->time) * 1000, cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  TRY(use_context());
  Lock lock(process().mutex);
  if (!event->stream || event->stream->finished >= event->position) return cudaSuccess;
  return submit(lock, resolve(stream), [awaited = *event] {
    Lock lock(process().mutex);
    wait_for_stream(lock, awaited.stream, awaited.position);
  });
}
}
