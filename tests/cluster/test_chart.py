"""Rights and options, and upgrading and uninstalling with a job running."""

import json
import shutil

import pytest

from tests.support import jobs
from tests.support.cluster import CHART, SYSTEM, Namespace
from tests.support.operators import leader, metrics
from tests.support.waiting import until

ACCOUNT = f"system:serviceaccount:{SYSTEM}:rankwise-operator"


@pytest.mark.parametrize(
    ("verb", "resource", "answer"),
    [
        ("create", "pods", "yes"),
        ("get", "secrets", "no"),
        ("list", "secrets", "no"),
        ("update", "trainingjobs", "no"),
        ("delete", "secrets", "no"),
        ("list", "nodes", "no"),
        ("update", "leases", "no"),
    ],
)
def test_the_operators_rights(cluster, verb, resource, answer):
    asked = cluster.kubectl("auth", "can-i", verb, resource, "--as", ACCOUNT, check=False)
    assert asked.stdout.strip() == answer


@pytest.mark.parametrize(
    ("role", "allowed"), [("view", {"list"}), ("edit", {"list", "create", "patch", "delete"})]
)
def test_the_usual_roles_cover_jobs_but_not_their_status(ns, role, allowed):
    def may(*action):
        return ns.kubectl("auth", "can-i", *action, "--as=ada", check=False).returncode == 0

    ns.kubectl("create", "rolebinding", "ada", f"--clusterrole={role}", "--user=ada")
    until(lambda: may("list", "tj"))
    assert {verb for verb in ("list", "create", "patch", "delete") if may(verb, "tj")} == allowed
    assert not may("update", "tj", "--subresource=status")
    assert may("patch", "tj", "--subresource=scale") == (role == "edit")


@pytest.mark.usefixtures("whole_cluster")
def test_an_operator_for_one_namespace_with_policies_json_logs_and_metrics(ns, cluster, request):
    request.addfinalizer(lambda: cluster.install("upgrade", CHART, "--reset-values"))
    settings = f"watchNamespaces={{{ns.name}}},networkPolicy.enabled=true,logFormat=json"
    cluster.install("upgrade", CHART, "--set", settings)
    asked = cluster.kubectl("auth", "can-i", "create", "pods", "--as", ACCOUNT, check=False)
    assert asked.stdout.strip() == "no"

    source = """
        ATTEMPT or sys.exit(3)
        while not os.path.exists("go"): time.sleep(0.1)
    """
    job = ns.apply(jobs.script(source))
    job.reaches("Running", attempt=1)
    [policy], [pod] = ns.get("networkpolicies"), job.pods()
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    here, name = f'namespace="{ns.name}"', 'name="job"'
    expected = [
        f'rankwise_jobs{{{here},phase="Running"}} 1.0',
        f'rankwise_restarts_total{{cause="ExitCode",{here}}} 1.0',
        f"rankwise_job_restarts{{{name},{here}}} 1.0",
        "rankwise_leader 1.0",
    ]
    until(
        lambda: set(expected) <= set(metrics(cluster).splitlines()),
        describe=lambda: metrics(cluster),
    )
    job.touch("go")
    job.reaches("Succeeded")
    until(lambda: (text := metrics(cluster)) and name not in text)
    lines = cluster.kubectl("-n", SYSTEM, "logs", leader(cluster)).stdout.splitlines()
    records = [record for record in map(json.loads, lines) if record["job"] == f"{ns.name}/job"]
    assert any(record["message"].startswith("ExitCode: attempt 0") for record in records)


@pytest.mark.usefixtures("whole_cluster")
def test_upgrade_updates_the_crd_and_uninstall_leaves_jobs_alone(ns, cluster, tmp_path):
    source = """
        while not os.path.exists("go"):
            time.sleep(0.1)
    """
    job = ns.apply(jobs.script(source))
    job.reaches("Running")
    pods, system = job.pod_names(), Namespace(cluster, SYSTEM)
    key = system.get("secret", "rankwise-operator-key")["data"]

    newer = shutil.copytree(CHART, tmp_path / "chart")
    crd = newer / "templates" / "crd.yaml"
    crd.write_text(crd.read_text().replace("How many nodes the job", "In a newer version it"))
    cluster.install("upgrade", newer)
    assert "In a newer version it" in str(system.get("crd", "trainingjobs.rankwise.dev"))

    cluster.helm("uninstall", "rankwise", "--wait")
    try:
        assert job.status["phase"] == "Running"
    finally:
        cluster.install()
    assert system.get("secret", "rankwise-operator-key")["data"] == key
    job.touch("go")
    job.reaches("Succeeded", attempt=0)
    assert job.pod_names() == pods
