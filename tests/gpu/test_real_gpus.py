"""What only a real GPU can show. Every test here is skipped on a machine without one."""

import os

import pytest
import torch

import rankwise
from rankwise.agent import preflight
from tests.support import jobs
from tests.support.local import losses

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def test_the_preflight_sees_what_cuda_sees():
    inspection = preflight.inspect(os.environ)
    uuids = {f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(GPUS)}
    assert {gpu.uuid for gpu in inspection.gpus} == uuids
    assert [it for it in inspection.findings(ranks=GPUS, granted=GPUS) if it.cause] == []


def test_data_parallel_fails_on_a_model_left_on_the_cpu_and_wrap_prevents_it():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    batch = torch.randn(8, 4, device="cuda")
    with pytest.raises(RuntimeError, match="must have its parameters and buffers on device"):
        torch.nn.DataParallel(model, device_ids=[0, 0])(batch)
    wrapped = rankwise.Context(0, 0, 1, 1, (torch.device("cuda:0"),) * 2).wrap(model)
    assert (wrapped.device_ids, wrapped(batch).shape) == ([0, 0], (8, 4))


def test_the_quick_start_trains_on_every_gpu(local):
    job = jobs.example("quickstart.yaml")
    job["spec"] |= {"nodes": 1, "gpusPerNode": GPUS, "procsPerNode": None}
    run = local.run(job)
    for rank in range(GPUS):
        assert run.said(f"rank {rank} of {GPUS} on cuda:{rank}") == [rank]
    assert losses(run.output)[-1] < losses(run.output)[0] / 5


def test_an_nccl_job_restarts_after_a_crash(local):
    source = """
        import rankwise, torch, torch.distributed as dist
        ctx = rankwise.init()
        for step in range(5):
            if (ATTEMPT, RANK, step) == (0, ctx.world_size - 1, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            total = torch.ones(1, device=ctx.device)
            dist.all_reduce(total)
        print(dist.get_backend(), int(total.item()))
        dist.destroy_process_group()
    """
    run = local.run(jobs.script(source, nodes=GPUS, gpusPerNode=1))
    assert run.said(f"nccl {GPUS}") == [*range(GPUS)]
    assert [it["cause"] for it in run.status["failures"]] == ["Signal"]


def test_a_local_rank_past_the_gpus_never_reaches_cuda(local):
    source = "import os, rankwise; os.environ.pop('CUDA_VISIBLE_DEVICES', 0); rankwise.init()"
    run = local.spawn("python", "-c", source, RANK="99", WORLD_SIZE="100")
    assert "LOCAL_RANK is not set and RANK is 99" in run.finish(code=1).output
