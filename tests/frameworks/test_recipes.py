"""The recipes that show the same in local mode. tests/cluster has the others."""

import re
import select
import socket

import pytest

from tests.support import recipes
from tests.support.trackers import offline_wandb

# Lets TensorBoard's and W&B's threads write what the crash then makes the job repeat.
SLOWLY = "    import time; time.sleep(0.02)\n"


@pytest.fixture
def run(local):
    """Runs a block locally, with the test's own folders in place of its volumes."""

    def run_block(block, **env):
        block = re.sub(r"(?<=[ =])/(data|results)\b", rf"{local.folder}/\1", block)
        block = block.replace("--detach ", "").replace("rankwise run", "rankwise run --local")
        return local.spawn("bash", "-ec", block, IMAGE="image", **env).finish()

    return run_block


def test_the_pages_python_is_that_of_the_examples():
    scripts = [file.read_text() for file in recipes.EXAMPLES.glob("*.py")]
    blocks = re.findall(r"```python\n(.*?)```", recipes.PAGE, re.S)
    assert blocks
    assert [block for block in blocks if not any(block in script for script in scripts)] == []


@pytest.mark.extended
def test_a_model_is_downloaded_once_and_then_read_offline(local, run):
    recipes.copy_examples(local.folder)
    loader, filling, scoring = recipes.commands("Datasets")
    [home] = re.findall(r"HF_HOME=\S+", loader)
    [download] = re.findall(r"hf download .*", filling)
    run(f"env {home} {download}")
    (local.folder / "data" / "corpus.txt").write_text("The cat sat on the mat.")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        output = run(scoring, HF_ENDPOINT=f"http://127.0.0.1:{hub.getsockname()[1]}").output
        assert not select.select([hub], [], [], 0)[0]
    assert 1 < float(re.findall(r"\] loss (\S+)", output)[0]) < 8


@pytest.mark.extended
def test_tensorboard_shows_each_step_once_although_some_were_repeated(local, run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    recipes.copy_examples(local.folder, recipes.CRASH + SLOWLY)
    # Snapshots this rare make the restart repeat steps. The server is tested on the cluster.
    block = re.sub(r"--prepare '.*'", "", recipes.commands("TensorBoard")[0])
    run(block, RANKWISE_TEST_SNAPSHOT_SHARE="0.00001")
    [folder] = local.folder.glob("results/*/tensorboard")

    def steps(**options):
        return [
            one.step for one in EventAccumulator(str(folder), **options).Reload().Scalars("loss")
        ]

    assert len(steps(purge_orphaned_data=False)) > 100
    assert steps() == list(range(100))


@pytest.mark.extended
def test_every_attempt_logs_to_the_same_wandb_run(local, run):
    recipes.copy_examples(local.folder, recipes.CRASH)
    with offline_wandb(local.folder) as variables:
        [block] = recipes.commands("One Weights")
        script = local.folder / "train_wandb.py"
        script.write_text(f"{script.read_text()}    print('resume', run.settings.resume)\n")
        job = run(block, **variables)
    [folder] = local.folder.glob("results/*")
    files = [file.name for file in folder.glob("wandb/offline-run-*/*.wandb")]
    assert files == [f"run-{folder.name}.wandb"] * 2, job.output
    assert job.said("resume allow") == [0]


@pytest.mark.extended
def test_each_hydra_rank_keeps_one_folder_through_a_restart(local, run):
    recipes.copy_examples(local.folder, recipes.CRASH + SLOWLY)
    run(*recipes.commands("Hydra"))
    logs = sorted(local.folder.glob("**/train_hydra.log"))
    assert [log.parent.name for log in logs] == ["rank-0", "rank-1"]
    assert {log.parents[2].name for log in logs} == {"results"}
    for log in logs:
        first, second = re.findall(r"starting at step (\d+) with lr 0.05", log.read_text())
        assert int(first) == 0 < int(second) <= recipes.CRASH_STEP
