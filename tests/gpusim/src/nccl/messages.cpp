// What NCCL says: its last error, and with NCCL_DEBUG=INFO its choice of transport. The version and
// the texts of error codes come from NVIDIA's own library.

#include <strings.h>

#include <cstdio>
#include <cstring>

#include "communicator.h"

namespace gpusim {
namespace {

// Never freed, so that it outlives the threads that report it.
std::atomic<const char*> last_message = "";

std::string network() { return setting("GPUSIM_NETWORK", "Socket"); }

std::string host_name() {
  char name[256] = "";
  gethostname(name, sizeof name - 1);
  return std::string(name, strcspn(name, "."));
}

std::string expand_file_name(const std::string& pattern) {
  std::string name;
  for (size_t at = 0; at < pattern.size(); at++) {
    std::string next = pattern.substr(at, 2);
    if (next == "%h")
      name += host_name(), at++;
    else if (next == "%p")
      name += std::to_string(getpid()), at++;
    else
      name += pattern[at], at += next == "%%";
  }
  return name;
}

// Null unless lines of the level INFO are wanted.
FILE* open_log() {
  std::string level = setting("NCCL_DEBUG", "");
  if (strcasecmp(level.c_str(), "INFO") && strcasecmp(level.c_str(), "TRACE")) return nullptr;
  FILE* file = fopen(expand_file_name(setting("NCCL_DEBUG_FILE", "")).c_str(), "we");
  return file ? file : stdout;
}

void log_info(const std::string& text) {
  static FILE* log = open_log();
  if (!log) return;
  fprintf(log, "%s:%d:%d [%d] NCCL INFO %s\n", host_name().c_str(), getpid(), gettid(),
          current_device, text.c_str());
  fflush(log);
}

}  // namespace

ncclResult_t fail(ncclResult_t result, const std::string& message) {
  last_message = strdup(message.c_str());
  return result;
}

ncclResult_t fail_with_cuda_error(cudaError_t error) {
  return fail(ncclUnhandledCudaError, std::string("Cuda failure '") + error_text(error) + "'");
}

ncclResult_t fail_interrupted(const ncclComm& comm) {
  cudaError_t error = context_error(comm.device);
  return error ? fail_with_cuda_error(error) : ncclInternalError;
}

void log_network() { log_info("Using network " + network()); }

void log_connection(const ncclComm& comm, int peer, bool is_send, int index) {
  bool is_local = comm.is_on_this_node(peer);
  if (peer == comm.rank || (is_local && !is_send)) return;  // within a node only the sender tells
  auto name = [&](int rank) {
    return std::to_string(rank) + "[" + std::to_string(comm.members[rank].gpu) + "]";
  };
  std::string ends = name(is_send ? comm.rank : peer) + " -> " + name(is_send ? peer : comm.rank);
  std::string direction = is_send ? "[send]" : "[receive]";
  std::string route = is_local ? "via P2P/CUMEM" : direction + " via NET/" + network() + "/0";
  log_info("Channel 00/" + std::to_string(index) + " : " + ends + " " + route);
}

}  // namespace gpusim

extern "C" const char* ncclGetLastError(ncclComm_t) { return gpusim::last_message; }
