"""From the test job's last status and its measurements to findings. It does no I/O."""

import collections
import re
from collections.abc import Iterator

from rankwise.protocol.messages import Phase
from rankwise.protocol.verdict import Cause
from rankwise.text import enumerate_as, name_nodes
from rankwise_cli.doctor import speed
from rankwise_cli.doctor.benchmark.records import Network
from rankwise_cli.doctor.findings import Finding, Severity
from rankwise_cli.doctor.job import real_failure, staged_crash
from rankwise_cli.doctor.observations import Observations
from rankwise_cli.views.why import advice_for
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Failure
from rankwise_operator.decide.status import STALLED, is_true

_CHECK_NETWORK = (
    "check that no NetworkPolicy or firewall blocks traffic among the job's pods, the "
    "NCCL_SOCKET_IFNAME and RDMA settings, and `dmesg` for Xid errors on any machine named"
)
# For errors that mean more here than a verdict's own hint can know. The first match counts.
_REMEDY_BY_MESSAGE = {
    "No module named 'torch": (
        "the job's python3 has no PyTorch; use an image with PyTorch 2.6 or newer, or add "
        "--prepare 'pip install torch'"
    ),
    "built without CUDA": "use an image with a CUDA build of PyTorch, or leave out --gpus",
    "driver on your system is too old|driver version is insufficient": (
        "update the machine's driver, or use an image that is built for an older CUDA"
    ),
    "no NVIDIA driver|No CUDA GPUs are available": (
        "the pod sees no GPU; check the machine's driver, and that the pod runs under the NVIDIA "
        "container runtime, which may take a runtimeClassName in the profile"
    ),
    "no kernel image is available": "use an image whose PyTorch is built for this GPU model",
}
_REMEDY_BY_CAUSE: dict[str, str] = {
    Cause.GPU_FAULT: (
        "look for Xid errors in that machine's `dmesg`, and keep jobs off it with `kubectl cordon`"
    ),
    Cause.GPU_OUT_OF_MEMORY: "look for another process on that GPU, or lower --buffer-mib",
    Cause.HOST_OUT_OF_MEMORY: "raise --memory",
    Cause.HANG: _CHECK_NETWORK,
    Cause.DISRUPTED: "something evicted or deleted the pod; run again",
    Cause.NODE_LOST: "check that machine and its network, and run again",
}


def diagnose(job: TrainingJob, seen: Observations) -> list[Finding]:
    """The least serious come first. A job that is not over is one that the CLI gave up on."""
    findings = [
        *(Finding(Severity.WARNING, "Preflight", warning) for warning in sorted(seen.warnings)),
        *_missing_gpus(job, seen),
        *_wrong_sums(seen),
        *_socket_fallback(seen),
        *_cold_restart(job, seen),
    ]
    if failure := real_failure(job):
        findings.append(_failed(failure, seen))
    elif job.status.phase != Phase.SUCCEEDED:
        findings.append(_unfinished(job, seen))
    elif silent := _ranks_without_results(job, seen):
        message = f"the logs lack results of {enumerate_as('rank', silent)}"
        remedy = "check that the pods' logs can be read with `kubectl logs`, and run again"
        findings.append(Finding(Severity.FAULT, "MissingResults", message, remedy, silent))
    else:
        findings += speed.compare(seen)
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def _ranks_without_results(job: TrainingJob, seen: Observations) -> tuple[int, ...]:
    complete = seen.placements.keys() & seen.sums.keys() & seen.matmuls.keys()
    return tuple(rank for rank in range(job.spec.world_size) if rank not in complete)


def _failed(failure: Failure, seen: Observations) -> Finding:
    known = (
        text for error, text in _REMEDY_BY_MESSAGE.items() if re.search(error, failure.message)
    )
    remedy = next(known, None) or _REMEDY_BY_CAUSE.get(failure.cause) or failure.hint
    if not remedy and re.search("NCCL|Gloo", failure.message, re.IGNORECASE):
        remedy = _CHECK_NETWORK
    # The line of the benchmark at which it failed is of no use to the user.
    verdict = failure.model_copy(update={"location": None}).verdict()
    own = (failure.traceback or failure.last_output or "").rstrip()
    output = "\n".join(filter(None, [*seen.nccl_warnings.values(), own]))
    return Finding(
        Severity.FAULT,
        str(failure.cause),
        f"the job failed ({failure.cause}): {verdict}",
        remedy or "correct what the message names, and run again",
        ranks=() if failure.rank is None else (failure.rank,),
        nodes=() if failure.node_index is None else (failure.node_index,),
        machines=(failure.node_name,) if failure.node_name else (),
        output=output or _tail(seen),
    )


