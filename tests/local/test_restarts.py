"""When a local job restarts, and when it ends."""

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


@pytest.mark.parametrize("limit", [0, 2])
def test_max_restarts_is_exact(local, limit):
    source = "print('try'); sys.exit(3) if RANK else time.sleep(600)"
    run = local.run(jobs.script(source, nodes=2, failurePolicy={"maxRestarts": limit}), code=1)
    assert run.said("try").count(1) == limit + 1
    status = run.status
    assert (status["phase"], status["restarts"]) == ("Failed", limit)
    assert [failure["attempt"] for failure in status["failures"]] == [*range(limit + 1)]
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
    assert (status["restarts"], [failure["cause"] for failure in status["failures"]]) == (
        0,
        ["Setup"],
    )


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
    job = jobs.script(source, nodes=2, procsPerNode=2, failurePolicy={"warmRestart": False})
    run = local.start(job, GO=str(go))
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


@pytest.mark.parametrize("command", [["python", "train.py"], ["sh", "-c", "python train.py"]])
def test_a_listed_exit_code_ends_the_job_at_once(local, command):
    source = "sys.exit(41 + ATTEMPT) if RANK else time.sleep(600)"
    job = jobs.script(source, nodes=2, command=command, failurePolicy={"failOnExitCodes": [42]})
    status = local.run(job, code=1).status
    assert (status["attempt"], status["restarts"]) == (1, 1)
    assert status["message"].startswith("exit code 42 is in failOnExitCodes")


def test_resume_args_come_once_any_attempt_has_taken_a_step(local):
    source = """
        import rankwise
        print(ATTEMPT, *sys.argv[1:])
        if ATTEMPT == 1:
            rankwise.report(step=1)
        os._exit(0 if ATTEMPT == 2 else 1)
    """
    run = local.run(jobs.script(source, resumeArgs=["--resume", "$(RANK)"]))
    assert run.said("0") == run.said("1") == run.said("2 --resume 0") == [0]
    assert "backing off for 4 s" in run.output
    assert run.status["failures"][1]["recoverySeconds"] >= 4


def test_survivors_of_a_crash_get_sigterm_and_then_sigkill(local):
    source = """
        if ATTEMPT == 0:
            signal.signal(signal.SIGTERM, lambda *_: print("ignored"))
            print("pid", os.getpid())
            time.sleep(600)
    """
    run = local.start(jobs.script(source, nodes=2, failurePolicy={"stopGraceSeconds": 2}))
    run.wait_for(r"pid \d+", times=2)
    os.kill(int(run.output.split("[rank 1] pid ")[1].split()[0]), signal.SIGKILL)
    [failure] = run.finish().status["failures"]
    assert (run.said("ignored"), failure["recoverySeconds"] >= 2) == ([0], True)


def test_a_crowded_cpu_restarts_nothing(local):
    source = """
        import rankwise
        os.sched_setaffinity(0, one := {min(os.sched_getaffinity(0))})
        os.sched_setaffinity(os.getppid(), one)  # the agent
        hogs = [subprocess.Popen(["sha256sum", "/dev/zero"]) for _ in range(8)]
        for step in range(200):  # for longer than a lease
            rankwise.report(step=step)
            time.sleep(0.1)
    """
    assert local.run(jobs.script(source, nodes=2)).status["failures"] == []
