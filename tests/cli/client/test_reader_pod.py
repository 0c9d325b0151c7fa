import json

import pytest

from rankwise_cli.client import reader_pod
from rankwise_operator.plan import names, objects
from rankwise_operator.plan.template import pod_template
from tests.support.jobs import stored

CLAIM = {"persistentVolumeClaim": {"claimName": "out"}}


def job_pod(source=CLAIM, **spec):
    trainer = {"name": "trainer", "volumeMounts": [{"name": "out", "mountPath": "/out/"}]}
    template = {
        "metadata": {"labels": {"team": "a"}},
        "spec": {
            "containers": [trainer, {"name": "sidecar", "image": "other"}],
            "volumes": [{"name": "out", **source}],
            "tolerations": [{"key": "pool"}],
            "priorityClassName": "high",
        },
    }
    job = stored(gpusPerNode=8, template=template, **spec)
    return job, objects.pod(job, pod_template(job, "coordinator"), objects.NewPod(0))


def reader(job, pod):
    return reader_pod.manifest(job, pod, *reader_pod.lasting_volume(pod, "/out/job"), "gpu-1")


@pytest.mark.parametrize("gang", ["Kueue", "Volcano", "Coscheduling"])
def test_a_reader_is_the_jobs_but_none_of_its_pods(gang):
    job, pod = job_pod(scheduling={"gang": gang})
    made = reader(job, pod)
    metadata, [container] = made["metadata"], made["spec"]["containers"]
    assert metadata["ownerReferences"][0]["uid"] == names.uid(job)
    assert metadata["labels"].keys() == {"team", "sidecar.istio.io/inject", reader_pod.LABEL}
    for word in (
        "finalizers",
        "group",
        "schedulerName",
        "nvidia.com/gpu",
        "priority",
        "controller",
    ):
        assert word not in json.dumps(made)
    assert made["spec"]["tolerations"] == [{"key": "pool"}]
    assert container["volumeMounts"] == [{"name": "out", "mountPath": "/out/", "readOnly": True}]


def test_only_a_host_path_ties_a_reader_to_the_jobs_machine():
    for source, rule in (CLAIM, "preferred"), ({"hostPath": {"path": "/x"}}, "required"):
        affinity = reader(*job_pod(source))["spec"]["affinity"]["nodeAffinity"]
        assert list(affinity) == [f"{rule}DuringSchedulingIgnoredDuringExecution"]
        assert "gpu-1" in json.dumps(affinity)


@pytest.mark.parametrize("path", ["/outside", "/out/../etc", "/rankwise/work", "/etc/rankwise"])
def test_a_path_that_ends_with_the_pod_has_no_volume(path):
    assert reader_pod.lasting_volume(job_pod()[1], path) is None