def _unfinished(job: TrainingJob, seen: Observations) -> Finding:
    status = job.status
    if not status.message:
        remedy = "`rankwise doctor --cluster` checks the operator"
        return Finding(Severity.FAULT, "NoOperator", "no operator took up the job", remedy)
    if status.is_final:
        reason, message, remedy = "Failed", f"the job failed: {status.message}", "run again"
    else:
        reason, message = "TimedOut", f"the job did not finish in time: {status.message}"
        remedy = _CHECK_NETWORK if is_true(status, STALLED) else "raise --timeout"
    if advice := advice_for(status):
        remedy = f"{advice}; or {remedy}"
    return Finding(Severity.FAULT, reason, message, remedy, output=_tail(seen))


def _tail(seen: Observations) -> str | None:
    return "\n".join(seen.tail) or None


def _missing_gpus(job: TrainingJob, seen: Observations) -> Iterator[Finding]:
    on_cpu = tuple(sorted(index for index, rank in seen.placements.items() if not rank.gpu))
    if job.spec.gpus_per_node and on_cpu:
        message = f"GPUs were asked for, but {enumerate_as('rank', on_cpu)} had none"
        remedy = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or leave out --gpus to test Gloo"
        yield Finding(Severity.FAULT, "NoGpu", message, remedy, on_cpu)


def _wrong_sums(seen: Observations) -> Iterator[Finding]:
    if wrong := tuple(sorted(rank for rank, check in seen.sums.items() if check.wrong)):
        worst = max(seen.sums.values(), key=lambda check: check.wrong)
        message = (
            f"an all-reduce gave wrong sums on {enumerate_as('rank', wrong)}: up to "
            f"{worst.wrong} of {worst.elements} elements"
        )
        remedy = (
            "do not train here; if --env NCCL_P2P_DISABLE=1 cures it, check the machines' IOMMU "
            "and PCIe ACS settings, and otherwise run on fewer nodes to find the faulty one"
        )
        yield Finding(Severity.FAULT, "WrongSum", message, remedy, wrong)


def _socket_fallback(seen: Observations) -> Iterator[Finding]:
    nodes_by_remedy: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for index, network in sorted(seen.networks.items()):
        has_rdma = network.pod_has_rdma or network.machine_rdma
        if "NET/Socket" in network.transports and has_rdma and (rank := seen.placements.get(index)):
            nodes_by_remedy[_rdma_remedy(network)][rank.node] = rank.machine
    for remedy, nodes in nodes_by_remedy.items():
        message = f"NCCL uses TCP sockets on {name_nodes(nodes)}, beside RDMA devices"
        machines = tuple(dict.fromkeys(nodes.values()))
        yield Finding(
            Severity.WARNING, "SocketFallback", message, remedy, (), tuple(nodes), machines
        )


def _rdma_remedy(network: Network) -> str:
    if network.rdma_disabled_by:
        return f"{network.rdma_disabled_by} turns RDMA off; remove it unless it is meant"
    if not network.pod_has_rdma:
        return "the pod has no /dev/infiniband; use a --profile that requests the RDMA devices"
    return (
        "install libibverbs and its providers in the image (on EFA, the aws-ofi-nccl plugin), "
        "and check NCCL_IB_HCA and that `ibstat` shows active ports"
    )


def _cold_restart(job: TrainingJob, seen: Observations) -> Iterator[Finding]:
    if (crash := staged_crash(job)) and crash.warm is False:
        reasons = "; ".join(sorted(seen.cold_reasons)[:3]) or "the logs do not say why"
        remedy = "standbys need free memory and some idle CPU; try a higher --memory or --cpu"
        yield Finding(Severity.WARNING, "ColdRestart", f"the restart was cold: {reasons}", remedy)
