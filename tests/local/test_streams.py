"""A job does not depend on who is reading or writing the launcher's own streams."""

import json

import pytest

from tests.support import jobs

RUN = "rankwise run --local --result result.json -f"


@pytest.mark.parametrize(
    "line",
    [
        f"cat job.yaml | {RUN} -",
        f"{RUN} job.yaml <&- >&- 2>&-",
        f"{RUN} job.yaml 2>&1 | head -1",
        f"{RUN} job.yaml >/dev/full 2>&1",
    ],
    ids=["stdin", "closed", "head", "full"],
)
def test_the_job_succeeds_and_its_result_is_written(local, tmp_path, line):
    (tmp_path / "job.yaml").write_text(json.dumps(jobs.script("print('x\\n' * 99999)", nodes=2)))
    local.spawn("bash", "-o", "pipefail", "-c", line).finish()
    assert json.loads((tmp_path / "result.json").read_text())["status"]["phase"] == "Succeeded"


def test_output_without_a_newline_keeps_a_job_from_counting_as_hung(local):
    source = """
        import rankwise
        for step in range(3):
            rankwise.report(step=step)
            time.sleep(0.5)
        for _ in range(60):
            print(end=".", flush=True)
            time.sleep(0.2)
    """
    run = local.run(jobs.script(source, failurePolicy={"hangTimeoutSeconds": 6, "maxRestarts": 0}))
    assert run.said(r"\.{60}") == [0]
