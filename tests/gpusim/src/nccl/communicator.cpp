// Making, splitting and ending communicators.

#include "communicator.h"

#include <algorithm>
#include <cstring>
#include <random>

using namespace gpusim;

namespace {

// The releases in which NCCL changed.
constexpr bool kCanConnectOnFirstUse = NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0);
constexpr bool kFinalizeLeavesProxies = NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0);
constexpr bool kAbortWaitsForNode = NCCL_VERSION_CODE < NCCL_VERSION(2, 23, 0);
constexpr bool kAbortCanBeGrouped = NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 6);
constexpr bool kAllRanksReportSharedGpu = NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 7);

Member describe_this_rank(int device) {
  Member member = {};
  std::string group_rank = setting("GROUP_RANK", "");
  member.gpu = gpu_of(device);
  gpu_label(member.gpu).copy(member.gpu_label, sizeof member.gpu_label - 1);
  group_rank.copy(member.group_rank, sizeof member.group_rank - 1);
  member.node = std::hash<std::string>()(machine_name() + "/" + setting("NCCL_HOSTID", group_rank));
  return member;
}

std::optional<int> rank_on_same_gpu(const ncclComm& comm, int rank) {
  for (int peer = 0; peer < comm.size; peer++)
    if (peer != rank && !strcmp(comm.members[peer].gpu_label, comm.members[rank].gpu_label))
      return peer;
  return std::nullopt;
}

ncclResult_t check_gpus_differ(const ncclComm& comm) {
  if (kAllRanksReportSharedGpu) {
    for (int rank = 0; rank < comm.size; rank++)
      if (rank_on_same_gpu(comm, rank))
        return fail(ncclInvalidUsage,
                    "Multiple Ranks are using the same GPU/Partition. Set "
                    "NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.");
  } else if (auto peer = rank_on_same_gpu(comm, comm.rank)) {
    char message[128];
    snprintf(message, sizeof message,
             "Duplicate GPU detected : rank %d and rank %d both on CUDA device %x", comm.rank,
             *peer, gpu_bus(comm.members[comm.rank].gpu) << 12);
    return fail(ncclInvalidUsage, message);
  }
  return ncclSuccess;
}

bool connects_on_first_use() {
  return kCanConnectOnFirstUse && setting("NCCL_RUNTIME_CONNECT", "1") != "0" &&
         setting("NCCL_CUMEM_ENABLE", "1") != "0";
}

// Blocks until all ranks have come, with no time limit.
ncclResult_t create(ncclComm_t* result, const std::string& name, int size, int rank) {
  if (rank < 0 || rank >= size) return fail(ncclInvalidArgument, "Invalid rank requested");
  if (cudaError_t error = use_context()) return fail_with_cuda_error(error);
  auto& comm = *new ncclComm{name, rank, size, current_device};
  if (ncclResult_t error = open_pipes(comm)) return error;
  log_network();
  comm.members = share(comm, kSetUp, describe_this_rank(comm.device));
  if (comm.members.empty()) return fail_interrupted(comm);
  unlink(state_path("nccl-" + name).c_str());
  if (ncclResult_t error = check_gpus_differ(comm)) return close(comm.file), error;
  // NCCL exchanges a second round, for which a rank that has failed that check does not stay.
  if (share(comm, kSetUp, char()).empty()) return fail_interrupted(comm);
  if (!connects_on_first_use() && !connect_ring(comm)) return fail_interrupted(comm);
  return *result = &comm, ncclSuccess;
}

void wait_for_own_operations(const ncclComm& comm) {
  wait_despite_abort(comm, [&] { return comm.finished == comm.launched; });
}

// A rank's proxy ends only when the node's other ranks have left it. Whether they use it at all
// depends on the hardware, so a test can have either.
bool is_proxy_in_use(const ncclComm& comm) {
  if (setting("GPUSIM_SHARED_PROXIES", "1") == "0") return false;
  for (int peer = 0; peer < comm.size; peer++)
    if (comm.is_on_this_node(peer) && is_connected(comm, peer, kToProxies)) return true;
  return false;
}

void close_communicator(ncclComm& comm) {
  if (comm.is_closed) return;
  wait_for_own_operations(comm);
  close_connection(comm, kToProxies);
  wait_despite_abort(
      comm, [&] { return (comm.is_aborted && !kAbortWaitsForNode) || !is_proxy_in_use(comm); });
  if (!comm.is_closed.exchange(true)) close(comm.file);
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return create(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return create(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t*) {
  return create(comm, ids[0].internal, size, rank);
}

// Blocks until all of the parent's ranks have come, even those that join no new communicator.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  struct Request {
    int color, key, rank;
    auto operator<=>(const Request&) const = default;
  } own = {color, key, parent->rank};
  auto requests = share(*parent, kSetUp, own);
  if (requests.empty()) return fail_interrupted(*parent);
  auto name = parent->name + "." + std::to_string(parent->splits++) + "." + std::to_string(color);
  if (color == NCCL_SPLIT_NOCOLOR) return *comm = nullptr, ncclSuccess;
  std::erase_if(requests, [&](Request& request) { return request.color != color; });
  int rank = std::ranges::count_if(requests, [&](Request& request) { return request < own; });
  return create(comm, name, requests.size(), rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  run_after_group([comm] {
    wait_for_own_operations(*comm);
    if (kFinalizeLeavesProxies && !comm->is_closed) close_connection(*comm, kToProxies);
  });
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm) run_after_group([comm] { close_communicator(*comm); });
  return ncclSuccess;
}

// Operations that wait give up, and their streams go on.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->is_aborted = true;
  if (kAbortCanBeGrouped) return ncclCommDestroy(comm);
  return close_communicator(*comm), ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return *error = comm->error, ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = comm->rank, ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t, void* data, size_t, void** handle) {
  return *handle = data, ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
}
