"""A swap or a change of size is a warm restart on every pod."""

import json
import os
import re
import signal
import textwrap

import pytest

from rankwise.agent.process.process_tree import ProcessTree
from tests.support import jobs
from tests.support.waiting import until
from tests.support.warm import READY

# Only a waiting standby has this score.
IS_EARLY = "is_early = open('/proc/self/oom_score_adj').read() == '1000\\n'\n"
# No standby could guess these imports from the script's first lines. `seen` is the script's own.
STEPPING = """
import json, rankwise, heavy, reader
attempt, rank, size = (int(os.environ[name]) for name in ("RANKWISE_ATTEMPT", "RANK", "WORLD_SIZE"))
assert reader.rank == rank
is_warm = heavy.is_early and reader.is_early
os.write(1, f"attempt {attempt}: {json.dumps([rank, size, is_warm, *seen])}\\n".encode())
step = 0
while not os.path.exists(os.environ["END"]):
    rankwise.report(step=(step := step + 1))
    time.sleep(0.02)
os._exit(0)
"""
JOINS = f"""
{jobs.IMPORT_TORCH}
import torch.distributed.fsdp
device = "cpu"
if os.environ["BACKEND"] == "nccl":
    torch.cuda.set_device(device := f"cuda:{{os.environ['LOCAL_RANK']}}")
dist.init_process_group(os.environ["BACKEND"])
dist.all_reduce(ones := torch.ones(1, device=device))
assert (dist.get_rank(), dist.get_world_size()) == (RANK, int(os.environ["WORLD_SIZE"]))
seen = [str(ones.device)]
"""


@pytest.fixture
def steer(local, project):
    project.library("heavy", IS_EARLY)
    project.library("reader", f"{IS_EARLY}import os; rank = int(os.environ['RANK'])")

    def start(source, variables=None, held=(), **spec):
        job = jobs.script(textwrap.dedent(source) + STEPPING, **spec)
        paths = {"PYTHONPATH": "site-packages", "END": "end"}
        env = {name: str(local.folder / path) for name, path in paths.items()}
        return local.steer(job, held, **env, **variables or {})

    return start


def ranks_of(run, attempt, count):
    """What each rank of an attempt has printed, once all have."""

    def printed():
        found = sorted(map(json.loads, re.findall(rf"attempt {attempt}: (\[.*)", run.output)))
        return found if len(found) == count else None

    return until(printed, 120, lambda: run.output)


def await_standbys(run, attempt, *names):
    """Waits until these pods have loaded standbys since the attempt's ranks started."""

    def are_ready():
        since = run.output.partition(f"attempt {attempt}: [")[2]
        return all(f"{name} {READY}" in since for name in names)

    until(are_ready, 120, lambda: run.output)


def lose(run, pod):
    run.hold(pod)
    os.kill(run.agent(pod), signal.SIGKILL)


def finish(local, run):
    (local.folder / "end").touch()
    return run.finish().status


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.nccl)])
def test_a_spare_becomes_node_0_warm(local, steer, backend, backend_env):
    gpus = {"gpusPerNode": 1} if backend == "nccl" else {}
    run = steer(JOINS, backend_env | {"BACKEND": backend}, [2], nodes=2, spareNodes=1, **gpus)
    run.logs("starting attempt 0").hold()  # or pod 2 might be ready first, and get a node
    await_standbys(run, 0, "node 1", "spare pod 2")
    lose(run, 0)
    device = "cuda:0" if gpus else "cpu"
    assert ranks_of(run, 1, 2) == [[rank, 2, True, device] for rank in range(2)], run.output
    assert "rankwise-store" in {one.name for one in ProcessTree().family(run.agent(2))}
    assert finish(local, run)["failures"][0]["warm"]


def test_a_job_shrinks_and_grows_warm_with_its_size_in_the_arguments(local, steer):
    command = ["torchrun", "--nnodes=2:3", "train.py", "$(NODE_RANK)/$(NNODES)"]
    prepare = "export RANK=9 WORLD_SIZE=9"
    spec = {"nodes": 3, "minNodes": 2, "procsPerNode": 2, "command": command, "prepare": prepare}
    run = steer("seen = sys.argv[1:]", **spec)

    def expected(nodes):
        return [[rank, 2 * nodes, True, f"{rank // 2}/{nodes}"] for rank in range(2 * nodes)]

    await_standbys(run, 0, "node 0", "node 2")
    lose(run, 1)
    assert ranks_of(run, 1, 4) == expected(2), run.output
    await_standbys(run, 1, "node 0", "node 1")
    run.hold()
    assert ranks_of(run, 2, 6) == expected(3), run.output
    finish(local, run)


@pytest.mark.extended
def test_behind_torchrun_only_a_pod_that_has_never_run_it_starts_cold(local, steer):
    command = ["bash", "-c", "torchrun --nnodes=2 train.py"]
    run = steer("seen = []", nodes=2, launch="PerNode", command=command)
    await_standbys(run, 0, "node 0", "node 1")
    run.scale(3)
    assert ranks_of(run, 1, 3) == [[0, 3, True], [1, 3, True], [2, 3, False]], run.output
    assert "node 2 starts cold: under launch: PerNode" in run.output
    await_standbys(run, 1, "node 0")
    run.scale(1)
    assert ranks_of(run, 2, 1) == [[0, 1, True]], run.output
    finish(local, run)
