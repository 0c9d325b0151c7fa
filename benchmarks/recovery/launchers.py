"""The same pods and scripts under Rankwise, and under a Job with torchrun."""

import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tests.support import jobs, pod_specs

Manifest = dict[str, Any]
IMAGE = "localhost/rankwise/torch:test"
SCRIPTS = Path(__file__).with_name("scripts")
RANKWISE = "Rankwise"
_STATIC = ["--node-rank=$(JOB_COMPLETION_INDEX)", "--master-addr=job-0.job"]
TORCHRUNS = {
    "torchrun, container restarts": _STATIC,
    "torchrun, --max-restarts": [*_STATIC, "--max-restarts=3"],
    "torchrun, c10d": ["--rdzv-backend=c10d", "--rdzv-endpoint=job-0.job", "--max-restarts=3"],
}


def manifest(launcher: str, words: Sequence[str], out: Path) -> Manifest:
    # The test bed's image has no Transformers, so both launchers get this environment's packages.
    pod = pod_specs.host_folders(
        out=out, scripts=SCRIPTS, **{"site-packages": sysconfig.get_path("purelib")}
    )
    pod["containers"][0]["env"] = [
        {"name": "PYTHONPATH", "value": "/site-packages"},
        {"name": "OMP_NUM_THREADS", "value": "1"},
        {"name": "HF_HUB_OFFLINE", "value": "1"},
    ]
    pod["affinity"] = pod_specs.spread_over_machines({"app": "job"})
    template = {"metadata": {"labels": {"app": "job"}}, "spec": pod}
    script = [f"/scripts/{words[0]}", *words[1:]]
    if launcher == RANKWISE:
        command = ["python", *script]
        return jobs.manifest(
            nodes=2, procsPerNode=2, image=IMAGE, command=command, template=template
        )
    torchrun = ["python", "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    pod["containers"][0] |= {"image": IMAGE, "command": torchrun + TORCHRUNS[launcher] + script}
    pod |= {"restartPolicy": "OnFailure", "subdomain": "job"}
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}
    service = {"clusterIP": "None", "selector": {"app": "job"}, "publishNotReadyAddresses": True}
    items = [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "job"}, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": job},
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}
