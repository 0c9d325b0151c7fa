"""Upgrading and uninstalling, with a job running."""

import shutil

import pytest

from tests.support import jobs
from tests.support.cluster import SYSTEM, Namespace

ACCOUNT = f"system:serviceaccount:{SYSTEM}:rankwise-operator"


@pytest.mark.parametrize(
    ("verb", "resource", "answer"),
    [
        ("create", "pods", "yes"),
        ("get", "secrets", "no"),
        ("list", "secrets", "no"),
        ("update", "trainingjobs", "no"),
        ("list", "nodes", "no"),
    ],
)
def test_the_operators_rights(cluster, verb, resource, answer):
    asked = cluster.kubectl("auth", "can-i", verb, resource, "--as", ACCOUNT, check=False)
    assert asked.stdout.strip() == answer


def test_upgrade_updates_the_crd_and_uninstall_leaves_jobs_alone(ns, cluster, tmp_path):
    source = """
        while not os.path.exists("go"):
            time.sleep(0.1)
    """
    job = ns.apply(jobs.script(source))
    job.reaches("Running")
    pods, system = job.pod_names(), Namespace(cluster, SYSTEM)
    key = system.get("secret", "rankwise-operator-key")["data"]

    newer = shutil.copytree(jobs.ROOT / "charts" / "rankwise", tmp_path / "chart")
    crd = newer / "templates" / "crd.yaml"
    crd.write_text(crd.read_text().replace("How many pods the job", "In a newer version it"))
    cluster.install("upgrade", newer)
    assert "In a newer version it" in str(system.get("crd", "trainingjobs.rankwise.dev"))

    cluster.helm("uninstall", "rankwise", "--wait")
    try:
        assert job.status["phase"] == "Running"
    finally:
        cluster.install()
    assert system.get("secret", "rankwise-operator-key")["data"] == key
    ns.kubectl("exec", pods[0], "--", "touch", "/rankwise/work/go")
    job.reaches("Succeeded", attempt=0)
    assert job.pod_names() == pods
