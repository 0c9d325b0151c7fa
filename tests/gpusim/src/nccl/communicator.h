// NCCL. The ranks of a communicator map one file, which has a pipe from each rank to each other.
// README.md gives the place in NCCL's source for each rule about what blocks.
#pragma once

#include <nccl.h>

#include <set>

#include "../cuda/runtime.h"

namespace gpusim {

constexpr size_t kPipeBytes = 256 << 10;  // a send of up to this much needs no receiver yet

// Each kind of traffic has pipes of its own, so that none is taken for another.
enum Traffic { kSetUp, kConnect, kCollective, kPointToPoint, kTrafficKinds };

struct Pipe {
  std::atomic<size_t> written, read;
  char bytes[kPipeBytes];
};

// What each rank tells the others about itself.
struct Member {
  int gpu;
  char gpu_label[272];  // the same for two ranks only if they share a machine and a GPU
  char group_rank[16];
  size_t node;  // a hash, the same for all ranks of a node
};

// A rank holds a lock on one byte of the file for each of these. The kernel releases the locks of
// a process that dies, as it would close its sockets.
enum Connection {
  kToPeers,    // until the communicator is destroyed or aborted
  kToProxies,  // to the helper threads of the node's other ranks, which NCCL calls proxies
  kConnectionKinds
};

}  // namespace gpusim

// What an ncclComm_t points to. It is never freed, since another thread may be aborting it.
struct ncclComm {
  std::string name;
  int rank, size, device;
  int file = -1;
  gpusim::Pipe* pipes = nullptr;
  std::vector<gpusim::Member> members = {};
  bool is_ring_connected = false;
  std::set<std::pair<int, bool>> connected_peers = {};  // by peer, and whether for sending
  int splits = 0;
  std::atomic<uint64_t> launched = 0, finished = 0;  // counts of batches of calls
  std::atomic<bool> is_aborted = false, is_closed = false;
  std::atomic<ncclResult_t> error = ncclSuccess;

  bool is_on_this_node(int peer) const { return members[peer].node == members[rank].node; }
};

namespace gpusim {

// ---- transport.cpp ----

struct Transfer {
  bool is_send;
  int peer;
  char* data;
  size_t left;
};

// Maps the communicator's file, and opens this rank's connections.
ncclResult_t open_pipes(ncclComm& comm);
void close_connection(const ncclComm& comm, Connection connection);
bool is_connected(const ncclComm& comm, int peer, Connection connection);

// Polls, more slowly as time goes by. Returns false if an abort or a GPU fault ended the wait.
bool wait_until(ncclComm& comm, const std::function<bool()>& is_done);

// The same, but only a GPU fault ends the wait early.
void wait_despite_abort(const ncclComm& comm, const std::function<bool()>& is_done);

// Makes all the transfers side by side, but those of one pipe in order. Returns as wait_until does.
bool exchange(ncclComm& comm, Traffic traffic, std::vector<Transfer> transfers);

// Gives every rank's `own` to every rank. Empty if an abort or a GPU fault ended the wait.
template <typename T>
std::vector<T> share(ncclComm& comm, Traffic traffic, T own) {
  std::vector<T> all(comm.size);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm.size; peer++) {
    transfers.push_back({true, peer, reinterpret_cast<char*>(&own), sizeof own});
    transfers.push_back({false, peer, reinterpret_cast<char*>(&all[peer]), sizeof own});
  }
  return exchange(comm, traffic, transfers) ? all : std::vector<T>();
}

// ---- operations.cpp ----

enum Kind {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kGather,
  kAllToAll,
  kSend,
  kRecv
};

struct Call {
  Kind kind;
  const void* input;
  void* output;
  size_t count;  // of the elements that pass from one rank to one other
  ncclDataType_t type;
  int other;  // the root or the peer, if there is one
  ncclRedOp_t op;
  ncclComm_t comm;
  cudaStream_t stream;

  size_t bytes() const;
  bool is_collective() const { return kind != kSend && kind != kRecv; }
};

// Carries out calls of one communicator. It runs on their stream, and holds that up.
void run_calls(const std::vector<Call>& calls);

// ---- groups.cpp ----

// Launches the call, at once or when the thread's group ends.
ncclResult_t add_call(const Call& call);

// Runs `work`, at once or when the thread's group ends.
void run_after_group(Work work);

// Blocks until all ranks have called it. Returns as wait_until does.
bool connect_ring(ncclComm& comm);

// ---- reductions.cpp ----

size_t size_of(ncclDataType_t type);
void reduce(void* result, const void* parts, size_t count, int ranks, ncclDataType_t type,
            ncclRedOp_t op);

// ---- messages.cpp ----

// Returns `result`, and keeps the message for ncclGetLastError.
ncclResult_t fail(ncclResult_t result, const std::string& message);
ncclResult_t fail_with_cuda_error(cudaError_t error);

// The failure of a call whose wait was ended by an abort or a GPU fault.
ncclResult_t fail_interrupted(const ncclComm& comm);

// What NCCL prints with NCCL_DEBUG=INFO. `index` is 0 for collectives, 1 for sends and receives.
void log_network();
void log_connection(const ncclComm& comm, int peer, bool is_send, int index);

}  // namespace gpusim
