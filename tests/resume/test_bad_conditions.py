"""Volumes and checkpoints that are in a bad state give a clear message, and lose nothing."""

import glob
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from rankwise.protocol.checkpoints import MANIFEST
from tests.support import jobs
from tests.support.kept_training import EVERY_STEP
from tests.support.local import LocalRuns
from tests.support.waiting import until

# It counts its steps in a tensor, until the file $END exists.
COUNTS = f"""
    {jobs.IMPORT_TORCH}
    import rankwise
    count = torch.zeros(int(os.environ.get("SIZE", 2**18)))
    state = rankwise.keep(count=count)
    print("goes on from", state.step, "with", int(count[-1]))
    while not os.path.exists(os.environ["END"]):
        assert not os.path.exists(f"{{os.environ['END']}}-fail-after-{{state.step}}")
        count += 1
        time.sleep(0.05), state.commit(), print("took", state.step)
"""
NO_BACKOFF = {"RANKWISE_TEST_MAX_BACKOFF_SECONDS": "0"}


def counts(**spec):
    return jobs.script(COUNTS, env=[EVERY_STEP], **spec)


def whole_checkpoints(folder):
    """The step and the folder of each, from the oldest."""
    # Unlike `Path.glob`, this passes over a folder that the job deletes meanwhile.
    folders = (Path(file).parent for file in glob.glob(f"{folder}/**/{MANIFEST}", recursive=True))
    return sorted((int(folder.name.split("-")[1]), folder) for folder in folders)


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory):
    """The folder of a job that has written several checkpoints, of which it keeps two."""
    local = LocalRuns(tmp_path_factory.mktemp("finished"))
    volume, seen = local.folder / "volume", set()
    job = counts(checkpoint={"path": str(volume), "everySeconds": 1})
    try:
        run = local.start(job, END=str(local.folder / "end"))
        until(lambda: seen.update(whole_checkpoints(volume)) or len(seen) >= 3, 120)
        (local.folder / "end").touch()
        return Path(run.finish().status["checkpoint"]["path"])
    finally:
        local.close()


@pytest.fixture
def earlier(finished_job, local):
    return shutil.copytree(finished_job, local.folder / "earlier")


def start_from(local, folder, code=0, **env):
    job = counts(checkpoint={"from": str(folder)}, failurePolicy={"maxRestarts": 0})
    return local.run(job, code, END="/", **NO_BACKOFF, **env)


@pytest.mark.xdist_group("finished_job")
def test_a_damaged_checkpoint_costs_no_restart_and_the_one_before_is_used(local, earlier):
    (older, _), (_, newest) = whole_checkpoints(earlier)
    assert len(list(earlier.iterdir())) == 2, "only `keep` checkpoints are left, and nothing else"
    with (newest / "__0_0.distcp").open("r+b") as file:
        file.seek(2**19)
        file.write(b"\xff")
    run = start_from(local, earlier)
    assert run.said(f"goes on from {older} with {older}") == [0]
    assert f"{newest} is damaged: __0_0.distcp" in run.warnings["CheckpointSkipped"]
    assert run.status["restarts"] == 0


@pytest.mark.xdist_group("finished_job")
def test_a_changed_shape_fails_the_job_at_once_and_names_the_tensor(local, earlier):
    status = start_from(local, earlier, code=1, SIZE="7").status
    assert status["failures"][0]["cause"] == "Setup"
    assert "does not fit count: it had the shape [262144], and now has [7]" in status["message"]


@pytest.mark.extended
@pytest.mark.xdist_group("finished_job")
def test_a_job_does_not_start_over_if_no_checkpoint_can_be_read(local, earlier):
    for _, folder in whole_checkpoints(earlier):
        manifest = json.loads((folder / MANIFEST).read_text())
        (folder / MANIFEST).write_text(json.dumps(manifest | {"version": 2}))
    run = start_from(local, earlier, code=1)
    assert "has no usable checkpoint" in run.status["message"]
    assert "it has format version 2" in run.warnings["CheckpointSkipped"]
    assert run.said("goes on .*") == []


@pytest.mark.extended
def test_a_state_that_fails_twice_gives_way_to_an_earlier_checkpoint(local):
    volume, end = local.folder / "volume", local.folder / "end"
    job = counts(checkpoint={"path": str(volume)}, failurePolicy={"maxRestarts": 10})
    run = local.start(job, END=str(end), **NO_BACKOFF)
    [(first, _)] = until(lambda: whole_checkpoints(volume), 120, lambda: run.output)
    bad = len(run.said(r"took \d+")) + 40
    for step in range(bad, bad + 1000):
        Path(f"{end}-fail-after-{step}").touch()
    run.wait_for(f"took {bad}")
    for step in range(first + 1, bad):  # so whichever snapshot it restores is a bad one
        Path(f"{end}-fail-after-{step}").touch()
    run.wait_for(f"goes on from {first} with {first}")
    end.touch()
    assert f"goes back to {volume}" in run.finish().warnings["RolledBack"]


