// Takes calls from the calling thread to their streams: at once, or together when a group ends.

#include <utility>

#include "communicator.h"

using namespace gpusim;

namespace {

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;
thread_local std::vector<Work> work_after_group;

// NCCL connects ranks on first use, and that holds up the calling thread, not only the stream.
bool connect(ncclComm& comm, const std::vector<Call>& calls) {
  std::vector<Transfer> handshakes;
  char byte = 0;
  for (const Call& call : calls) {
    if (call.is_collective()) {
      if (!comm.is_ring_connected && !connect_ring(comm)) return false;
    } else if (comm.connected_peers.emplace(call.other, call.kind == kSend).second) {
      log_connection(comm, call.other, call.kind == kSend, 1);
      handshakes.push_back({true, call.other, &byte, 1});
      handshakes.push_back({false, call.other, &byte, 1});
    }
  }
  return exchange(comm, kConnect, handshakes);
}

// A communicator's calls run in the order in which they were made, even on different streams.
cudaError_t launch(ncclComm& comm, cudaStream_t stream, const std::vector<Call>& calls) {
  cudaError_t error = enqueue(stream, [&comm, calls, earlier = comm.launched++] {
    wait_despite_abort(comm, [&] { return comm.finished >= earlier; });
    if (!context_error(comm.device)) run_calls(calls);
    comm.finished++;
  });
  if (error) comm.finished++;
  return error;
}

ncclResult_t launch_grouped_calls() {
  std::map<std::pair<ncclComm_t, cudaStream_t>, std::vector<Call>> batches;
  for (const Call& call : std::exchange(grouped_calls, {}))
    batches[{call.comm, call.stream}].push_back(call);
  for (auto& [key, calls] : batches) {
    auto [comm, stream] = key;
    if (comm->is_aborted || comm->is_closed)
      return fail(ncclInvalidArgument, "the communicator was destroyed or aborted");
    if (!connect(*comm, calls)) return fail_interrupted(*comm);
    if (cudaError_t error = launch(*comm, stream, calls)) return fail_with_cuda_error(error);
  }
  return ncclSuccess;
}

}  // namespace

namespace gpusim {

bool connect_ring(ncclComm& comm) {
  log_connection(comm, (comm.rank + comm.size - 1) % comm.size, false, 0);
  log_connection(comm, (comm.rank + 1) % comm.size, true, 0);
  return comm.is_ring_connected = !share(comm, kSetUp, char()).empty();
}

ncclResult_t add_call(const Call& call) {
  if (call.other < 0 || call.other >= call.comm->size)
    return fail(ncclInvalidArgument, "invalid root");
  grouped_calls.push_back(call);
  return group_depth ? ncclSuccess : launch_grouped_calls();
}

void run_after_group(Work work) { group_depth ? work_after_group.push_back(work) : work(); }

}  // namespace gpusim

extern "C" {

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (!group_depth) return fail(ncclInvalidUsage, "ncclGroupEnd: not in a group call.");
  if (--group_depth) return ncclSuccess;
  ncclResult_t result = launch_grouped_calls();
  for (Work& work : std::exchange(work_after_group, {})) work();
  return result;
}
}
