"""Beside the real torchrun, and under it."""

import json

from rankwise.agent.setup.ports import Reservation
from tests.support import jobs, nvidia
from tests.support.nvidia import H100, RTX_4090

DUMP = """
import json, os, sys
with open(f"{sys.argv[1]}-{os.environ['RANK']}.json", "w") as file:
    json.dump({**os.environ, "argv": sys.argv[2:], "python": sys.executable}, file)
"""
# Each launcher picks its own values for these.
ITS_OWN = {
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "TEST_RUN",
}


def test_a_rank_gets_everything_that_torchrun_would_give_it(local, tmp_path):
    (tmp_path / "dump.py").write_text(DUMP)
    reserved = Reservation()
    flags = ["--nnodes=2", "--nproc_per_node", "2", "--max-restarts=3", "--role=trainer"]
    flags += ["--master-addr=127.0.0.1", f"--master-port={reserved.port}"]
    arguments = ["a b", "${local_rank}"]
    theirs = [
        local.spawn("torchrun", *flags, f"--node-rank={node}", "dump.py", "theirs", *arguments)
        for node in range(2)
    ]
    local.run(jobs.manifest(nodes=2, command=["torchrun", *flags, "dump.py", "ours", *arguments]))
    for run in theirs:
        run.finish()

    for rank in range(4):
        expected, ours = (
            json.loads((tmp_path / f"{whose}-{rank}.json").read_text())
            for whose in ("theirs", "ours")
        )
        del expected["TORCHELASTIC_SIGNALS_TO_HANDLE"]  # a note from torchrun to itself
        assert expected.keys() - ours.keys() == set()
        different = {name for name in expected if ours[name] != expected[name]} - ITS_OWN
        assert different - {"OMP_NUM_THREADS"} == {"TORCHELASTIC_USE_AGENT_STORE"}
        assert ours["argv"] == ["a b", str(rank % 2)]


PRETENDS_TO_HAVE_GPUS = """
import os, types, torch, rankwise
local_rank = os.environ["LOCAL_RANK"]
os.environ["NODE_RANK"] = local_rank  # which machine the stand-in nvidia-smi describes
os.environ["CUDA_VISIBLE_DEVICES"] = shown = os.environ.get("SHOWN", local_rank)
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.set_device = lambda index: None
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=f"GPU-{shown}")
ctx = rankwise.init(backend="gloo")
os.write(1, f"{ctx.rank} {ctx.device} {os.environ.get('NCCL_IB_DISABLE')}\\n".encode())
torch.distributed.destroy_process_group()
"""


def under_torchrun(local, tmp_path, source=PRETENDS_TO_HAVE_GPUS, **env):
    (tmp_path / "train.py").write_text(source)
    reserved = Reservation()
    flags = ["--nproc-per-node=2", f"--master-port={reserved.port}"]
    run = local.spawn("torchrun", *flags, "train.py", **env)
    run.process.wait()
    return run


def test_init_spreads_one_machines_nccl_flags_and_accepts_one_gpu_shown_to_each_rank(
    local, tmp_path
):
    old = nvidia.machine([RTX_4090] * 2, "535.183.01")
    path = nvidia.install(tmp_path, nvidia.machine([H100] * 2), nodes={"1": old})
    output = under_torchrun(local, tmp_path, PATH=path).finish().output
    assert {"0 cuda:0 1", "1 cuda:0 1"} <= set(output.splitlines())
    assert output.count(f"{RTX_4090} on driver 535.183.01") == 2


def test_init_refuses_two_ranks_that_are_shown_the_same_gpu(local, tmp_path):
    output = under_torchrun(local, tmp_path, SHOWN="0").finish(code=1).output
    assert "both see only 1 GPU, and it is the same one" in output


def test_init_warns_of_idle_gpus_where_the_launcher_gives_no_local_world(local, tmp_path):
    source = PRETENDS_TO_HAVE_GPUS.replace("lambda: 1", "lambda: 4")
    source = source.replace("ctx =", 'del os.environ["LOCAL_WORLD_SIZE"]\nctx =')
    output = under_torchrun(local, tmp_path, source, SHOWN="0,1,2,3").finish().output
    assert output.count("UserWarning: this machine has 4 GPUs and 2 ranks") == 2
