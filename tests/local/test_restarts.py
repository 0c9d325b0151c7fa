import os
import signal

import pytest

from tests.support import jobs
from tests.support.waiting import until


def test_ranks_that_fail_together_cause_one_restart_with_a_fresh_port(local):
    source = """
        print("attempt", ATTEMPT, "port", os.environ["MASTER_PORT"])
        sys.exit(1 if ATTEMPT == 0 else 0)
    """
    run = local.run(jobs.script(source, nodes=3, procsPerNode=2))
    assert run.said(r"attempt 1 port \d+") == list(range(6))
    assert (run.status["attempt"], run.status["restarts"], len(run.status["failures"])) == (1, 1, 1)
    ports = {line.split()[-1] for line in run.output.splitlines() if " port " in line}
    assert len(ports) == 2


@pytest.mark.parametrize("limit", [0, 12])
def test_max_restarts_is_exact_and_status_keeps_the_first_and_latest_failures(local, limit):
    source = "print('try'); sys.exit(3) if RANK else time.sleep(600)"
    run = local.run(jobs.script(source, nodes=2, failurePolicy={"maxRestarts": limit}), code=1)
    assert run.said("try").count(1) == limit + 1
    status = run.status
    assert (status["phase"], status["restarts"]) == ("Failed", limit)
    assert [it["attempt"] for it in status["failures"]] == ([0, *range(4, 13)] if limit else [0])
    who = "rank 1 on node 1 (localhost) at train.py:4"
    assert f"{who}: exited with code 3; last output: try" in status["message"]


def test_a_signal_is_named(local):
    job = jobs.script("os.kill(os.getpid(), signal.SIGKILL)", failurePolicy={"maxRestarts": 0})
    [failure] = local.run(job, code=1).status["failures"]
    assert (failure["cause"], failure["exitCode"]) == ("Signal", 137)
    assert failure["message"] == "killed by SIGKILL"


def test_a_missing_command_is_not_retried(local):
    status = local.run(jobs.manifest(nodes=2, command=["python train.py"]), code=1).status
    assert "the command 'python train.py' was not found" in status["message"]
    assert (status["restarts"], [it["cause"] for it in status["failures"]]) == (0, ["Setup"])


def test_files_that_cannot_be_unpacked_fail_the_job(local):
    status = local.run(jobs.manifest(nodes=2, files={"a" * 300: ""}), code=1).status
    assert "cannot write the file 'aaa" in status["message"]


def test_no_attempt_starts_until_every_rank_of_the_last_is_gone(local, tmp_path):
    source = """
        import fcntl
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        lock = open(f"{os.environ['SHARED']}/lock-{ATTEMPT}-{RANK}", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        stubborn = f"{os.environ['SHARED']}/lock-0-1"
        if (ATTEMPT, RANK) == (0, 1):
            open(stubborn + "-held", "w").close()
            time.sleep(600)
        while not os.path.exists(stubborn + "-held"):
            time.sleep(0.01)
        if ATTEMPT == 1 and RANK == 0:
            fcntl.flock(open(stubborn), fcntl.LOCK_EX | fcntl.LOCK_NB)
        sys.exit(1 - ATTEMPT)
    """
    job = jobs.script(source, nodes=2, failurePolicy={"maxRestarts": 1, "stopGraceSeconds": 1})
    assert local.run(job, SHARED=str(tmp_path)).status["restarts"] == 1


def test_ranks_that_exit_0_because_they_were_stopped_have_not_succeeded(local):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print("ready")
        time.sleep(600)
    """
    run = local.start(jobs.script(source, nodes=2)).wait_for("ready", times=2)
    run.process.terminate()
    assert run.finish(128 + signal.SIGTERM).status["phase"] == "Failed"


def test_ranks_may_finish_at_different_times(local, tmp_path):
    source = """
        print("pid", os.getpid())
        while RANK == 3 and not os.path.exists(os.environ["GO"]):
            time.sleep(0.01)
    """
    go = tmp_path / "go"
    run = local.start(jobs.script(source, nodes=2, procsPerNode=2), GO=str(go))
    run.wait_for(r"pid \d+", times=4)
    until(lambda: len(run.processes()) == 4)  # the launcher, two agents and rank 3
    go.touch()
    assert run.finish().status["attempt"] == 0


def test_the_active_deadline_ends_a_local_run(local):
    status = local.run(jobs.script("time.sleep(600)", activeDeadlineSeconds=1), code=1).status
    assert status["conditions"][-1]["reason"] == "ActiveDeadlineExceeded"


@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_agent_fails_the_run_and_leaves_no_rank(local, node):
    run = local.start(jobs.script("print(os.getppid()); time.sleep(600)", nodes=2))
    run.wait_for(r"\d+", times=2)
    os.kill(int(run.output.split(f"[rank {node}] ")[1].split()[0]), signal.SIGKILL)
    [failure] = run.finish(code=1).status["failures"]
    assert (failure["cause"], failure["nodeIndex"]) == ("NodeLost", node)
