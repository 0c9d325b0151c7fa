import subprocess
import sys

import pytest

from rankwise.agent.monitor.launcher import LauncherCheck, reason_never_to_start
from rankwise.launchers import torchrun
from rankwise.protocol.identity import NodePosition

ENV = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "10.0.0.1"}


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        ("", {}, None),
        ("--rdzv-backend=c10d --rdzv-endpoint=10.0.0.1:29500 --node-rank=0", {}, None),
        ("--nnodes=1 --standalone", {}, None),  # it may be a step before the training
        ("--nnodes=1:4", {}, None),
        ("--master_addr=localhost", {"PET_MASTER_ADDR": "127.0.0.1"}, None),  # local mode
        ("--master_addr=localhost", {}, "--master-addr=localhost"),
        ("--standalone", {}, "--standalone"),
        ("--nnodes 3", {}, "--nnodes=3, but the job has 2 nodes"),
        ("--rdzv_backend c10d --rdzv_endpoint=[::1]:29500", {}, "--rdzv-endpoint=[::1]:29500"),
        ("--rdzv_backend c10d --rdzv_endpoint=", {}, "--rdzv-endpoint=,"),
        ("--node_rank 0", {}, "--node-rank=0 on node 1"),
    ],
)
@pytest.mark.parametrize("program", ["python3 /bin/torchrun", "python -m torch.distributed.run"])
def test_only_a_torchrun_that_is_sure_to_wait_in_vain_is_refused(program, flags, env, named):
    launch = torchrun.in_process(f"{program} {flags} train.py".split(), ENV | env)
    reason = reason_never_to_start(launch, NodePosition(1, 2, 1), ENV | env)
    assert reason is None if named is None else named in reason


@pytest.mark.parametrize("has_original_size", [True, False])
def test_a_size_that_the_job_may_get_back_to_is_only_warned_of(
    tmp_path, monkeypatch, has_original_size
):
    logged = []  # the real log writes from another thread, at some later moment
    monkeypatch.setattr("rankwise.agent.monitor.launcher.log", logged.append)
    (tmp_path / "torchrun").write_text("print(flush=True); input()")
    command = [sys.executable, tmp_path / "torchrun", "--nnodes=3", "train.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=ENV, **pipes) as launcher:
        launcher.stdout.readline()
        verdict = LauncherCheck(NodePosition(1, 2, 1), has_original_size).check(launcher.pid, 0)
        launcher.kill()
    assert (verdict is not None) == has_original_size
    assert ("cannot start while the job has 2 nodes" in "".join(logged)) != has_original_size
