"""The tutorial's local run does what docs/tutorial.md shows."""

import json
import re
import shlex
import shutil
import textwrap

from tests.support.jobs import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
SCRIPT = ROOT / "examples" / "tutorial" / "train.py"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def comparable(lines):
    """Masks what varies between computers: host names, GPUs, losses and why a start was cold."""
    varying = r"(?<=node \d \()[^)]+|(?<=\): )[^:]*GPU.*|(?<=loss )\S+|(?<=starts cold: ).*"
    return [re.sub(varying, "*", line) for line in lines]


def test_the_tutorial_quotes_its_script():
    [excerpt] = blocks("python")
    assert textwrap.indent(excerpt, "    ") in SCRIPT.read_text()


def test_the_tutorials_job_crashes_with_the_verdict_shown_and_recovers(local, tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    [command] = [block for block in blocks("sh") if block.startswith("rankwise run --local")]
    run = local.spawn(*shlex.split(command)).finish()

    shown = comparable("".join(blocks("text")).splitlines())
    assert any("attempt 0 failed (Exception): rank 3" in line for line in shown)
    printed = comparable(run.output.splitlines())
    # Whether a standby was ready in time depends on the computer's speed.
    missing = [line for line in shown if line not in printed and "starts cold" not in line]
    assert missing == [], run.output

    [shown_verdict] = map(json.loads, blocks("json"))
    [verdict] = json.loads((tmp_path / "result.json").read_text())["status"]["failures"]
    del shown_verdict["nodeName"]
    assert {field: verdict[field] for field in shown_verdict} == shown_verdict