@pytest.mark.parametrize(
    ("options", "nodes", "problem"),
    [
        ("size=100k", 1, "No space left on device"),
        pytest.param("ro", 1, "Read-only file system", marks=pytest.mark.extended),
        pytest.param("size=10m", 2, "nodes do not share that folder", marks=pytest.mark.extended),
    ],
    ids=["full", "read-only", "unshared"],
)
def test_a_bad_volume_is_named_and_training_goes_on(local, lacking, options, nodes, problem):
    unshare = ["unshare", "--map-root-user", "--mount"]
    lacking(["mount namespaces"] if subprocess.call([*unshare, "true"]) else [])
    volume, end = local.folder / "volume", local.folder / "end"
    volume.mkdir()
    mounts = f'mount -t tmpfs -o {options} none {volume} && exec "$@"'
    entrypoint = [*unshare, "sh", "-c", mounts, "sh"]  # so each node has a volume of its own
    run = local.start(
        counts(nodes=nodes, entrypoint=entrypoint, checkpoint={"path": str(volume)}), END=str(end)
    )
    steps = len(run.logs("cannot write a checkpoint", seconds=200).said(r"took \d+"))
    run.wait_for(r"took \d+", steps + 10)
    end.touch()
    assert problem in run.finish().warnings["CheckpointFailed"]
    assert "step" not in run.status["checkpoint"]
    assert run.status["attempt"] == 0


# Its state holds up the thread that writes a checkpoint, for as long as the file `slow` exists.
WRITES_SLOWLY = """
    import threading, torch, rankwise
    def rebuild():
        while threading.current_thread().daemon and os.path.exists(os.environ["END"] + "-slow"):
            time.sleep(0.05)
    class Slow:
        def __reduce__(self):
            return rebuild, ()
    state = rankwise.keep(count=(count := torch.zeros(9)), slow={"slow": Slow()})
    print("goes on from", state.step, "with", int(count[-1]), "in pid", os.getpid())
    while not os.path.exists(os.environ["END"]):
        count += 1
        time.sleep(0.05), state.commit(), print("took", state.step)
"""


@pytest.mark.extended
def test_a_slow_write_holds_no_step_up_and_a_kill_in_it_costs_only_that_write(local):
    volume, end, slow = local.folder / "volume", local.folder / "end", local.folder / "end-slow"
    checkpoint = {"path": str(volume), "everySeconds": 1, "keep": 1}
    run = local.start(
        jobs.script(WRITES_SLOWLY, env=[EVERY_STEP], checkpoint=checkpoint), END=str(end)
    )
    until(lambda: whole_checkpoints(volume), 120, lambda: run.output)
    slow.touch()
    steps = len(run.logs("takes more than 30 s").said(r"took \d+"))
    [(last, folder)] = whole_checkpoints(volume)
    assert steps > last + 20
    os.kill(int(re.search(r"in pid (\d+)", run.output)[1]), signal.SIGKILL)
    until(lambda: re.search(r"goes on from ([1-9]\d*) with \1 ", run.output), 120)
    slow.unlink()
    until(lambda: not folder.exists(), 120, lambda: run.output)
    end.touch()
    assert run.finish().status["failures"][0]["resumedFrom"] == "Memory"
    assert list(folder.parent.iterdir()) == [whole_checkpoints(volume)[0][1]]


CANNOT_BE_PICKLED = """
    import rankwise
    state = rankwise.keep(values={"function": lambda: None})
    while not os.path.exists(f"{os.environ['END']}-{ATTEMPT}") or state.step < 30:
        time.sleep(0.02), state.commit(), print("attempt", ATTEMPT, "took", state.step)
    sys.exit(0 if ATTEMPT else 1)
"""


def test_steps_count_as_lost_after_snapshots_have_been_given_up(local):
    end = local.folder / "end"
    run = local.start(jobs.script(CANNOT_BE_PICKLED), END=str(end), **NO_BACKOFF)
    run.logs("cannot take snapshots", seconds=200)
    Path(f"{end}-0").touch()
    run.logs("has started over", seconds=200)
    Path(f"{end}-1").touch()
    [failure] = run.finish().status["failures"]
    assert failure["lostSteps"] == len(run.said(r"attempt 0 took \d+"))
