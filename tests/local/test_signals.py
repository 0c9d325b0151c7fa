"""How signals reach a local job's ranks, and that no process outlives the job."""

import signal

import pytest

from tests.support import jobs
from tests.support.waiting import until

SAVES_WITH_A_HELPER = """
    helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    signal.signal(signal.SIGUSR1, lambda *_: print("usr1"))
    print("ready")
    while not signals:
        time.sleep(0.01)
    time.sleep(0.3)  # the time that saving takes
    print(helper.communicate(b"saved after")[0].decode(), len(signals))
"""

WRAPPERS = {
    "none": ["python", "train.py"],
    "shell": ["sh", "-c", "python train.py; echo went on"],
    "pipeline": ["bash", "-c", "sh -c 'python train.py; true' | cat"],
    "trap": [
        "bash",
        "-c",
        "trap 'kill $p; wait; exit' TERM; python train.py & p=$!; wait; echo went on",
    ],
    "forwarding": ["timeout", "600", "python", "train.py"],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_signals_reach_each_script_once_and_spare_its_helpers(local, wrapper):
    job = jobs.script(SAVES_WITH_A_HELPER, nodes=2, procsPerNode=2, command=WRAPPERS[wrapper])
    run = local.start(job).wait_for("ready", times=4)
    run.process.send_signal(signal.SIGUSR1)
    run.wait_for("usr1", times=4).ctrl_c()
    assert run.finish(130).said("saved after 1") == [0, 1, 2, 3]
    assert run.said("went on") == []
    assert run.status["message"] == "interrupted by SIGINT"


def test_a_command_that_is_not_python_gets_sigterm(local):
    command = ["sh", "-c", "trap 'echo stopped; exit' TERM; echo ready; sleep 600 & wait"]
    run = local.start(jobs.manifest(command=command)).wait_for("ready")
    run.ctrl_c()
    assert run.finish(130).said("stopped") == [0]


STUBBORN = """
    signal.signal(signal.SIGTERM, lambda *_: print("ignored"))
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("ready")
    time.sleep(600)
"""


def test_a_second_ctrl_c_kills_ranks_that_will_not_stop(local):
    run = local.start(jobs.script(STUBBORN, nodes=2, failurePolicy={"stopGraceSeconds": 600}))
    run.wait_for("ready", times=2).ctrl_c()
    run.wait_for("ignored", times=2).ctrl_c()
    run.finish(130)


def test_a_killed_launcher_leaves_no_process(local):
    run = local.start(jobs.script(STUBBORN, nodes=2, failurePolicy={"stopGraceSeconds": 0}))
    run.wait_for("ready", times=2).process.kill()
    until(lambda: run.processes() == [])


def test_what_a_rank_leaves_behind_is_ended_and_reaped_before_the_next_attempt(local):
    source = """
        if ATTEMPT == 0:
            children = [
                subprocess.Popen(["sleep", "600"]),
                subprocess.Popen(["sleep", "600"], start_new_session=True),
                subprocess.Popen(["/bin/sleep", "600"], env={}),
                subprocess.Popen(["true"]),
            ]
            open("pids", "w").write(" ".join(str(child.pid) for child in children))
            os._exit(1)
        pids = open("pids").read().split()
        print("left:", [pid for pid in pids if os.path.exists(f"/proc/{pid}")])
        subprocess.Popen(["sleep", "600"])
    """
    assert local.run(jobs.script(source)).said(r"left: \[\]") == [0]
