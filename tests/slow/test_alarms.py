"""Slow and healthy scripts as whole jobs, judged by status. `make soak` runs each 20 times."""

import time
from pathlib import Path

import pytest

from tests.support.jobs import IMPORT_TORCH, script
from tests.support.waiting import until

SETUPS = Path(__file__).with_name("setups.py").read_text()
PREAMBLE = f"""
{IMPORT_TORCH}
import random
from setups import Training, compute
IS_ODD_ONE = RANK == int(os.environ["ODD_ONE"])
print("training")
"""
# Each with the reason that is to be given.
SLOW = {
    "ddp": ('Training("ddp").run(lambda step: 0.3 if IS_ODD_ONE else 0.2)', None),
    "fsdp": ('Training("fsdp").run(lambda step: 0.3 if IS_ODD_ONE else 0.2)', None),
    # On a GPU, the loading of every other batch is hidden by the work on the one before.
    "loader": ('Training("ddp").run(lambda step: 0.1, loader=0.2 * IS_ODD_ONE)', "DataLoader"),
}
# Each takes long enough for an alarm to be raised and to reach the status.
HEALTHY = {
    "warm-up, evaluation and checkpoints": """
training = Training("ddp")

def work(step):
    if IS_ODD_ONE and step % 8 == 0:
        for _ in range(10):
            next(training.batches)
            compute(0.03)
    if IS_ODD_ONE and step % 8 == 4:
        time.sleep(0.3)
    return 0.1 + IS_ODD_ONE * (3 if step == 5 else 0.1 * (step < 15))

training.run(work, 130)
""",
    "uneven batches": 'Training("ddp").run(lambda step: random.uniform(0.05, 0.25), 130)',
    "pipeline stages": 'Training("pipeline").run(lambda step: 0.15 if IS_ODD_ONE else 0.05, 120)',
    "ranks that compete for the CPU": """
import threading
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
# The odd one gets less of the core, as when it has more neighbours there.
os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 3 * IS_ODD_ONE)

def work(step):
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        pass
    return 0.0

Training("ddp").run(work, 200)
""",
}


def pytest_generate_tests(metafunc):
    """Repeats each script --rounds times, with the other rank as the odd one each time."""
    names = SLOW if metafunc.function is test_a_slow_rank_is_named else HEALTHY
    params = [
        pytest.param(
            name,
            backend,
            turn % 2,
            marks=[pytest.mark.nccl] * (backend == "nccl")
            + [pytest.mark.extended] * ((name, backend) != ("ddp", "gloo")),
            id=f"{backend}-{name}-{turn}",
        )
        for turn in range(metafunc.config.getoption("--rounds"))
        for backend in ("gloo", "nccl")
        for name in names
    ]
    metafunc.parametrize(("name", "backend", "odd_one"), params)


def start(local, source, backend, env, odd_one):
    job = script(
        PREAMBLE + source + "\ndist.destroy_process_group()",
        nodes=2,
        gpusPerNode=int(backend == "nccl"),
        files={"setups.py": SETUPS},
        failurePolicy={"maxRestarts": 0},
    )
    return local.steer(job, BACKEND=backend, ODD_ONE=str(odd_one), **env)


def slow_ranks(run):
    status = run.status if run.result.exists() else {}
    return status.get("progress", {}).get("slowRanks")


def test_a_slow_rank_is_named(local, name, backend, backend_env, odd_one, record_property):
    source, reason = SLOW[name]
    run = start(local, source, backend, backend_env, odd_one).wait_for("training", 2)
    started = time.monotonic()
    [slow] = until(lambda: slow_ranks(run), 120, lambda: run.output)
    record_property("seconds", round(time.monotonic() - started, 1))
    assert (slow["rank"], slow["nodeName"], slow.get("reason")) == (odd_one, "localhost", reason)
    assert slow["factor"] >= 1.2


def test_a_healthy_script_raises_no_alarm(local, name, backend, backend_env, odd_one):
    run = start(local, HEALTHY[name], backend, backend_env, odd_one)
    until(lambda: slow_ranks(run) or run.process.poll() is not None, 240, lambda: run.output)
    assert not slow_ranks(run)
    run.finish()
