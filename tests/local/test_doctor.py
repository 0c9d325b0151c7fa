"""`rankwise doctor --local --nodes`: the real test job, on Gloo and on NCCL."""

import json

import pytest

from tests.support.gpus import StandIn

# On the stand-in these are waits, long enough that a busy CPU does not change their ratios.
TIMINGS = {"GPUSIM_MATMUL_MS": "100", "GPUSIM_COLLECTIVE_MS": "100"}
QUICK = "--no-restart --buffer-mib 1 -o json"


def doctor(local, flags, *more, **env):
    return local.spawn("rankwise", "doctor", "--local", *flags.split(), *more, **env)


def report_of(run):
    """The JSON report, which follows the progress messages in the run's output."""
    return json.loads(run.output[run.output.index("\n{\n") :])


def faults(report):
    return {
        (finding["reason"], *finding["nodes"], *finding["ranks"])
        for finding in report["findings"]
        if finding["severity"] == "fault"
    }


def test_without_gpus_it_measures_gloo_and_a_warm_restart(local):
    run = doctor(local, "--nodes 2").finish()
    for words in (
        "0     0     localhost",
        "1     1     localhost",
        "gloo, PyTorch",
        "correct on every rank",
        "GB/s among all ranks, with 8 MiB",
        "s from a crash to the next step, warm",
        "note: two nodes are too few to tell",
        "no faults found",
    ):
        assert words in run.output
    assert not list(local.folder.glob("rankwise-*"))


@pytest.mark.extended
def test_on_nccl_it_reports_each_gpu_the_transports_and_a_warm_restart(local, gpus):
    is_simulated = isinstance(gpus, StandIn)
    size = ["--buffer-mib=1"] if is_simulated else []
    env = gpus.env | TIMINGS | {"GPUSIM_NETWORK": "IB"}
    report = report_of(doctor(local, "--nodes 2 --gpus 2 -o json", *size, **env).finish())
    assert report["backend"] == "nccl"
    assert report["healthy"] is report["allReduceCorrect"] is report["restart"]["warm"] is True
    ranks, bandwidth = report["ranks"], report["busBandwidth"]
    assert [(rank["node"], rank["localRank"]) for rank in ranks] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len({rank["gpuUuid"] for rank in ranks}) == 4
    assert all(rank["matmulTflops"] > 0 and rank["transports"] for rank in ranks)
    assert [group["nodes"] for group in bandwidth["withinNodes"]] == [[0], [1]]
    assert [group["nodes"] for group in bandwidth["betweenNodes"]] == [[0, 1]]
    if is_simulated:
        transports = {name for rank in ranks for name in rank["transports"]}
        assert {name.removesuffix("/GDRDMA") for name in transports} == {"P2P", "NET/IB"}


def test_it_names_a_slow_gpu_and_a_slow_machine(local, stand_in):
    (stand_in.state / "fault-0").write_text("slow")
    (stand_in.state / "slow-link-2").touch()
    run = doctor(local, f"--nodes 3 --gpus 1 {QUICK}", **stand_in.env, **TIMINGS)
    assert faults(report_of(run.finish(1))) == {("SlowGpu", 0, 0), ("SlowMachine", 2)}


@pytest.mark.extended
def test_it_names_a_gpu_with_a_slow_link(local, stand_in):
    (stand_in.state / "slow-link-gpu-1").touch()
    run = doctor(local, f"--nodes 1 --gpus 3 {QUICK}", **stand_in.env, **TIMINGS)
    assert faults(report_of(run.finish(1))) == {("SlowGpuLink", 0, 1)}


def test_a_python_without_pytorch_gets_the_verdict_and_a_remedy(local):
    prepare = 'python3 -m venv --without-pip "$TMPDIR/bare"; export PATH="$TMPDIR/bare/bin:$PATH"'
    output = doctor(local, "--nodes 1", "--prepare", prepare).finish(1).output
    assert "fault: the job failed (Exception): rank 0 on node 0" in output
    assert "the job's python3 has no PyTorch" in output


def test_at_the_timeout_it_says_what_the_job_was_waiting_for(local):
    run = doctor(local, "--nodes 1 --timeout 2 -o json", "--prepare", "sleep 600").finish(1)
    assert faults(report_of(run)) == {("TimedOut",)}


def test_ctrl_c_leaves_nothing_behind(local):
    run = doctor(local, "--nodes 2", "--prepare", "sleep 600").logs("running prepare")
    run.ctrl_c()
    assert "fault" not in run.finish(130).output
    assert not list(local.folder.glob("rankwise-*"))
