"""Records what a commit promises to users and to running jobs, in `pinned/NAME`.

    .venv/bin/python -m tests.release.pin COMMIT NAME

This needs the git history, since it runs that commit's own code. The tests need only what it wrote.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).parent / "pinned"


def run_on(source, module, *arguments):
    """Runs a module of this folder with Rankwise imported from `source`, and returns its output."""
    packages = [str(source / part) for part in ("worker", "operator", "cli")]
    return subprocess.run(
        [sys.executable, "-m", f"tests.release.{module}", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(packages)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", help="a commit or tag; the git history must hold it")
    parser.add_argument("name", help="the version, or `next` for what is not released yet")
    options = parser.parse_args()
    target = PINNED / options.name
    if target.exists() and options.name != "next":
        sys.exit(f"{target} exists, and what was released cannot change")
    archive = subprocess.run(["git", "archive", options.commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"the git history lacks {options.commit}; try `git fetch --unshallow --tags`")
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source"), Path(folder, "result")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(source)
        run_on(source, "wire", result)
        (result / "interface.txt").write_text(run_on(source, "interface", source))
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(result, target)


if __name__ == "__main__":
    main()
