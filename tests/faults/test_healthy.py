"""Healthy but awkward scripts, on real Gloo and NCCL ranks. None may be stopped or blamed."""

import textwrap

import pytest

from rankwise.coordinator.hang_detector import DEADLOCK_SECONDS
from tests.support import jobs
from tests.support.ddp import IMPORT_DYNAMO

HEAD = f"""\
{jobs.IMPORT_TORCH}
LONG = {DEADLOCK_SECONDS + 2}
BACKEND, DEVICE = ("nccl", "cuda") if torch.cuda.is_available() else ("gloo", "cpu")
assert BACKEND == os.environ["BACKEND"]
DEVICE == "cuda" and torch.cuda.set_device(RANK % 2)
one = torch.ones(1, device=DEVICE)
def ddp():
    {IMPORT_DYNAMO}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(DEVICE))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)
"""
INIT = "dist.init_process_group(BACKEND)\n"
# Only a rank's probe can carry its metric to the job's status. The metric comes last, so it shows
# that the probe was running until the end, and hides none of the script's pauses.
END = """
one.item()
dist.is_initialized() and dist.destroy_process_group()
import rankwise
rankwise.report(**{f"rank {RANK} was probed": 1})
"""

# In these, some ranks wait for long enough that their collectives are compared.
WAITING = {
    "a long evaluation on rank 0": """
        dist.all_reduce(one)
        until = time.monotonic() + LONG * (RANK == 0)
        while time.monotonic() < until:
            torch.randn(64, 64).inverse()
        dist.barrier()
    """,
    "a long checkpoint on rank 0, after the others have exited": """
        dist.gather(one, [one.clone() for _ in range(4)] if RANK == 0 else None)
        time.sleep(LONG * (RANK == 0))
    """,
    "uneven inputs under Join": """
        model, optimizer = ddp()
        with model.join():
            for step in range(2 + RANK):
                time.sleep(LONG * (step == 4))
                model(one).sum().backward()
                optimizer.step()
    """,
    "subgroups that make different calls": """
        first, second = dist.new_group([0, 1]), dist.new_group([2, 3])
        time.sleep(LONG * (RANK % 2))
        dist.all_reduce(one, group=first) if RANK < 2 else dist.broadcast(one, 3, group=second)
        dist.barrier()
    """,
    "asynchronous collectives in a cycle": """
        groups = [dist.new_group(), dist.new_group()]
        calls = [
            lambda: dist.all_reduce(one.clone(), group=groups[0], async_op=True),
            lambda: dist.broadcast(one.clone(), 0, group=groups[1], async_op=True),
        ]
        [call().wait() for call in calls]  # NCCL's first call in a group blocks
        early = calls[RANK % 2]()
        time.sleep(LONG)
        calls[1 - RANK % 2]().wait(), early.wait()
    """,
    "a member that exits once it has done its part": """
        time.sleep(LONG * (RANK == 2))
        dist.gather(one, [one.clone() for _ in range(4)] if RANK == 0 else None)
    """,
    "a second group under the first one's name": """
        dist.barrier()
        store = dist.PrefixStore("2", dist.distributed_c10d._get_default_store())
        dist.destroy_process_group()
        dist.init_process_group(BACKEND, store=store, rank=RANK, world_size=4)
        others = dist.new_group([1, 2, 3])
        time.sleep(LONG * (RANK == 1))
        RANK and dist.barrier(others)
        dist.all_reduce(one)
    """,
    "a second world that one node reaches long before the other": """
        dist.barrier()
        store = dist.PrefixStore("2", dist.distributed_c10d._get_default_store())
        dist.destroy_process_group()
        time.sleep(LONG * (RANK > 1))
        dist.init_process_group(BACKEND, store=store, rank=RANK, world_size=4)
        dist.all_reduce(one), dist.all_reduce(one)
    """,
    "a slow start before the first collective": """
        time.sleep(LONG * (RANK == 3))
        model, optimizer = ddp()
        model(one).sum().backward()
    """,
    "uneven evaluation": """
        dist.barrier()
        for batch in range(RANK):
            time.sleep(LONG / 3)
            one.sum().item()
        dist.all_gather_object([None] * 4, "a score" * (RANK + 1))
        received, sizes = one.new_zeros(4 * (RANK + 1)), [RANK + 1] * 4
        dist.all_to_all_single(received, one.new_ones(10), sizes, [1, 2, 3, 4])
    """,
    "a collective in an except block, while a peer is slow": """
        dist.all_reduce(one)
        time.sleep(LONG * (RANK == 1))
        try:
            1 / (RANK != 2)
            dist.barrier()
        except ZeroDivisionError:
            dist.barrier()
        try:
            next(iter(()))
        except StopIteration:
            time.sleep(LONG * (RANK == 3))
            dist.destroy_process_group()
    """,
    "FSDP2 with a slow rank": f"""
        {IMPORT_DYNAMO}
        from torch.distributed.fsdp import fully_shard
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(DEVICE)
        mesh = dist.init_device_mesh(DEVICE, (4,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            loss = model(torch.ones(2, 8, device=DEVICE)).sum()
            time.sleep(LONG * ((step, RANK) == (2, 1)))
            loss.backward(), optimizer.step(), loss.item()
    """,
    "a pipeline of batched sends, whose first stage pauses and ends early": """
        def transfer(operation, peer):
            for work in dist.batch_isend_irecv([dist.P2POp(operation, one, peer)]):
                work.wait()
        dist.barrier()
        for step in range(8):
            time.sleep(LONG * ((step, RANK) == (5, 0)))
            transfer(dist.irecv, RANK - 1) if RANK else one.fill_(step)
            RANK < 3 and transfer(dist.isend, RANK + 1)
            assert one.item() == step
            step % 3 == 1 and dist.broadcast(one, 3)
    """,
}
# These last longer than their hangTimeoutSeconds, and must not look stalled at all.
HANG_TIMEOUT = 10
MOVING = {
    "a point-to-point pipeline": """
        for _ in range(12):
            RANK > 0 and dist.recv(one, RANK - 1)
            time.sleep(1 if RANK == 0 else 0)
            RANK < 3 and dist.send(one, RANK + 1)
            one.item()
    """,
    "gradient accumulation": """
        model, optimizer = ddp()
        for _ in range(4):
            with model.no_sync():
                for _ in range(3):
                    model(one).sum().backward()
                    time.sleep(1)
            model(one).sum().backward()
            optimizer.step()
    """,
    "no optimizer": """
        for _ in range(12):
            time.sleep(RANK == 1)
            dist.all_reduce(one)
    """,
    "no collectives": "time.sleep(12)",
    "ranks that finish at different times, while the others wait": """
        import rankwise
        for step in range(12 * (RANK == 3)):
            rankwise.report(step)
            time.sleep(1)
        dist.barrier()
    """,
}

