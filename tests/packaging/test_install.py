"""The package as a user installs it, in a new environment outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.jobs import ROOT
from tests.support.local import losses


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def checkout(tmp_path):
    """A repository with the working tree's files, committed or not."""
    copy = tmp_path / "checkout"
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        call("git", *command, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.extended)])
def test_an_installed_package_runs_the_quick_start(source, checkout, local, tmp_path):
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, checkout)  # by way of the sdist
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+file://{checkout}"
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    call(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", package)
    shutil.copy(checkout / "examples" / "quickstart.yaml", tmp_path)
    shutil.rmtree(checkout)
    for command in ("kubectl-rankwise", "rankwise-worker", "rankwise-operator"):
        assert "sage:" in call(venv / "bin" / command, "--help")
    assert "kind: Pod" in call(
        venv / "bin" / "rankwise", "render", "-f", "quickstart.yaml", cwd=tmp_path
    )

    # PyTorch is borrowed only now, so that it could not hide a missing dependency above.
    [site] = venv.glob("lib/*/site-packages")
    (site / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    command = ["rankwise", "run", "--local", "-f", "quickstart.yaml"]
    run = local.spawn(*command, PATH=f"{venv / 'bin'}:/usr/bin:/bin").finish()
    assert run.said(r"rank \d of 4 on cpu") == [0, 1, 2, 3]
    assert losses(run.output)[-1] < losses(run.output)[0] / 5
