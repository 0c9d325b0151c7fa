"""What real ranks measure of their own steps, and that measuring changes nothing for a script."""

import json
import re
from pathlib import Path

import pytest

from tests.support.jobs import IMPORT_TORCH, script

SETUPS = Path(__file__).with_name("setups.py").read_text()
# Every step is timed, and the script can see the result.
PREAMBLE = f"""
import dataclasses, gc, json, traceback
from rankwise.splits import timer as timing, window
[timer] = [one for one in gc.get_objects() if isinstance(one, timing.StepTimer)]
timing.is_timed = lambda step, share: True
{IMPORT_TORCH}
from setups import BACKEND, Training

def measure(name, training, work, loader=0.0):
    training.run(lambda step: 0.0, 3)
    timer._window = window.Window()
    training.run(lambda step: work, 13, loader)
    split = timer.split(RANK)
    print("split", name, json.dumps(split and dataclasses.asdict(split)))
"""


def splits_of(local, backend, env, source):
    """Runs the source on two ranks, and returns their splits by name and rank."""
    job = script(
        PREAMBLE + source + "\ndist.destroy_process_group()",
        files={"setups.py": SETUPS},
        failurePolicy={"maxRestarts": 0},
        **{"gpusPerNode" if backend == "nccl" else "procsPerNode": 2},
    )
    output = local.run(job, BACKEND=backend, **env).output
    found = re.findall(r"^\[rank (\d)\] split (\S+) (.*)$", output, re.M)
    return {(name, int(rank)): json.loads(split) for rank, name, split in found}


def assert_rank_0_waits_for(part, splits, name):
    """Rank 1 spends 60 ms more on that part. A busy machine can only add to each time."""
    quick, slow = splits[name, 0], splits[name, 1]
    assert None not in (quick, slow), name
    assert slow[part] > max(0.045, quick[part] + 0.03), (name, quick, slow)
    assert quick["peers"] > max(0.03, slow["peers"]), (name, quick, slow)
    assert quick["role"] == slow["role"]


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("gloo", marks=pytest.mark.extended),
        pytest.param("nccl", marks=pytest.mark.nccl),
    ],
)
def test_a_wait_for_a_slow_peer_is_told_from_work(local, backend, backend_env):
    source = """
for way in "ddp", "fsdp":
    measure(way, Training(way), 0.06 * RANK)
"""
    splits = splits_of(local, backend, backend_env, source)
    assert_rank_0_waits_for("work", splits, "ddp")
    assert_rank_0_waits_for("work", splits, "fsdp")


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.nccl)])
def test_plain_collectives_loaders_and_pipelines(local, backend, backend_env):
    ways = ["plain", "async"]
    source = f"""
for way in {[*ways, "functional", "pipeline"]}:
    measure(way, Training(way), 0.06 * RANK)
measure("loader", Training("buffers"), 0.0, loader=0.06 * RANK)
"""
    splits = splits_of(local, backend, backend_env, source)
    for way in ways:
        assert_rank_0_waits_for("work", splits, way)
    assert_rank_0_waits_for("loader", splits, "loader")
    assert splits["pipeline", 0]["role"] != splits["pipeline", 1]["role"]
    assert splits["functional", 0] is splits["functional", 1] is None  # its waits cannot be seen


@pytest.mark.extended
def test_loading_that_the_gpu_does_not_wait_for_is_no_wait(local, stand_in):
    source = """
training = Training("ddp")
for _ in range(12):
    training.step(0.1, loader=0.03)
    ahead = torch.cuda.Event()
    ahead.record()
    assert not ahead.query(), "the timing has made the CPU wait for the GPU"
for _ in range(12):
    ahead, behind = torch.cuda.Event(), ahead
    training.step(0.1, loader=0.03)
    ahead.record()
    behind.synchronize()
print("split ahead", json.dumps(dataclasses.asdict(timer.split(RANK))))

# The stand-in has no graphs, so the probe is only told that a capture has begun.
timer._is_capturing.__self__._captures_begun += 1
calls = []
torch.cuda.Event.record = torch.cuda.Event.query = lambda *args: calls.append(args)
training.run(lambda step: 0.0, 3)
assert not calls
"""
    split = splits_of(local, "nccl", stand_in.env, source)["ahead", 0]
    assert split["work"] >= 0.1
    assert split["loader"] < 0.015
    stand_in.assert_contexts([(0, 0), (1, 1)])


UNCHANGED = """
def outcome():
    torch.manual_seed(RANK)
    training = Training("ddp")
    training.batch = torch.randn(4)
    training.run(lambda step: 0.0, 5)
    tracebacks = []
    loss = training.model(training.batch).sum()
    loss.register_hook(lambda _: 1 / 0)
    broken = iter(torch.utils.data.DataLoader([1], collate_fn=lambda _: 1 / 0))
    for fail in loss.backward, lambda: next(broken), lambda: dist.group.WORLD.allreduce([]):
        try:
            fail()
        except Exception:
            tracebacks.append(traceback.format_exc())
    assert len(tracebacks) == 3
    return training.layers[0].weight.tolist(), tracebacks

timed = outcome()
assert timer._hooks.step
timing.is_timed = lambda step, share: False
assert outcome() == timed and not timer._hooks.step
"""


def test_timing_changes_no_result_and_no_traceback(local):
    splits_of(local, "gloo", {}, UNCHANGED)


COMPILED = """
from torch._dynamo import utils
from torch._dynamo.convert_frame import input_codes

def compiled_whole(way):
    training = Training(way)
    training.model = torch.compile(training.model, backend="aot_eager")
    return training

def compiled_inside():
    training = Training("plain")
    model = torch.compile(training.model, backend="aot_eager")
    training.way, training.model = "ddp", torch.nn.parallel.DistributedDataParallel(model)
    return training

def compiled_with_backward():
    training = Training("plain")

    @torch.compile(backend="aot_eager")
    def gradients():
        next(training.batches)
        training.model(training.batch).sum().backward()
        dist.broadcast(training.batch, 0, async_op=True).wait()

    def step(work, loader):
        training.layers[0].seconds = work
        training.optimizer.zero_grad()
        gradients()
        dist.barrier()
        training.optimizer.step()

    training.step = step
    return training

for name, training in {
    "ddp": compiled_whole("ddp"),
    "fsdp": compiled_whole("fsdp"),
    "inside": compiled_inside(),
    "backward": compiled_with_backward(),
}.items():
    timing.is_timed = lambda step, share: COMPILES_WHILE_TIMED
    Training("plain").run(lambda step: 0.0, 4)
    training.run(lambda step: 0.0, 4)
    compiled = utils.counters["frames"]["total"]
    timing.is_timed = lambda step, share: step % 8 != 0
    measure(name, training, 0.06 * RANK)
    assert utils.counters["frames"]["total"] == compiled > 0, name
    assert not [code for code in input_codes.seen if code() and "/splits/" in code().co_filename]
    torch.compiler.reset()
"""


@pytest.mark.extended
@pytest.mark.parametrize("while_timed", [False, True])
def test_compiled_models_are_timed_and_not_compiled_again(local, while_timed):
    splits = splits_of(local, "gloo", {}, f"COMPILES_WHILE_TIMED = {while_timed}{COMPILED}")
    for name in ("ddp", "fsdp", "inside", "backward"):
        assert_rank_0_waits_for("work", splits, name)
