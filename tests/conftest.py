import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.local import LocalRuns  # noqa: E402

TOOLS = Path(__file__).parents[1] / ".tools" / "bin"
os.environ["PATH"] = os.pathsep.join(
    [str(Path(sys.executable).parent), str(TOOLS), os.environ["PATH"]]
)


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=1, help="how often to run each faulty script")
    group = parser.getgroup("cluster tests")
    group.addoption(
        "--require-cluster", action="store_true", help="fail, not skip, if a program is missing"
    )
    group.addoption("--faults", type=int, default=6, help="how many to throw at the soaked job")
    group.addoption("--peer-crds", type=Path, help="a folder with the real PodGroup CRDs")
    group.addoption("--kube-context", help="use this existing cluster instead of the test bed")
    group.addoption("--registry", default="localhost/rankwise", help="REGISTRY of `make push`")
    group.addoption("--tag", default="test", help="TAG of `make push`")
    group.addoption(
        "--torch-image", default="localhost/rankwise/torch:test", help="any image with PyTorch"
    )


@pytest.fixture(scope="session")
def lacking(request):
    """Call it with what this machine lacks, if anything."""

    def give_up(missing):
        if missing:
            end = pytest.fail if request.config.getoption("--require-cluster") else pytest.skip
            end(f"this machine lacks: {', '.join(missing)}; see tests/cluster/install.sh")

    return give_up


@pytest.fixture
def local(tmp_path):
    runs = LocalRuns(tmp_path)
    yield runs
    runs.close()
