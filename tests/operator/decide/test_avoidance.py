from dataclasses import replace

from rankwise.protocol import codec
from rankwise.protocol.history import History
from rankwise.protocol.messages import TerminationMessage
from rankwise.protocol.verdict import Cause, Verdict
from rankwise_operator.decide.avoidance import EXCLUSION_SECONDS
from rankwise_operator.decide.replacement import pods_to_create
from rankwise_operator.plan.affinity import Avoidance
from tests.support.pods import JOB, exited, pod


def test_a_machine_with_a_gpu_fault_is_excluded_until_no_other_has_had_room_for_long():
    message = TerminationMessage(ran=True, unfit=Verdict(Cause.GPU_FAULT, "had a GPU fault"))
    [second] = pods_to_create(JOB, [pod(exited(codec.dumps(message)), phase="Failed")], History())
    assert second.pod.avoidance == Avoidance(("gpu-17",), excluded=("gpu-17",))
    no_room = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    waiting = pod(new=second.pod, phase="Pending", conditions=[no_room])
    del waiting.manifest["spec"]["nodeName"]
    [third] = pods_to_create(JOB, [waiting], History())
    assert third.not_before == EXCLUSION_SECONDS
    assert third.pod.avoidance == replace(second.pod.avoidance, excluded=())
    faulty_too = pod(exited(codec.dumps(message)), second.pod, phase="Failed")
    faulty_too.manifest["spec"]["nodeName"] = "gpu-18"
    [third] = pods_to_create(JOB, [faulty_too], History())
    assert third.pod.avoidance.excluded == ("gpu-17", "gpu-18")