# These jobs never restart, so preparing for a warm one would only cost CPU. It stays on for the
# scripts that make progress for long enough that their agents may start standbys.
WITH_WARM_RESTART = {MOVING["no optimizer"], MOVING["gradient accumulation"]}

# These run on NCCL in a usual run. The others run there only with --extended.
USUAL_ON_NCCL = {
    "a long evaluation on rank 0",
    "a second world that one node reaches long before the other",
    "a collective in an except block, while a peer is slow",
    "FSDP2 with a slow rank",
    "a pipeline of batched sends, whose first stage pauses and ends early",
    "a point-to-point pipeline",
}
# Written for what NCCL does, so these run on Gloo only with --extended.
EXTENDED_ON_GLOO = {
    "a slow start before the first collective",
    "uneven evaluation",
    "FSDP2 with a slow rank",
    "a pipeline of batched sends, whose first stage pauses and ends early",
}


def on_both_backends(scripts):
    """Parametrizes a test with the `body` of each script, on each `backend`."""
    params = []
    for name, body in scripts.items():
        on_gloo = [pytest.mark.extended] * (name in EXTENDED_ON_GLOO)
        on_nccl = [pytest.mark.nccl] + [pytest.mark.extended] * (name not in USUAL_ON_NCCL)
        params.append(pytest.param("gloo", body, marks=on_gloo, id=f"gloo-{name}"))
        params.append(pytest.param("nccl", body, marks=on_nccl, id=f"nccl-{name}"))
    return pytest.mark.parametrize(("backend", "body"), params)


@pytest.fixture
def run_healthy_job(local, backend, backend_env, body):
    """Runs a script on 2 nodes x 2 ranks, and checks that it was watched and was left alone."""

    def run(source, **policy):
        spec = {"nodes": 2, "procsPerNode": 2, "gpusPerNode": 2 * (backend == "nccl")}
        policy |= {"maxRestarts": 0, "warmRestart": body in WITH_WARM_RESTART}
        job = jobs.script(source, failurePolicy=policy, **spec)
        status = local.run(job, BACKEND=backend, **backend_env).status
        assert status["failures"] == []
        metrics = (status.get("progress") or {}).get("metrics")
        assert metrics == {f"rank {rank} was probed": 1 for rank in range(4)}

    return run


@on_both_backends(WAITING)
def test_a_long_wait_is_no_deadlock(run_healthy_job, body):
    run_healthy_job(HEAD + INIT + textwrap.dedent(body) + END)


@on_both_backends({"before init_process_group": "time.sleep(LONG * (RANK == 2))\n"})
def test_a_long_start_is_no_deadlock(run_healthy_job, body):
    run_healthy_job(HEAD + body + INIT + "dist.barrier()" + END)


@on_both_backends(MOVING)
def test_slow_progress_is_no_hang(run_healthy_job, body):
    run_healthy_job(HEAD + INIT + textwrap.dedent(body) + END, hangTimeoutSeconds=HANG_TIMEOUT)
