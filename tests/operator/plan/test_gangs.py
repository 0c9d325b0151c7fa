import pytest

from rankwise_operator.plan import gangs, objects
from rankwise_operator.plan.cluster_config import ClusterConfig
from tests.support.jobs import stored
from tests.support.pods import JOB

QUEUE = "kueue.x-k8s.io/queue-name"


def planned(job, values=None):
    cluster_config = ClusterConfig.from_values(values or {})
    return {made["kind"]: made for made in objects.all_objects(job, "token", cluster_config)}


def labelled(job, **labels):
    return job.model_copy(update={"metadata": job.metadata.model_copy(update={"labels": labels})})


@pytest.mark.parametrize(
    ("scheduling", "labels", "gang", "queue"),
    [
        ({}, {}, "", None),
        ({}, {QUEUE: "a"}, "Kueue", "a"),
        ({"gang": "Kueue"}, {}, "Kueue", "default"),
        ({"gang": "Kueue", "queue": "b"}, {QUEUE: "a"}, "Kueue", "b"),
        ({"gang": "Volcano"}, {QUEUE: "a"}, "Volcano", None),
    ],
)
def test_the_spec_or_else_the_label_chooses(scheduling, labels, gang, queue):
    made = planned(labelled(stored(scheduling=scheduling), **labels))["Pod"]
    assert (gangs.of_pod(made).name, made["metadata"]["labels"].get(QUEUE)) == (gang, queue)


def test_a_job_that_kueue_takes_by_a_default_queue_is_one_group():
    made = planned(stored(nodes=3))["Pod"]
    metadata = made["metadata"]
    assert metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "3"
    assert metadata["name"].startswith(metadata["labels"]["kueue.x-k8s.io/pod-group-name"])
    metadata["labels"] |= {QUEUE: "default", "kueue.x-k8s.io/managed": "true"}  # by its webhook
    assert gangs.of_pod(made).name == "Kueue"
    del metadata["labels"]["kueue.x-k8s.io/pod-group-name"]  # as in a pod of release 0.1.0
    assert gangs.of_pod(made).name == ""


ISTIO, LINKERD = "sidecar.istio.io/inject", "linkerd.io/inject"


@pytest.mark.parametrize(
    ("given", "istio", "linkerd"),
    [
        ({}, "false", "disabled"),
        ({"labels": {ISTIO: "true"}}, "true", "disabled"),
        ({"annotations": {ISTIO: "true"}}, None, "disabled"),
        ({"labels": {"istio.io/rev": "canary"}}, None, "disabled"),
        ({"annotations": {LINKERD: "enabled"}}, "false", "enabled"),
    ],
)
def test_a_service_mesh_is_kept_out_unless_the_user_asks_for_it(given, istio, linkerd):
    made = planned(stored(template={"metadata": given}))
    metadata = made["Pod"]["metadata"]
    assert (metadata["labels"].get(ISTIO), metadata["annotations"][LINKERD]) == (istio, linkerd)
    assert made["Service"]["spec"]["ports"][0]["appProtocol"] == "tcp"


def test_a_pod_group_asks_for_all_of_the_job_and_the_template_wins():
    job = stored(
        nodes=3,
        gpusPerNode=8,
        resources={"requests": {"cpu": 0.5}, "limits": {"cpu": 4, "memory": "1.5Gi", "a/b": "1e3"}},
        scheduling={"gang": "Volcano"},
        template={"spec": {"priorityClassName": "high", "schedulerName": "mine"}},
    )
    made = planned(job)
    assert made["PodGroup"]["spec"] == {
        "minMember": 3,
        "minResources": {"nvidia.com/gpu": "24", "cpu": "1.5", "memory": "4.5Gi", "a/b": "3e3"},
        "queue": "default",
        "priorityClassName": "high",
    }
    assert made["Pod"]["spec"]["schedulerName"] == "mine"


@pytest.mark.parametrize("gang", ["Volcano", "Coscheduling"])
@pytest.mark.parametrize(("size", "members"), [({"minNodes": 2}, 2), ({}, 4)])
def test_a_pod_group_needs_the_minimum_and_no_spare(gang, size, members):
    job = stored(nodes=4, spareNodes=1, gpusPerNode=8, scheduling={"gang": gang}, **size)
    spec = planned(job)["PodGroup"]["spec"]
    assert spec["minMember"] == members
    assert spec["minResources"] == {"nvidia.com/gpu": str(8 * members)}
    assert not gangs.of_job(job).is_fixed_size


def test_kueue_admits_the_spares_with_the_nodes():
    job = stored(nodes=3, spareNodes=2, scheduling={"gang": "Kueue"})
    made = planned(job)["Pod"]
    assert made["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "5"
    assert gangs.of_pod(made).is_fixed_size
    assert gangs.mistake(job) is None


def test_a_minimum_is_a_mistake_only_if_the_queue_label_chooses_kueue():
    job = stored(nodes=3, minNodes=2)
    assert gangs.mistake(job) is None
    assert "admits a fixed group" in gangs.mistake(labelled(job, **{QUEUE: "a"}))
    under_volcano = stored(nodes=3, minNodes=2, scheduling={"gang": "Volcano"})
    assert gangs.mistake(labelled(under_volcano, **{QUEUE: "a"})) is None


def test_autoscalers_are_told_to_keep_away_unless_the_user_says_otherwise():
    key = "karpenter.sh/do-not-disrupt"
    job = stored(template={"metadata": {"annotations": {key: "false"}}})
    assert planned(JOB)["Pod"]["metadata"]["annotations"][key] == "true"
    annotations = planned(job)["Pod"]["metadata"]["annotations"]
    assert annotations[key] == annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"]


def test_a_network_policy_admits_the_job_the_operator_and_the_admins_choice():
    assert "NetworkPolicy" not in planned(JOB)
    extra = {"ipBlock": {"cidr": "10.0.0.0/8"}}
    values = {"networkPolicy": {"enabled": True, "allowFrom": [extra]}, "releaseNamespace": "ops"}
    made = planned(JOB, values)
    peers, operator = made["NetworkPolicy"]["spec"]["ingress"]
    assert peers == {"from": [{"podSelector": made["NetworkPolicy"]["spec"]["podSelector"]}, extra]}
    assert operator["ports"] == [{"port": made["Service"]["spec"]["ports"][0]["port"]}]
    assert "ops" in operator["from"][0]["namespaceSelector"]["matchLabels"].values()
