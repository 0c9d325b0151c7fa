"""A sweep from flags alone, in a `restricted` namespace, as a user who has only `edit`."""

import pytest

from tests.support.cluster import Job, enforce_restricted

# The image's user is root. Libraries need a home that they can write to, and a user's name.
TRIAL = """
import getpass, os, pathlib, sys, rankwise
(pathlib.Path.home() / ".cache").mkdir(exist_ok=True)
print("runs as", os.getuid(), getpass.getuser(), "with", os.environ["WARM"])
rankwise.report(step=1, loss=float(sys.argv[2]) * 3)
sys.exit(sys.argv[2] == "9")
"""


def test_a_sweep_is_run_compared_and_deleted_by_its_label(user, ns, test_bed):
    enforce_restricted(ns.cluster, ns.name)
    (user.folder / "trial.py").write_text(TRIAL)
    run = "run", "-d", f"--image={ns.cluster.torch_image}", "--max-restarts=0"
    flags = "--restricted", "--label=sweep=lr", "--set=spec.env[name=WARM].value=no"
    for name, rate, excluded in ("low", "0.5", "node1"), ("high", "9", "node2"):
        own = f"--name={name}", f"--exclude-machine={excluded}"
        user(*run, *flags, *own, "python", "trial.py", "--lr", rate, "--seed", "1")
    user(*run, "--name=other", "--no-code", "true")

    said = user("wait", "-l", "sweep=lr", "--timeout=120", code=1).stdout
    assert "low succeeded" in said
    assert "high failed" in said
    assert "runs as 1000 rankwise with no" in Job(ns, "low").logs()
    machines = [Job(ns, name).pod(0)["spec"]["nodeName"] for name in ("low", "high")]
    assert machines == ["node2", "node1"]
    rows = [line.split() for line in user("list", "-l", "sweep", "-o", "wide").stdout.splitlines()]
    assert [row[0] for row in rows] == ["NAME", "high", "low"]
    assert rows[2][-3:] == ["1.5", "--lr", "0.5"]
    assert "violates PodSecurity" in user("wait", "other", "--timeout=0", code=124).stderr
    user("delete", "-l", "sweep in (lr)")
    assert [job["metadata"]["name"] for job in ns.get("tj")] == ["other"]


@pytest.mark.extended
def test_the_doctor_and_a_compiler_run_without_root(user, ns, test_bed):
    enforce_restricted(ns.cluster, ns.name)
    flags = f"--image={ns.cluster.torch_image}", "--restricted"
    user("doctor", "--nodes=1", "--procs=2", "--no-restart", "--buffer-mib=1", *flags)
    caches = "from torch._inductor.runtime.runtime_utils import cache_dir; print(cache_dir())"
    assert "torchinductor_rankwise" in user("run", *flags, "python", "-c", caches).stdout
