"""The recipes that need a cluster, as a user who has only `edit`."""

import json
import re
import sys

import pytest

from tests.support import recipes
from tests.support.cluster import Job
from tests.support.waiting import until

pytestmark = pytest.mark.extended

# The test bed's image lacks most libraries, so the pods get this machine's environment.
LIBRARIES = f"--volume={sys.prefix}:{sys.prefix}:ro --env=PATH={sys.prefix}/bin:/usr/bin:/bin"
GET = """
import sys, urllib.request
try:
    print(urllib.request.urlopen(sys.argv[1]).read().decode())
except OSError:
    print([])
"""
PAUSES = """
    import os, time
    take_step.count = getattr(take_step, "count", 0) + 1
    while take_step.count == 50 and not os.path.exists(os.environ["RANKWISE_OUTPUT_DIR"] + "/go"):
        time.sleep(0.05)
"""


@pytest.fixture
def run(user, ns, test_bed, tmp_path):
    """Runs a block as the user, with folders of this machine in place of its claims."""
    for claim in ("data", "results"):
        (tmp_path / claim).mkdir()

    def run_block(block, code=0):
        block = re.sub(r"--volume (\w+):", rf"--volume {tmp_path}/\1:", block)
        block = block.replace("rankwise run", f"rankwise run {LIBRARIES}")
        image = f"IMAGE={ns.cluster.torch_image}"
        return user.run("env", image, "bash", "-ec", block, code=code, stdin="").stdout

    return run_block


def test_a_volume_is_filled_from_a_loader(user, ns, run, tmp_path):
    (user.folder / "corpus.txt").write_text("words")
    loader, filling, _ = recipes.commands("Datasets")
    run(loader)
    Job(ns, "loader").reaches("Running")
    # No pod here reaches the Hub. tests/frameworks runs the download.
    output = run(re.sub(r"hf download .*", "hf env", filling))
    assert "HF_HUB_CACHE: /data/huggingface/hub" in output
    assert (tmp_path / "data" / "corpus.txt").read_text() == "words"
    assert ns.get("tj") == []


def test_a_token_reaches_the_library_and_is_in_neither_the_job_nor_its_code(user, ns, run):
    (user.folder / ".env").write_text("HF_TOKEN=hf_made_up\nWANDB_API_KEY=made_up\n")
    (user.folder / "train.py").write_text(
        "import os, huggingface_hub\nprint(huggingface_hub.get_token(), os.path.exists('.env'))"
    )
    assert "hf_made_up False" in run(*recipes.commands("Tokens"))
    assert "made_up" not in json.dumps(ns.get("tj"))


def test_tensorboard_is_reached_while_the_job_runs_and_copied_afterwards(user, ns, run, tmp_path):
    recipes.copy_examples(user.folder, PAUSES)
    start, forwarding, copying = recipes.commands("TensorBoard")
    run(start)
    forward = user.start(*forwarding.replace("6006", ":6006").split()[1:]).says("is in pod")
    [address] = re.findall(r"127.0.0.1:\d+", forward.output)
    url = f"http://{address}/data/plugin/scalars/scalars?run=.&tag=loss"

    def steps():
        return [step for _, step, _ in json.loads(user.run("python", "-c", GET, url).stdout)]

    until(lambda: steps()[:1] == [0], 120, lambda: forward.output + Job(ns, "board").logs())
    [folder] = (tmp_path / "results").glob("*/tensorboard")
    (folder.parent / "go").touch()
    Job(ns, "board").reaches("Succeeded")
    run(copying)
    [copy], [original] = (user.folder / "tensorboard").iterdir(), folder.iterdir()
    assert copy.read_bytes() == original.read_bytes()


def test_a_sweep_shows_each_rate_beside_its_loss(user, ns, run):
    recipes.copy_examples(user.folder)
    output = run(*recipes.commands("A sweep"))
    rows = re.findall(r"Succeeded .* (\S+) +--lr (\S+)$", output, re.M)
    by_loss = [rate for _, rate in sorted(rows, key=lambda row: float(row[0]))]
    assert by_loss == ["0.1", "0.01", "0.001"], output
    assert ns.get("tj") == []


def test_a_held_job_is_inspected_and_goes_on_warm_with_a_fix(user, ns, run):
    # The steps are slow enough for the ranks to make import records.
    recipes.copy_examples(user.folder, "    import time; time.sleep(0.2)\n" + recipes.CRASH)
    start, looking, fixing = recipes.commands("Debugging")
    run(start, code=1)
    job = Job(ns, "buggy")
    pods = job.pod_names()
    output = run(looking)
    assert "model.py:" in output
    assert re.search(r"^\[rank 1\] .*ValueError: bad batch", output, re.M), output
    assert "train_hydra.py" in output

    def await_standbys(times):
        for node in range(2):
            job.says(f"node {node} is ready for a warm restart", times)

    # A first fix has a typo, which must not cost the second its warm start.
    await_standbys(1)
    (user.folder / "train.py").write_text("(")
    user("sync", "buggy")
    job.says("train.py has a syntax error")
    job.reaches("Held", attempt=1)
    await_standbys(2)
    recipes.copy_examples(user.folder)
    last_attempt = run(fixing).partition("starting attempt 2")[2]
    job.reaches("Succeeded")
    assert job.pod_names() == pods
    assert re.search(r"going on from the snapshot of step [1-9]", last_attempt), last_attempt
    assert "cold" not in last_attempt
