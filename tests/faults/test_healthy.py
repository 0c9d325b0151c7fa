"""Healthy but awkward scripts, on real Gloo ranks. None may be stopped or blamed."""

import textwrap

import pytest

from rankwise.coordinator.vigil import DEADLOCK_SECONDS
from tests.support import jobs

HEAD = f"""\
import torch, torch.distributed as dist
LONG = {DEADLOCK_SECONDS + 2}
one = torch.ones(1)
def ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)
"""
INIT = "dist.init_process_group('gloo')\n"
END = "\ndist.is_initialized() and dist.destroy_process_group()\n"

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
            lambda: dist.all_reduce(torch.ones(1), group=groups[0], async_op=True),
            lambda: dist.broadcast(torch.ones(1), 0, group=groups[1], async_op=True),
        ]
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
        store = dist.distributed_c10d._get_default_store()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.PrefixStore("2", store), rank=RANK, world_size=4)
        others = dist.new_group([1, 2, 3])
        time.sleep(LONG * (RANK == 1))
        RANK and dist.barrier(others)
        dist.all_reduce(one)
    """,
}
# These last longer than their hangTimeoutSeconds, and must not look stalled at all.
PATIENCE = 10
MOVING = {
    "a point-to-point pipeline": """
        for _ in range(12):
            RANK > 0 and dist.recv(one, RANK - 1)
            time.sleep(1 if RANK == 0 else 0)
            RANK < 3 and dist.send(one, RANK + 1)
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


def run_whole(local, source, **policy):
    job = jobs.script(source, nodes=2, procsPerNode=2, failurePolicy={"maxRestarts": 0, **policy})
    assert local.run(job).status["failures"] == []


@pytest.mark.parametrize("body", WAITING.values(), ids=WAITING)
def test_a_long_wait_is_no_deadlock(local, body):
    run_whole(local, HEAD + INIT + textwrap.dedent(body) + END)


def test_a_long_start_is_no_deadlock(local):
    run_whole(local, HEAD + "time.sleep(LONG * (RANK == 2))\n" + INIT + "dist.barrier()" + END)


@pytest.mark.parametrize("body", MOVING.values(), ids=MOVING)
def test_slow_progress_is_no_hang(local, body):
    run_whole(local, HEAD + INIT + textwrap.dedent(body) + END, hangTimeoutSeconds=PATIENCE)
