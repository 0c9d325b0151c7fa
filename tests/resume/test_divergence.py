"""A state that has turned NaN leaves the last good snapshot and checkpoint in place."""

import re

import pytest

from rankwise.protocol.checkpoints import MANIFEST, read_manifest
from tests.support import jobs
from tests.support.kept_training import EVERY_STEP
from tests.support.waiting import until

# Once the file `weights` or `loss` exists, that turns NaN on rank 1. The file `crash` ends the
# first attempt, and the second only says what it has restored.
SCRIPT = f"""
    {jobs.IMPORT_TORCH}
    import pathlib, rankwise
    control = pathlib.Path(os.environ["CONTROL"])
    dist.init_process_group("gloo")
    if (control / "no-memory").exists():  # so checkpoints are written straight from the weights
        os.posix_fallocate = lambda *_: open("/dev/full", "wb", 0).write(b"x")
    model = torch.nn.Linear(4, 4)
    model.register_buffer("mask", torch.full((4,), -torch.inf))
    state = rankwise.keep(model=model)
    print("goes on from step", state.step, "with", model.weight.isnan().sum().item(), "NaNs")
    has_gone_bad = False
    while not ATTEMPT:
        assert not (control / "crash").exists()
        bad = RANK == 1 and next((it for it in ("weights", "loss") if (control / it).exists()), 0)
        if bad == "weights":
            for weight in model.parameters():
                weight.data.fill_(torch.nan)
        if bad == "loss":
            rankwise.report(loss=torch.nan)
        if bad and not has_gone_bad:
            has_gone_bad = True
            print("bad from step", state.step + 1, flush=True)
        dist.barrier(), time.sleep(0.02)
        state.commit()
        print("step", state.step, flush=True)
    dist.destroy_process_group()
"""


def checkpoints(folder):
    """Whether each whole checkpoint is in doubt, by its step."""
    try:
        found = [read_manifest(path.parent) for path in folder.glob(f"volume/*/*/{MANIFEST}")]
    except (OSError, ValueError):  # one is being written or deleted
        return {}
    return {manifest.snapshot.step: manifest.is_in_doubt for manifest in found}


def go_bad(local, what):
    """Returns a running job, and the step from which it is bad."""
    env = [EVERY_STEP, {"name": "CONTROL", "value": str(local.folder)}]
    checkpoint = {"path": str(local.folder / "volume"), "everySeconds": 1, "keep": 1}
    policy = {"warmRestart": False, "stopGraceSeconds": 6}
    job = jobs.script(SCRIPT, procsPerNode=2, env=env, checkpoint=checkpoint, failurePolicy=policy)
    run = local.start(job)
    until(lambda: checkpoints(local.folder), 120, lambda: run.output)
    (local.folder / what).touch()
    run.wait_for(r"bad from step \d+")
    return run, int(re.findall(r"bad from step (\d+)", run.output)[0])


