"""`rankwise run --local` for a test that steers the job: `local_driver.py JOB RESULT ORDERS`.

It keeps the job's latest status in RESULT, and follows what `SteeredRun` writes to ORDERS.
"""

import json
import sys
from pathlib import Path

from rankwise_cli.local.run import run_locally
from rankwise_cli.local.supervisor import Hooks
from rankwise_cli.manifests.files import read_job
from rankwise_cli.run.results import report_outcome


def main(file, result, orders):
    supervisors, draft = [], result.with_suffix(".new")  # the test may read `result` at any time

    def on_status(job):
        if size := json.loads(orders.read_text())["size"]:
            supervisors[0].scale(**size)
        draft.write_text(json.dumps(job.manifest()))
        draft.replace(result)

    def may_start(pod):
        return pod not in json.loads(orders.read_text())["held"]

    hooks = Hooks(on_status=on_status, on_start=supervisors.append, may_start=may_start)
    supervisor = run_locally(read_job(str(file)), str(file), hooks)
    has_succeeded = report_outcome(supervisor.job, draft)
    draft.replace(result)
    if not has_succeeded:
        sys.exit(128 + supervisor.signals[0] if supervisor.signals else 1)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
