// What collectives, sends and receives do once their stream reaches them, and how long they take.

#include <algorithm>
#include <cstring>

#include "communicator.h"

namespace gpusim {
namespace {

constexpr size_t kTimedBytes = 1 << 20;  // a smaller collective takes no extra time
constexpr int kSlowLinkFactor = 5;

// NCCL sends small messages in whole words. The pipelines of PyTorch 2.9 depend on that: they send
// an int64 and receive a float32.
constexpr size_t kWordBytes = 8;

bool is_marked_slow(const std::string& link) {
  return access(state_path("slow-link-" + link).c_str(), F_OK) == 0;
}

bool uses_slow_link(const ncclComm& comm) {
  bool spans_nodes =
      std::ranges::count(comm.members, comm.members[0].node, &Member::node) < comm.size;
  return std::ranges::any_of(comm.members, [&](const Member& member) {
    return (spans_nodes && is_marked_slow(member.group_rank)) ||
           is_marked_slow("gpu-" + std::to_string(member.gpu)) ||
           is_marked_slow("gpu-" + std::string(member.gpu_label));
  });
}

double seconds_for(const Call& call) {
  static const double healthy = std::stod(setting("GPUSIM_COLLECTIVE_MS", "0")) / 1000;
  bool has_part_per_rank =
      call.kind != kAllReduce && call.kind != kReduce && call.kind != kBroadcast;
  size_t bytes = call.bytes() * (has_part_per_rank ? call.comm->size : 1);
  if (!healthy || bytes < kTimedBytes) return 0;
  return healthy * (uses_slow_link(*call.comm) ? kSlowLinkFactor : 1);
}

// Waits until all ranks have reached a collective. Calls that do not match are undefined in NCCL,
// and here they always hang. Returns as wait_until does.
bool wait_for_matching_calls(const Call& call) {
  ncclComm& comm = *call.comm;
  std::array<size_t, 3> signature = {size_t(call.kind), call.bytes(), size_t(call.other)};
  bool all_match = std::ranges::count(share(comm, kCollective, signature), signature) == comm.size;
  return wait_until(comm, [&] { return all_match; });
}

void move_data(const Call& call) {
  ncclComm& comm = *call.comm;
  size_t bytes = call.bytes();
  auto has_data_for = [&](int from, int to) {
    if (call.kind == kBroadcast) return from == call.other;
    return call.kind == kReduce || call.kind == kGather ? to == call.other : true;
  };
  bool scatters = call.kind == kReduceScatter || call.kind == kAllToAll;
  std::vector<char> received(bytes * comm.size);
  std::vector<Transfer> transfers;
  size_t parts = 0;
  for (int peer = 0; peer < comm.size; peer++) {
    char* input = (char*)call.input + (scatters ? peer * bytes : 0);
    if (has_data_for(comm.rank, peer)) transfers.push_back({true, peer, input, bytes});
    if (has_data_for(peer, comm.rank))
      transfers.push_back({false, peer, received.data() + bytes * parts++, bytes});
  }
  if (!exchange(comm, kCollective, transfers) || !parts) return;
  if (call.kind == kAllReduce || call.kind == kReduce || call.kind == kReduceScatter)
    reduce(call.output, received.data(), call.count, parts, call.type, call.op);
  else
    memcpy(call.output, received.data(), bytes * parts);
}

void run_collective(const Call& call) {
  if (!wait_for_matching_calls(call)) return;
  double end = now() + seconds_for(call);  // the time that the data takes to move is part of it
  move_data(call);
  // In steps, so that an abort need not wait for the end.
  while (now() < end && !call.comm->is_aborted) sleep_seconds(std::min(end - now(), 0.05));
}

}  // namespace

size_t Call::bytes() const { return count * size_of(type); }

// The collectives go in order, and then all sends and receives at once.
void run_calls(const std::vector<Call>& calls) {
  std::vector<Transfer> transfers;
  char padding[kWordBytes] = {};
  for (const Call& call : calls) {
    if (call.is_collective()) {
      run_collective(call);
      continue;
    }
    bool is_send = call.kind == kSend;
    char* data = (char*)(is_send ? call.input : call.output);
    transfers.push_back({is_send, call.other, data, call.bytes()});
    transfers.push_back({is_send, call.other, padding, -call.bytes() % kWordBytes});
  }
  exchange(*calls[0].comm, kPointToPoint, transfers);
}

}  // namespace gpusim
