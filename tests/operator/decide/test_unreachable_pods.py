from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report, Silence
from rankwise_operator.decide import times, unreachable_pods
from rankwise_operator.plan.objects import NewPod
from tests.support.pods import pod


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
    found = unreachable_pods.lost({member.node: member for member in pods}, silent and report)
    return [member.node for member, _ in found]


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
