import re

import pytest

from rankwise_operator.api.pod import trainer
from rankwise_operator.plan import names, objects
from rankwise_operator.plan.cluster_config import ClusterConfig
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import overruled, pod_template
from tests.support import specs
from tests.support.jobs import stored

GPU = {"limits": {"nvidia.com/gpu": 1}}


def pod(node=0, **spec):
    job = stored(**spec)
    return objects.pod(job, pod_template(job, "10.0.0.1"), NewPod(node))


def env(pod):
    return {entry["name"]: entry.get("value") for entry in trainer(pod)["env"]}


def shm(pod):
    [mount] = [entry for entry in trainer(pod)["volumeMounts"] if entry["mountPath"] == "/dev/shm"]
    return next(volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"])


def test_a_pod_shows_its_gpus_and_its_place():
    second = pod(1, nodes=2, gpusPerNode=4)
    assert trainer(second)["resources"] == {"limits": {"nvidia.com/gpu": "4"}}
    expected = {"NODE_RANK": "1", "NNODES": "2", "NPROC_PER_NODE": "4", "WORLD_SIZE": "8"}
    assert expected.items() <= env(second).items()
    assert shm(second)["emptyDir"] == {"medium": "Memory"}
    assert second["metadata"]["labels"]["rankwise.dev/node-index"] == "1"


def test_resource_claims_ask_for_no_gpu_resource():
    claims = {"claims": [{"name": "gpus"}]}
    assert trainer(pod(gpusPerNode=2, gpuResource="", resources=claims))["resources"] == claims


def test_the_template_merges_by_key_and_wins():
    template = specs.trainer(
        env=[{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        volumeMounts=[{"name": "dshm", "mountPath": "/dev/shm"}],
        resources={"limits": {"memory": "2Gi"}},
        readinessProbe={"exec": {"command": ["true"]}},
        image="better",
    )
    template["spec"]["containers"].insert(0, {"name": "sidecar", "image": "s"})
    template["spec"] |= {"volumes": [{"name": "dshm", "hostPath": {"path": "/dev/shm"}}]}
    template["spec"] |= {"tolerations": [{"operator": "Exists"}], "enableServiceLinks": True}
    template["metadata"] = {"labels": {"team": "a", "rankwise.dev/job": "other"}}
    variables = [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]
    limits = {"limits": {"memory": "1Gi", "cpu": 2}}
    result = pod(gpusPerNode=1, env=variables, resources=limits, template=template)

    container = trainer(result)
    assert [container["name"] for container in result["spec"]["containers"]] == [
        "trainer",
        "sidecar",
    ]
    assert container["env"][-2:] == [template["spec"]["containers"][1]["env"][0], variables[1]]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "1", "memory": "2Gi", "cpu": 2}
    assert (container["image"], list(container["readinessProbe"])) == ("better", ["exec"])
    assert shm(result) == {"name": "dshm", "hostPath": {"path": "/dev/shm"}}
    assert len(result["spec"]["volumes"]) == 3
    assert result["spec"]["tolerations"] == [{"operator": "Exists"}]
    assert result["spec"]["enableServiceLinks"] is True
    assert {"team": "a", "rankwise.dev/job": "job"}.items() <= result["metadata"]["labels"].items()


def test_a_typo_in_the_template_is_kept_for_the_api_server_to_name():
    result = pod(template={"spec": {"toleration": [], **specs.trainer(volume_mounts=[])["spec"]}})
    assert "toleration" in result["spec"]
    assert trainer(result)["volume_mounts"] == []
    assert len(trainer(result)["volumeMounts"]) == 3


def test_entries_that_share_a_key_are_all_kept():
    ports = [{"containerPort": 53, "protocol": protocol} for protocol in ("TCP", "UDP")]
    assert merge({"ports": [{"containerPort": 53}]}, {"ports": ports}) == {"ports": ports}


def test_identity_command_and_restart_policy_stay_ours_and_the_user_is_told():
    template = specs.trainer(command=["bash"], args=["x"], env=[{"name": "RANK", "value": "0"}])
    template["spec"]["restartPolicy"] = "OnFailure"
    spec = {"template": template, "env": [{"name": "WORLD_SIZE", "value": "9"}]}
    result = pod(**spec)
    assert result == pod()
    assert len(overruled(stored(**spec))) == 5
    assert overruled(stored()) == []


def test_only_a_job_that_names_a_service_account_gets_its_token():
    assert pod()["spec"]["automountServiceAccountToken"] is False
    named = pod(template={"spec": {"serviceAccountName": "mine"}})
    assert "automountServiceAccountToken" not in named["spec"]


@pytest.mark.parametrize("name", ["a", "7b", "a.b", "x" * 63, "x" * 43 + "-y"])
def test_childrens_names_are_legal_and_differ_between_jobs_of_one_name(name):
    job = stored(name)
    for child in (names.base_name(job), names.pod_name(job, 4095, 9999)):
        assert re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", child)
    assert names.base_name(stored(name, uid="other")) != names.base_name(job)


def test_everything_is_labelled_and_owned():
    job = stored(nodes=2)
    for item in objects.all_objects(job, "token", ClusterConfig()):
        assert item["metadata"]["labels"]["rankwise.dev/job"] == "job"
        assert item["metadata"]["ownerReferences"][0]["uid"] == job.metadata.uid


def test_a_token_depends_on_the_key_and_the_job():
    tokens = {names.token(stored(uid=uid), key) for uid in "ab" for key in (b"1", b"2")}
    assert len(tokens) == 4


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        ({}, "void"),
        ({"gpusPerNode": 1}, None),
        ({"template": {"spec": {"containers": [{"name": "server", "resources": GPU}]}}}, "void"),
        ({"resources": {"limits": {"nvidia.com/mig-1g.5gb": 1}}}, None),
        ({"resources": {"claims": [{"name": "gpus"}]}}, None),
        ({"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}, "all"),
    ],
)
def test_only_a_pod_that_asks_for_no_gpu_is_shown_none(spec, value):
    assert env(pod(**spec)).get("NVIDIA_VISIBLE_DEVICES") == value
