import pytest

from rankwise_operator.decide.pod_failure import explain_failure
from tests.support.pods import exited, pod


def test_an_eviction_is_not_the_jobs_fault():
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    verdict = explain_failure(pod(exited(), conditions=[condition]))
    assert (verdict.is_disruption, verdict.node_name) == (True, "gpu-17")
    assert "PreemptionByScheduler" in verdict.message


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (
            "The node was low on resource: memory. Container trainer was using 9Gi, request is "
            "1Gi, has larger consumption of memory. ",
            "HostOutOfMemory",
        ),
        ("The node was low on resource: memory. Threshold quantity: 100Mi. ", "Disrupted"),
        ('Usage of EmptyDir volume "scratch" exceeds the limit "1Gi". ', "Signal"),
        ("Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ", "Signal"),
    ],
)
def test_an_eviction_for_the_pods_own_use_is_the_jobs_fault(words, cause):
    evicted = pod(exited(), phase="Failed", reason="Evicted", message=words)
    assert explain_failure(evicted).cause == cause


def test_a_preemption_by_kueue_is_a_disruption_with_its_reason():
    condition = {"type": "TerminationTarget", "status": "True", "reason": "Preempted"}
    verdict = explain_failure(pod(exited(), deleted=30, conditions=[condition]))
    assert (verdict.cause, verdict.message.endswith("Preempted")) == ("Disrupted", True)