@pytest.mark.parametrize("has_memory", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_restart_goes_back_to_the_last_good_weights(local, has_memory):
    if not has_memory:
        (local.folder / "no-memory").touch()
    run, bad = go_bad(local, "weights")
    run.logs("weights are NaN")
    run.wait_for(f"step {bad + 80}")  # for longer than everySeconds
    (local.folder / "crash").touch()
    run.finish()
    steps = re.findall(r"goes on from step (\d+) with 0 NaNs", run.output)
    assert len(steps) == 4
    assert 0 < int(steps[-1]) < bad
    assert max(checkpoints(local.folder)) < bad
    assert "rank 1's weights are NaN" in run.warnings["Diverged"]
    assert ("NoSnapshots" in run.warnings) != has_memory


@pytest.mark.extended
def test_a_planned_stop_writes_no_bad_weights(local):
    run, bad = go_bad(local, "weights")
    run.ctrl_c()
    run.process.wait(120)
    assert max(checkpoints(local.folder)) < bad, run.output


@pytest.mark.extended
def test_with_only_its_loss_in_doubt_a_job_gets_checkpoints_beside_the_last_good_one(local):
    _, bad = go_bad(local, "loss")

    def has_both():
        found = checkpoints(local.folder)
        return len(found) == 2 and max(found) > bad + 80 and found

    found = until(has_both, 120, lambda: f"{checkpoints(local.folder)}")
    assert [found[step] for step in sorted(found)] == [False, True]
    assert min(found) < bad


# Once the file `bad` exists, the weights are finite but every loss is NaN, and no step is taken.
# The loss is never logged. The file `crash` ends the first attempt.
SKIPS_EVERY_STEP = """
    import rankwise, torch
    control, has_scaler = os.environ["CONTROL"], os.environ["SKIPPER"] == "scaler"
    model, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", 4.0, enabled=has_scaler)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, fused=has_scaler)
    state = rankwise.keep(model=model, optimizer=optimizer, scaler=scaler)
    print("goes on from step", state.step)
    while ATTEMPT or not os.path.exists(f"{control}/crash"):
        if os.path.exists(f"{control}/bad") and model.weight.max() < 1e38:
            model.weight.data.fill_(3e38)
            print("bad from step", state.step + 1)
        optimizer.zero_grad()
        loss = model(torch.ones(4)).softmax(0)[0]
        scaler.scale(loss).backward()
        if has_scaler or loss.isfinite():
            scaler.step(optimizer), scaler.update()
        time.sleep(0.02)
        state.commit()
    sys.exit(1)
"""


@pytest.mark.parametrize("skipper", ["scaler", pytest.param("script", marks=pytest.mark.extended)])
def test_skipped_steps_leave_the_last_good_checkpoint_also_after_a_restart(local, skipper):
    checkpoint = {"path": str(local.folder / "volume"), "everySeconds": 1, "keep": 1}
    job = jobs.script(SKIPS_EVERY_STEP, checkpoint=checkpoint, failurePolicy={"warmRestart": False})
    run = local.start(job, CONTROL=str(local.folder), SKIPPER=skipper)
    until(lambda: checkpoints(local.folder), 120, lambda: run.output)
    (local.folder / "bad").touch()
    bad = int(re.findall(r"bad from step (\d+)", run.wait_for(r"bad from step \d+").output)[0])

    def beyond(step):
        found = checkpoints(local.folder)
        return 0 < len(found) <= 2 and max(found) > step and found

    until(lambda: beyond(bad), 120, lambda: run.output)
    (local.folder / "crash").touch()
    run.wait_for(r"goes on from step \d+", 2)
    restored = int(re.findall(r"goes on from step (\d+)", run.output)[-1])
    found = until(lambda: beyond(restored + 120), 120, lambda: run.output)
    assert [(step < bad, found[step]) for step in sorted(found)] == [(True, False), (False, True)]


@pytest.mark.extended
def test_a_state_that_cannot_be_had_once_costs_only_one_checkpoint(local):
    source = """
        import rankwise, torch
        os.posix_fallocate = lambda *_: open("/dev/full", "wb", 0).write(b"x")
        class Flaky(torch.nn.Linear):
            def state_dict(self):
                if os.path.exists(os.environ["FAIL"]):
                    os.remove(os.environ["FAIL"])
                    print("fails at step", state.step)
                    raise RuntimeError("out of memory")
                return super().state_dict()
        state = rankwise.keep(model=Flaky(4, 4))
        while True:
            time.sleep(0.02)
            state.commit()
    """
    checkpoint = {"path": str(local.folder / "volume"), "everySeconds": 1}
    run = local.start(jobs.script(source, checkpoint=checkpoint), FAIL=str(local.folder / "fail"))
    until(lambda: checkpoints(local.folder), 120, lambda: run.output)
    (local.folder / "fail").touch()
    step = int(re.findall(r"fails at step (\d+)", run.wait_for(r"fails at step \d+").output)[0])
    until(lambda: max(checkpoints(local.folder), default=0) > step, 120, lambda: run.output)
