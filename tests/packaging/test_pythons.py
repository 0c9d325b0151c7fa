"""The worker's own tests, on the oldest Python that it supports and on a new one."""

import os
import subprocess

import pytest

from tests.support.jobs import ROOT


@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_the_workers_tests_pass(version, lacking, tmp_path):
    python = ROOT / ".tools" / f"python{version}" / "bin" / "python"
    lacking([] if python.exists() else [f"Python {version}"])
    pip = [python, "-m", "pip", "install", "--target", tmp_path / "lib"]
    subprocess.run([*pip, "-c", ROOT / "constraints.txt", "pytest", "pytest-timeout"], check=True)
    subprocess.run(
        [python, "-m", "pytest", "-q", "--basetemp", tmp_path / "t", "tests/worker"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": f"{ROOT / 'worker'}:{tmp_path / 'lib'}"},
        check=True,
    )
