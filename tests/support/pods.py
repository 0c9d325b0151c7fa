"""Pods as the operator reads them from a cluster."""

from rankwise.protocol import codec
from rankwise.protocol.history import History
from rankwise.protocol.messages import TerminationMessage
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import objects
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import pod_template
from tests.support.jobs import stored

JOB = stored(resources={"limits": {"memory": "1Gi"}})
RAN = codec.dumps(TerminationMessage(ran=True, history=History(attempt=0)))


def pod(state=None, new=NewPod(0), deleted=None, **status):  # noqa: B008
    manifest = objects.pod(JOB, pod_template(JOB, "10.0.0.1"), new)
    manifest["metadata"]["creationTimestamp"] = times.show(0)
    manifest["spec"]["nodeName"] = "gpu-17"
    if deleted is not None:
        manifest["metadata"]["deletionTimestamp"] = times.show(deleted)
    containers = [{"name": "trainer", "state": state, "containerID": "1"}] if state else []
    return Pod(
        manifest | {"status": {"phase": "Running", "containerStatuses": containers} | status}
    )


def exited(message=RAN, reason="Error"):
    return {"terminated": {"exitCode": 137, "reason": reason, "message": message}}
