"""Why a pod ended before its job did."""

import re

from rankwise.protocol.verdict import HOST_MEMORY_HINT, MESSAGE_BYTES, Cause, Verdict
from rankwise.text import one_line
from rankwise_operator.api.base import Manifest
from rankwise_operator.decide.pods import Pod

# The kubelet's words. Under its machine's pressure, it names a container only if that used more
# than it had asked for.
_OWN_MEMORY = re.compile(r"was using .* larger consumption of memory")
_OWN_DISK = re.compile(r"exceeds the (total )?limit|exceeded its local|consumption of ephemeral")
_DISK_HINT = "raise the ephemeral-storage request or the volume's sizeLimit, or write to a volume"


def explain_failure(pod: Pod) -> Verdict:
    cause, message = _diagnose(pod)
    return Verdict(
        str(cause),
        one_line(message, MESSAGE_BYTES),
        node_index=pod.node,
        node_name=pod.machine,
        hint={Cause.HOST_OUT_OF_MEMORY.value: HOST_MEMORY_HINT, Cause.SIGNAL: _DISK_HINT}.get(
            cause
        ),
    )


def _diagnose(pod: Pod) -> tuple[str, str]:
    end, container, who = pod.termination, pod.container, f"pod {pod.name}"
    # The first is Kueue's.
    disruption = pod.condition("TerminationTarget") or pod.condition("DisruptionTarget")
    if pod.status.get("reason") == "Evicted":
        words = pod.status.get("message", "")
        if _OWN_MEMORY.search(words):
            return Cause.HOST_OUT_OF_MEMORY, f"{who} was evicted for its use of memory: {words}"
        if _OWN_DISK.search(words):
            return Cause.SIGNAL, f"{who} was evicted for its use of disk: {words}"
    if pod.given_up:
        return Cause.NODE_LOST, f"{who} {pod.given_up}"
    if disruption.get("status") == "True":
        return Cause.DISRUPTED, f"{who} was disrupted: {_reason(disruption)}"
    if pod.deletion_deadline is not None:
        return Cause.DISRUPTED, f"{who} was deleted"
    is_our_doing = pod.manifest["spec"].get("activeDeadlineSeconds") == 1  # see cleanup.py
    if pod.status.get("reason") and not is_our_doing:
        return Cause.DISRUPTED, f"{who} was ended by its machine: {_reason(pod.status)}"
    if pod.termination_message and pod.termination_message.unfit:
        return pod.termination_message.unfit.cause, f"{who} {pod.termination_message.unfit.message}"
    if end.get("reason") == "OOMKilled":
        limit = container.get("resources", {}).get("limits", {}).get("memory")
        detail = f"its limit is {limit}" if limit else "it has no limit, so its machine ran out"
        return Cause.HOST_OUT_OF_MEMORY, f"{who} was killed for memory; {detail}"
    if end.get("reason") == "StartError":
        if re.search('exec: ".*(not found|no such file|permission denied)', end.get("message", "")):
            program, image = container["command"][0], container["image"]
            return (
                Cause.SETUP,
                f"the image {image} has no {program} that can be run; check its PATH",
            )
        return Cause.DISRUPTED, f"{who} could not start: {end.get('message', '')}"
    if pod.termination_message:
        return Cause.NODE_LOST, f"the agent in {who} died with code {end['exitCode']}"
    for status in pod.containers:
        if code := status.get("state", {}).get("terminated", {}).get("exitCode"):
            words = status["state"]["terminated"].get("message", "").strip().rpartition("\n")[2]
            message = f"container {status['name']} in {who} exited with code {code}"
            return Cause.EXIT_CODE, f"{message}: {words}" if words else message
    return Cause.NODE_LOST, f"{who} ended without a word"


def _reason(source: Manifest) -> str:
    return ": ".join(filter(None, [source.get("reason"), source.get("message")]))
