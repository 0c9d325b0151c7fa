"""What torchrun and Rankwise say about the same faults: `python -m tests.faults.compare NAME...`"""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rankwise.agent.setup.ports import Reservation
from tests.faults.corpus import FAULTS
from tests.faults.fault import NODES, PROCS
from tests.support.local import LocalRuns

CULPRIT = 3
WAIT_SECONDS = 60


def torchrun_says(local, fault):
    """Yields what torchrun reports on each node. It reports nothing for the job as a whole."""
    (local.folder / "train.py").write_text(fault.source(CULPRIT))
    port = Reservation()
    flags = [f"--nnodes={NODES}", f"--nproc-per-node={PROCS}", f"--master-port={port.port}"]
    runs = [
        local.spawn("torchrun", *flags, f"--node-rank={node}", "train.py") for node in range(NODES)
    ]
    with contextlib.suppress(subprocess.TimeoutExpired):
        for run in runs:
            run.process.wait(WAIT_SECONDS)
    for node, run in enumerate(runs):
        summary = run.output.partition("Root Cause")[2]
        cause = re.findall(r"^  (?:rank|exitcode|traceback) *: .*", summary, re.M)
        state = " ".join(" ".join(cause).split()) or f"exit code {run.process.poll()}"
        yield f"node {node}, {len(run.output.splitlines())} lines: {state}"


for name in sys.argv[1:] or FAULTS:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LocalRuns(Path(folder))) as local,
    ):
        status = local.run(FAULTS[name].job(CULPRIT), code=1).status
        print(f"{name}\n  Rankwise: {status['message']}")
        for line in torchrun_says(local, FAULTS[name]):
            print(f"  torchrun: {line}", flush=True)
