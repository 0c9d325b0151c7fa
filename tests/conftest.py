"""The options and fixtures that all tests share."""

import os
import signal
import sys
from pathlib import Path

import pytest

from rankwise.machine.gpus import take_inventory

pytest.register_assert_rewrite("tests.support")

from tests.support.gpus import NEWEST_TORCH, RealGpus, StandIn  # noqa: E402
from tests.support.local import LocalRuns  # noqa: E402

TOOLS = Path(__file__).parents[1] / ".tools" / "bin"
os.environ["PATH"] = os.pathsep.join(
    [str(Path(sys.executable).parent), str(TOOLS), os.environ["PATH"]]
)
# The stand-in's PyTorch is installed without bytecode. With this variable, each rank would compile
# it again, which takes three times the CPU of the import itself.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Under nohup, agents would ignore SIGHUP and torchrun's ranks would not, which rightly rules out a
# warm restart. Unlike ignoring, a handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=1, help="how often to run each faulty script")
    parser.addoption("--seeds", type=int, default=30, help="simulated histories for each test")
    group = parser.getgroup("NCCL tests")
    group.addoption("--real-gpus", action="store_true", help="use 4 real GPUs, not the stand-in")
    group.addoption("--torch", default=NEWEST_TORCH, help="the version to run on the stand-in")
    group.addoption("--extended", action="store_true", help="also run the tests marked `extended`")
    group = parser.getgroup("cluster tests")
    group.addoption(
        "--require-cluster", action="store_true", help="fail, not skip, if a program is missing"
    )
    group.addoption("--faults", type=int, default=8, help="how many to throw at the soaked job")
    group.addoption("--peer-crds", type=Path, help="a folder with the real PodGroup CRDs")
    group.addoption("--kube-context", help="use this existing cluster instead of the test bed")
    group.addoption("--registry", default="localhost/rankwise", help="REGISTRY of `make push`")
    group.addoption("--tag", default="test", help="TAG of `make push`")
    group.addoption(
        "--torch-image", default="localhost/rankwise/torch:test", help="any image with PyTorch"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks whatever uses GPUs as `nccl`, and leaves the `extended` tests out of a usual run."""
    for item in items:
        if {"gpus", "stand_in"} & set(item.fixturenames):
            item.add_marker(pytest.mark.nccl)
    if not config.getoption("--extended"):
        extended = [item for item in items if item.get_closest_marker("extended")]
        config.hook.pytest_deselected(items=extended)
        items[:] = [item for item in items if item not in extended]


@pytest.fixture(scope="session")
def lacking(request):
    """A function that skips the test if given any missing programs, or fails it in CI."""

    def give_up(missing):
        if missing:
            end = pytest.fail if request.config.getoption("--require-cluster") else pytest.skip
            end(f"this machine lacks: {', '.join(missing)}; see tests/cluster/install.sh")

    return give_up


@pytest.fixture
def local(tmp_path):
    """Runs commands and local jobs in the test's folder."""
    runs = LocalRuns(tmp_path)
    yield runs
    runs.close()


@pytest.fixture
def stand_in(request, tmp_path_factory, lacking):
    """For a test that breaks a GPU or looks inside one, which only the stand-in allows."""
    if request.config.getoption("--real-gpus"):
        pytest.skip("needs the GPU stand-in")
    gpus = StandIn(request.config.getoption("--torch"), tmp_path_factory.mktemp("gpusim"))
    is_built = (gpus.build / "libgpusim.so").exists()
    lacking([] if is_built else [f"the GPU stand-in (make gpusim TORCH={gpus.torch})"])
    return gpus


@pytest.fixture
def gpus(request):
    """Four GPUs for NCCL: the stand-in's, or with --real-gpus this machine's."""
    if not request.config.getoption("--real-gpus"):
        return request.getfixturevalue("stand_in")
    if (found := len(take_inventory(os.environ).gpus or ())) < 4:
        pytest.fail(f"--real-gpus needs 4 GPUs, but nvidia-smi finds {found}", pytrace=False)
    return RealGpus()


@pytest.fixture
def backend_env(request, backend):
    """For a test with a parameter `backend`: the variables that its job needs."""
    return request.getfixturevalue("gpus").env if backend == "nccl" else {}
