"""A restart after an edit runs the new code, and is warm if the imports are as before."""

import json
import os
import re
import signal

import pytest

from rankwise.protocol.standby import SharedImports
from tests.support import jobs
from tests.support.waiting import until
from tests.support.warm import Project, seen, was_warm
from tests.warm.test_position import Pod
from tests.warm.test_swaps import IS_EARLY, await_standbys

# Each attempt says what it has seen, and steps until a file tells it to crash or to end.
STEPPING = """
attempt = os.environ["RANKWISE_ATTEMPT"]
os.write(1, f"attempt {attempt}: {json.dumps(seen)}\\n".encode())
for step in range(1, 10**6):
    rankwise.report(step=step)
    time.sleep(0.02)
    if os.path.exists(f"crash-{attempt}") or os.path.exists("end"):
        os._exit(int(not os.path.exists("end")))
"""
TOP = "import json, os, time, rankwise\n"


def edit(project, name, old, new):
    text = (project.folder / name).read_text()
    assert old in text
    project.write(name, text.replace(old, new))


def seen_in(run, attempt, count=1):
    def printed():
        found = re.findall(rf"attempt {attempt}: (\[.*)", run.output)
        return [json.loads(text) for text in found] if len(found) == count else None

    return until(printed, 120, lambda: run.output)


def test_edits_in_a_row_are_each_judged_against_the_code_that_last_ran(local, project):
    project.library("heavy", IS_EARLY)
    project.library("patcher", "import heavy; heavy.is_patched = True")
    project.write("model.py", "WIDTH = 1")
    source = "import heavy\nimport patcher\nimport model\n"
    source += "seen = [model.WIDTH, heavy.is_early, hasattr(heavy, 'is_patched')]"
    project.write("train.py", TOP + source + STEPPING)
    job = jobs.manifest(failurePolicy={"maxRestarts": 9})
    paths = {"PYTHONPATH": str(project.folder / "site-packages"), "PYTHONDONTWRITEBYTECODE": "1"}
    run = local.start(job, **paths, RANKWISE_TEST_MAX_BACKOFF_SECONDS="0")
    history = [
        (("model.py", "1", "2"), [2, True, True]),
        (("train.py", TOP, f"# Two\n# lines\n{TOP}"), [2, True, True]),
        (("train.py", "import patcher\n", ""), [2, False, False]),
        (("model.py", "2", "3"), [3, True, False]),
    ]
    for attempt, (change, expected) in enumerate(history):
        await_standbys(run, attempt, "node 0")
        edit(project, *change)
        project.write(f"crash-{attempt}", "")
        assert seen_in(run, attempt + 1) == [expected], run.output
    project.write("end", "")
    assert [failure["warm"] for failure in run.finish().status["failures"]] == [1, 1, 0, 1]
    assert re.search(r"starts over, cold: \S+train.py has changed at line", run.output)


@pytest.mark.extended
def test_a_new_file_that_shadows_a_librarys_dependency_is_used(project):
    project.library("needed", "owner = 'library'")
    project.library("heavy", "import needed")
    project.script("import heavy; seen = heavy.needed.owner")
    run = project.warm(lambda: project.write("needed.py", "owner = 'user'"))
    assert (seen(run), was_warm(run)) == (["user"], False)
    assert "needed is now" in run.output


TRAINS = f"""import json, os, sys, time
{jobs.IMPORT_TORCH}
import model
device = "cpu"
if os.environ["BACKEND"] == "nccl":
    torch.cuda.set_device(device := f"cuda:{{os.environ['LOCAL_RANK']}}")
dist.init_process_group(os.environ["BACKEND"])
import tracker
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
dist.all_reduce(total := torch.full([1], model.value(), device=device))
seen = total.item(), optimizer.defaults["lr"], tracker.is_early, tracker.mode
"""
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.nccl)]


def train(local, backend, backend_env, meanwhile):
    project = Project(local, **backend_env, BACKEND=backend, PYTHONDONTWRITEBYTECODE="1")
    project.library("tracker", f"{IS_EARLY}import os; mode = os.getenv('MODE')")
    project.write("model.py", "import torch\ndef value():\n    return 1.0")
    project.script(TRAINS, "os._exit(0)")
    return project.warm(meanwhile, **{"gpusPerNode" if backend == "nccl" else "procsPerNode": 2})


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_edit_of_the_model_and_the_rate_is_warm(local, project, backend, backend_env):
    def meanwhile():
        edit(project, "model.py", "1.0", "4.0")
        edit(project, "train.py", "lr=0.1", "lr=0.5")

    run = train(local, backend, backend_env, meanwhile)
    assert (seen(run), was_warm(run)) == ([[8, 0.5, True, None]] * 2, True), run.output


@pytest.mark.extended
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_edit_before_an_import_after_the_rendezvous_is_cold(
    local, project, backend, backend_env
):
    def meanwhile():
        edit(project, "train.py", "import tracker", "os.environ['MODE'] = 'new'\nimport tracker")

    run = train(local, backend, backend_env, meanwhile)
    assert (seen(run), was_warm(run)) == ([[2, 0.1, False, "new"]] * 2, False)
    assert run.status["restarts"] == 1


@pytest.mark.extended
@pytest.mark.parametrize(
    ("old", "new", "expected"), [("1", "22", [22, True]), ("import", "print(); import", [1, False])]
)
def test_a_launchers_ranks_follow_an_edit(project, old, new, expected):
    project.library("heavy", IS_EARLY)
    project.write("model.py", "import heavy\nseen = 1, heavy.is_early")
    project.script("from model import seen")
    command = ["bash", "-c", "RANK=0 LOCAL_RANK=0 python train.py; exit $?"]
    run = project.warm(
        lambda: edit(project, "model.py", old, new), launch="PerNode", command=command
    )
    assert f"] seen {json.dumps(expected)}" in run.output
    assert was_warm(run) == expected[1]


@pytest.mark.extended
def test_a_spare_follows_an_edit_with_the_record_of_another_pod(local, project):
    project.library("heavy", IS_EARLY)
    project.write("model.py", "import heavy\nseen = 1, heavy.is_early")
    project.write("train.py", f"{TOP}from model import seen{STEPPING}")
    job = jobs.manifest(nodes=2, spareNodes=1)
    run = local.steer(job, [2], PYTHONPATH=str(project.folder / "site-packages"))
    run.logs("starting attempt 0").hold()
    await_standbys(run, 0, "node 0", "spare pod 2")
    edit(project, "model.py", "1", "22")
    run.hold(1)
    os.kill(run.agent(1), signal.SIGKILL)
    assert seen_in(run, 1, count=2) == [[22, True]] * 2


@pytest.mark.parametrize(
    ("script", "is_early"),
    [
        ("import json, heavy, sys\nprint('fixed')", True),
        ("import os; os.environ['MODE'] = 'new'\nimport heavy", False),
    ],
)
def test_a_standby_without_a_record_needs_only_the_same_first_imports(project, script, is_early):
    def fix():
        project.write("train.py", f"{script}\nprint(str(heavy.is_early).lower())")

    assert Pod(project).run("import heavy\n1 / 0", SharedImports(), 1, meanwhile=fix)[0] is is_early
