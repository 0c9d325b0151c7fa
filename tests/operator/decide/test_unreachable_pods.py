"""Which pods are given up on, and where their replacements go."""

from dataclasses import replace

import pytest

from rankwise.protocol import codec
from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report, Silence, TerminationMessage
from rankwise.protocol.verdict import Cause, Verdict
from rankwise_operator.decide import times, unreachable_pods
from rankwise_operator.decide.avoidance import BAR_SECONDS
from rankwise_operator.decide.cleanup import cleanup
from rankwise_operator.decide.pod_failure import explain_failure
from rankwise_operator.decide.replacement import pods_to_create
from rankwise_operator.plan.affinity import Avoidance, avoid
from rankwise_operator.plan.objects import NewPod
from tests.support.pods import JOB, exited, pod

RUNNING = {"running": {}}


def agent(node, machine, unready_since=None):
    state = {"running": {"startedAt": times.show(0)}}
    stamp = times.show(unready_since or 1)
    found = pod(
        new=NewPod(node),
        containerStatuses=[{"name": "trainer", "state": state, "ready": unready_since is None}],
        conditions=[{"type": "ContainersReady", "lastTransitionTime": stamp}],
    )
    found.manifest["spec"]["nodeName"] = machine
    return found


def lost(pods, silent=None, incarnation=0, is_long=False):
    silence = Silence(silent, incarnation, is_long)
    report = Report(Phase.RESTARTING, "", History(), silences=(silence,))
    found = unreachable_pods.lost({it.node: it for it in pods}, silent and report)
    return [it.node for it, _ in found]


def test_the_coordinator_is_believed_about_silent_nodes():
    pods = [agent(node, machine) for node, machine in enumerate("abc")]
    assert lost(pods, silent=(2,)) == [2]
    assert lost(pods, silent=(2,), incarnation=7) == []
    assert lost(pods[:2], silent=(1,)) == [1]


def test_when_the_coordinator_hears_nobody_the_kubelets_show_whose_fault_that_is():
    first, second, third = (agent(node, machine) for node, machine in enumerate("abc"))
    assert lost([first, second, third], silent=(1, 2)) == []
    assert lost([first, second, third], silent=(1, 2), is_long=True) == [1, 2]
    assert lost([first, agent(1, "b", unready_since=100), third], silent=(1, 2)) == [0]


def test_a_witness_that_died_with_node_0_is_left_out_once_kubernetes_has_noticed():
    pods = [agent(0, "a"), dead := agent(1, "b"), agent(2, "c", unready_since=100)]
    assert lost(pods) == []
    dead.status["conditions"][0]["status"] = "True"
    dead.status["conditions"].append({"type": "Ready", "status": "False"})
    assert (lost(pods), lost(pods[:2])) == ([0], [])


def test_an_operator_that_cannot_reach_node_0_needs_every_other_node_as_a_witness():
    first = agent(0, "a")
    assert lost([first]) == []
    assert lost([first, agent(1, "b")]) == []
    assert lost([first, agent(1, "b", unready_since=100), agent(2, "c")]) == []
    assert lost([first, agent(1, "b", unready_since=1)]) == []  # it has yet to get ready
    assert lost([first, agent(1, "b", unready_since=100), agent(2, "a")]) == [0]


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


def test_a_replacement_waits_for_a_slow_kubelet_to_say_why_the_pod_ended():
    end = exited()
    end["terminated"]["finishedAt"] = times.show(100)

    def replaced_at(ended):
        [planned] = pods_to_create(JOB, [ended], History(attempt=0))
        return planned.not_before

    assert replaced_at(pod(end)) == 130
    assert cleanup(JOB, [pod(end)], 110).end == []
    assert replaced_at(pod(end, initContainerStatuses=[{"name": "a", "state": RUNNING}])) == 105
    assert replaced_at(pod(end, phase="Failed", reason="Evicted")) == 0
    unready = {"type": "Ready", "status": "False", "lastTransitionTime": times.show(100)}
    assert replaced_at(pod(exited(reason="ContainerStatusUnknown"), conditions=[unready])) == 130


def test_a_machine_with_a_gpu_fault_is_barred_until_no_other_has_had_room_for_long():
    note = TerminationMessage(ran=True, unfit=Verdict(Cause.GPU_FAULT, "had a GPU fault"))
    [second] = pods_to_create(JOB, [pod(exited(codec.dumps(note)), phase="Failed")], History())
    assert second.pod.avoidance == Avoidance(("gpu-17",), barred=("gpu-17",))
    unplaced = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    waiting = pod(new=second.pod, phase="Pending", conditions=[unplaced])
    del waiting.manifest["spec"]["nodeName"]
    [third] = pods_to_create(JOB, [waiting], History())
    assert third.not_before == BAR_SECONDS
    assert third.pod.avoidance == replace(second.pod.avoidance, barred=())
    faulty_too = pod(exited(codec.dumps(note)), second.pod, phase="Failed")
    faulty_too.manifest["spec"]["nodeName"] = "gpu-18"
    [third] = pods_to_create(JOB, [faulty_too], History())
    assert third.pod.avoidance.barred == ("gpu-17", "gpu-18")


def test_a_bar_narrows_each_of_the_users_own_terms():
    terms = [{"matchExpressions": ["zone a"]}, {"matchExpressions": ["zone b"]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    avoid({"affinity": {"nodeAffinity": required}}, Avoidance(("m",), ("m",)))
    other = [{"key": "metadata.name", "operator": "NotIn", "values": ["m"]}]
    assert terms == [{"matchExpressions": [f"zone {it}"], "matchFields": other} for it in "ab"]
