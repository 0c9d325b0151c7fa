"""A local job with `outputPath`."""

import signal

import pytest

from tests.support import jobs

STEP = f"""
{jobs.IMPORT_TORCH}
import rankwise
device = rankwise.init().device
dist.all_reduce(total := torch.ones(1, device=device))
print("sum", int(total), "on", dist.get_backend(), "in attempt", ATTEMPT)
torch.save(total, f"model-{{ATTEMPT}}.pt")
dist.barrier()
sys.exit(ATTEMPT == 0 and RANK == 1)
"""


def kept_lines(folder):
    logs = sorted(folder.glob("pod-logs/*.log"))
    return [line.partition(" ")[2] for log in logs for line in log.read_text().splitlines()]


def files_in(folder):
    files = (path for path in folder.glob("node-*/**/*") if path.is_file())
    return {str(path.relative_to(folder)) for path in files}


def test_prepare_and_ranks_get_the_jobs_name_and_folder(local, tmp_path):
    source = """
        folder = os.environ["RANKWISE_OUTPUT_DIR"]
        print(os.environ["RANKWISE_JOB_NAME"], folder, os.listdir(folder + "/by-job"), sys.argv[1])
    """
    job = jobs.script(
        source,
        command=["python", "train.py", "$(RANKWISE_OUTPUT_DIR)/x"],
        outputPath="results",
        prepare='mkdir "$RANKWISE_OUTPUT_DIR/by-$RANKWISE_JOB_NAME"; touch prepared',
    )
    run = local.run(job, RANKWISE_OUTPUT_DIR="/the/callers")
    [folder] = (tmp_path / "results").iterdir()
    assert run.status["outputPath"] == str(folder)
    assert f"[rank 0] job {folder} [] {folder}/x\n" in run.output
    assert files_in(folder) == set()


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.nccl)])
def test_the_log_and_files_of_every_attempt_are_kept(local, tmp_path, backend, backend_env):
    gpus = {"gpusPerNode": 1} if backend == "nccl" else {}
    run = local.run(jobs.script(STEP, nodes=2, outputPath="results", **gpus), **backend_env)
    [folder] = (tmp_path / "results").iterdir()
    shown = [line for line in run.output.splitlines() if line.startswith("[")]
    assert sorted(kept_lines(folder)) == sorted(shown)
    assert run.said(f"sum 2 on .*{backend}.* in attempt 1") == [0, 1]
    assert files_in(folder) == {f"node-{n}/model-{a}.pt" for n in (0, 1) for a in (0, 1)}
    assert run.warnings == {}


def test_what_ranks_write_when_they_are_stopped_is_kept(local, tmp_path):
    source = """
        def stop(*_):
            open("last.pt", "w").write("weights")
            sys.exit("last words")
        signal.signal(signal.SIGTERM, stop)
        print("ready")
        time.sleep(600)
    """
    run = local.start(jobs.script(source, outputPath="results")).wait_for("ready")
    run.ctrl_c()
    run.finish(128 + signal.SIGINT)
    [folder] = (tmp_path / "results").iterdir()
    assert (folder / "node-0/last.pt").read_text() == "weights"
    assert "[rank 0] last words" in kept_lines(folder)


def test_a_job_succeeds_on_a_volume_that_cannot_be_written(local, tmp_path):
    (tmp_path / "results").touch()
    run = local.run(jobs.script("open('model.pt', 'w')", outputPath="results"))
    assert "lacks 1 file, such as model.pt" in run.warnings["OutputFailed"]
    assert "log cannot be written" in run.warnings["OutputFailed"]
