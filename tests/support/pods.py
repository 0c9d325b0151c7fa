"""Pods as the operator reads them from a cluster."""

from rankwise.protocol import codec
from rankwise.protocol.history import History
from rankwise.protocol.messages import TerminationMessage
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names, objects
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import pod_template
from tests.support.jobs import stored

RUNNING = {"running": {"startedAt": times.show(0)}}
JOB = stored(resources={"limits": {"memory": "1Gi"}})
RAN = codec.dumps(TerminationMessage(ran=True, history=History(attempt=0)))


def pod(state=None, new=NewPod(0), deleted=None, job=JOB, **status):  # noqa: B008
    """A pod of `JOB` on the machine gpu-17. `state` is its trainer container's."""
    manifest = objects.pod(job, pod_template(job, "10.0.0.1"), new)
    manifest["metadata"]["creationTimestamp"] = times.show(0)
    manifest["spec"]["nodeName"] = "gpu-17"
    if deleted is not None:
        manifest["metadata"]["deletionTimestamp"] = times.show(deleted)
    containers = [{"name": "trainer", "state": state, "containerID": "1"}] if state else []
    return Pod(
        manifest | {"status": {"phase": "Running", "containerStatuses": containers} | status}
    )


def exited(message=RAN, reason="Error"):
    """The state of a container that was killed, with this termination message."""
    return {"terminated": {"exitCode": 137, "reason": reason, "message": message}}


def unplaced(new=NewPod(0), **status):  # noqa: B008
    """A pod that has no machine yet."""
    waiting = pod(new=new, phase="Pending", **status)
    del waiting.manifest["spec"]["nodeName"]
    return waiting


def forced(member):
    """The same deleted pod, with no grace left, so that only its finalizers keep it."""
    member.manifest["metadata"]["deletionGracePeriodSeconds"] = 0
    return member


def in_gang(gang, member):
    """The same pod, marked as made for this gang scheduler. Kueue also holds it by a finalizer."""
    metadata = member.manifest["metadata"]
    metadata["annotations"][names.GANG_ANNOTATION] = gang
    if gang == "Kueue":
        metadata["finalizers"] += ["kueue.x-k8s.io/managed"]
    return member


def summary(actions):
    """Each action's kind, with the node of the pod or pods that it is about."""
    return [(type(action).__name__, *_nodes(action)) for action in actions]


def _nodes(action):
    if hasattr(action, "pods"):
        return [new.node for new in action.pods]
    return [action.pod.node] if hasattr(action, "pod") else []
