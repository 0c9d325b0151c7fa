// Moves bytes between the ranks of a communicator, and notices ranks that have gone.

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "communicator.h"

namespace gpusim {
namespace {

struct flock lock_for(int rank, Connection connection, short type) {
  off_t byte = rank * kConnectionKinds + connection;
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1, .l_pid = 0};
}

bool set_lock(const ncclComm& comm, Connection connection, short type) {
  struct flock lock = lock_for(comm.rank, connection, type);
  return fcntl(comm.file, F_SETLK, &lock) == 0;
}

Pipe& pipe_for(ncclComm& comm, Traffic traffic, const Transfer& transfer) {
  int from = transfer.is_send ? comm.rank : transfer.peer;
  int to = transfer.is_send ? transfer.peer : comm.rank;
  return comm.pipes[(traffic * comm.size + from) * comm.size + to];
}

// Moves as much as the pipe allows. Returns whether that was anything.
bool advance(Pipe& pipe, Transfer& transfer) {
  auto& position = transfer.is_send ? pipe.written : pipe.read;
  size_t held = pipe.written - pipe.read, at = position % kPipeBytes;
  size_t available = transfer.is_send ? kPipeBytes - held : held;
  size_t size = std::min({transfer.left, available, kPipeBytes - at});
  if (transfer.is_send)
    memcpy(pipe.bytes + at, transfer.data, size);
  else
    memcpy(transfer.data, pipe.bytes + at, size);
  position += size;
  transfer.data += size;
  transfer.left -= size;
  return size > 0;
}

// Only a socket tells of a dead peer, and data goes through sockets only between nodes.
bool is_socket_closed(const ncclComm& comm, Traffic traffic, int peer) {
  static const bool has_remote_errors = setting("GPUSIM_REMOTE_ERRORS", "0") == "1";
  return has_remote_errors && traffic >= kCollective && !comm.is_on_this_node(peer) &&
         !is_connected(comm, peer, kToPeers);
}

}  // namespace

ncclResult_t open_pipes(ncclComm& comm) {
  std::string path = state_path("nccl-" + comm.name);
  size_t bytes = sizeof(Pipe) * kTrafficKinds * comm.size * comm.size;
  comm.file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  bool is_open = comm.file >= 0 && ftruncate(comm.file, bytes) == 0 &&
                 set_lock(comm, kToPeers, F_WRLCK) && set_lock(comm, kToProxies, F_WRLCK);
  void* mapping =
      is_open ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, comm.file, 0) : MAP_FAILED;
  if (mapping == MAP_FAILED) return fail(ncclSystemError, path + ": " + strerror(errno));
  comm.pipes = static_cast<Pipe*>(mapping);
  return ncclSuccess;
}

void close_connection(const ncclComm& comm, Connection connection) {
  set_lock(comm, connection, F_UNLCK);
}

bool is_connected(const ncclComm& comm, int peer, Connection connection) {
  struct flock lock = lock_for(peer, connection, F_WRLCK);
  return fcntl(comm.file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool wait_until(ncclComm& comm, const std::function<bool()>& is_done) {
  for (int pause = 20; !is_done(); pause = std::min(pause + pause / 4, 5000)) {
    if (comm.is_aborted || context_error(comm.device)) return false;
    usleep(pause);
  }
  return true;
}

void wait_despite_abort(const ncclComm& comm, const std::function<bool()>& is_done) {
  while (!is_done() && !context_error(comm.device)) usleep(1000);
}

bool exchange(ncclComm& comm, Traffic traffic, std::vector<Transfer> transfers) {
  auto advance_all = [&] {
    bool has_moved = false;
    std::set<std::pair<int, bool>> in_use;  // by peer, and whether for sending
    for (Transfer& transfer : transfers) {
      Pipe& pipe = pipe_for(comm, traffic, transfer);
      if (!in_use.emplace(transfer.peer, transfer.is_send).second) continue;
      // Asked first, or a peer that sends its last bytes and leaves just now would be an error.
      bool is_closed = is_socket_closed(comm, traffic, transfer.peer);
      if (advance(pipe, transfer))
        has_moved = true;
      else if (is_closed && !comm.error)
        comm.error = fail(ncclRemoteError,
                          "socketProgress: Connection closed by remote peer localhost<40000>");
    }
    return has_moved;
  };
  for (;;) {
    std::erase_if(transfers, [](Transfer& transfer) { return !transfer.left; });
    if (transfers.empty()) return true;
    if (!wait_until(comm, advance_all)) return false;
  }
}

}  // namespace gpusim
