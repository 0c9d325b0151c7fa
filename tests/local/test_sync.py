"""New code for real agents and ranks, given to their coordinator as `rankwise sync` gives it."""

import asyncio
import dataclasses
import re
import socket

import pytest

from rankwise.protocol import archives, channel
from rankwise.protocol.revisions import Revision
from rankwise_cli.client import pack
from rankwise_cli.client.coordinator import ask_for_revision, converse
from tests.support import jobs
from tests.support.local import coordinator_of
from tests.support.waiting import until
from tests.support.warm import READY

# A local job has `files` and no code, so the module `settings` comes with the first sync.
TRAINS = f"""
    {jobs.IMPORT_TORCH}
    import rankwise
    device = "cpu"
    if os.environ["BACKEND"] == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(os.environ["BACKEND"])
    try:
        from settings import version
    except ImportError:
        version = 0
    state = rankwise.keep(seen=(seen := dict(steps=0)))
    print(f"version {{version}} from step {{state.step}} of {{seen['steps']}}")
    while version < 2:
        dist.all_reduce(total := torch.ones(1, device=device))
        total.item()
        time.sleep(0.05)
        seen["steps"] += 1
        print(f"attempt {{ATTEMPT}} step {{seen['steps']}}")
        state.commit()
    dist.barrier()
    dist.destroy_process_group()
"""
WAITS = """
    print("attempt", ATTEMPT, "has", *sorted(set(os.listdir()) - {"train.py"}))
    time.sleep(0 if os.path.exists("end") else 600)
"""


def talk(local, run, conversation):
    port, token = coordinator_of(local, run)
    return asyncio.run(converse(socket.create_connection(("127.0.0.1", port)), token, conversation))


def packed(local, **files):
    (folder := local.folder / f"code-{len(list(local.folder.glob('code-*')))}").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return pack(folder)


def request(local, run, number, code):
    return talk(local, run, lambda one: ask_for_revision(one, Revision(number, code.digest)))


def upload(local, run, code):
    talk(local, run, lambda one: archives.send(one, code.digest, code.data))


def sync(local, run, number, **files):
    upload(local, run, code := packed(local, **files))
    until(lambda: request(local, run, number, code).attempt is not None, 60, lambda: run.output)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.extended)])
def test_each_sync_is_warm_and_repeats_no_step(local, backend, backend_env):
    job = jobs.script(TRAINS, nodes=2, failurePolicy={"maxRestarts": 0})
    job["spec"]["gpusPerNode"] = int(backend == "nccl")
    run = local.start(job, BACKEND=backend, **backend_env)
    for version in (1, 2):
        run.logs(READY, times=2 * version, seconds=240)
        sync(local, run, version, **{"settings.py": f"version = {version}"})
        run.wait_for(f"version {version} .*", times=2)
        last = re.findall(rf"attempt {version - 1} step (\d+)", run.output)[-1]
        assert run.said(f"version {version} from step {last} of {last}") == [0, 1]
    status = run.finish().status
    assert (status["attempt"], status["revision"], status["restarts"]) == (2, 2, 0)
    assert " cold" not in run.output


def test_code_that_is_missing_damaged_or_no_archive_changes_nothing(local):
    run = local.start(jobs.script(WAITS, nodes=2)).wait_for("attempt 0 has", times=2)
    code = packed(local, first="")
    with pytest.raises(channel.BROKEN):
        talk(local, run, lambda one: archives.send(one, code.digest, code.data[:-1]))
    assert request(local, run, 1, code).lacks_code
    upload(local, run, junk := dataclasses.replace(code, data=b"junk"))
    until(lambda: request(local, run, 2, junk).has_failed)
    assert "not a whole .tar.gz" in request(local, run, 2, junk).message
    assert "attempt 1" not in run.output
    sync(local, run, 3, end="")
    assert run.finish().said("attempt 1 has end") == [0, 1]


@pytest.mark.parametrize("is_conditional", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_changed_setting_is_cold_only_if_it_may_turn_an_import_off(local, is_conditional):
    (libraries := local.folder / "site-packages").mkdir()
    (libraries / "patcher.py").touch()
    source = f"""
        import rankwise
        {"if not os.path.exists('off'): " * is_conditional}import patcher
        print("attempt", ATTEMPT, "patched" * ("patcher" in sys.modules))
        for step in range(0 if ATTEMPT else 10**6):
            rankwise.report(step=step)
            time.sleep(0.02)
    """
    run = local.start(jobs.script(source), PYTHONPATH=str(libraries)).logs(READY)
    sync(local, run, 1, off="")
    assert run.finish().said("attempt 1 patched") == ([] if is_conditional else [0])
    assert ("may decide on the import of patcher" in run.output) == is_conditional
