import contextlib
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support.cluster import OPERATOR, SYSTEM, Cluster, Namespace, enforce_restricted
from tests.support.users import User
from tests.support.waiting import until

HERE = Path(__file__).parent
TEST_BED = HERE / "cluster.sh"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """There is one cluster, so one process runs all of its tests."""
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.xdist_group("cluster"))


@pytest.fixture(scope="session")
def cluster(request, lacking):
    """A cluster with the chart installed. The test bed, unless --kube-context names another."""
    option = request.config.getoption
    images = option("--registry"), option("--tag"), option("--torch-image")
    with contextlib.ExitStack() as undo:
        if context := option("--kube-context"):
            cluster = Cluster([], context, *images)
        else:
            lacking(subprocess.check_output([TEST_BED, "missing"], text=True).splitlines())
            subprocess.run([TEST_BED, "up"], check=True)
            undo.callback(subprocess.run, [TEST_BED, "down"], check=True)
            subprocess.run([HERE / "images.sh"], check=True)
            cluster = Cluster([TEST_BED, "exec"], "testbed", *images)
        cluster.kubectl("create", "namespace", SYSTEM)
        if context:
            undo.callback(cluster.kubectl, "delete", "namespace", SYSTEM)
        enforce_restricted(cluster, SYSTEM)
        cluster.install()
        undo.callback(cluster.helm, "uninstall", "rankwise")
        yield cluster


@pytest.fixture
def test_bed(cluster):
    """For tests that need the test bed's machines, their names or their pretended GPUs."""
    if cluster.context != "testbed":
        pytest.skip("needs the test bed")
    return cluster


@pytest.fixture
def ns(cluster):
    namespace = Namespace(cluster, f"rankwise-test-{uuid.uuid4().hex[:6]}")
    cluster.kubectl("create", "namespace", namespace.name)
    until(lambda: namespace.get("serviceaccounts"))
    yield namespace
    cluster.kubectl("delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture
def user(ns, tmp_path):
    """With only `edit`, in that namespace."""
    with contextlib.closing(User(ns, tmp_path)) as user:
        yield user


@pytest.fixture
def operator_down(cluster):
    @contextlib.contextmanager
    def down():
        system = Namespace(cluster, SYSTEM)
        system.kubectl("scale", OPERATOR, "--replicas=0")
        try:
            until(lambda: not system.get("pods"))
            yield
        finally:
            system.kubectl("scale", OPERATOR, "--replicas=2")

    return down
