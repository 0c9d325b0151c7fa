"""The same pods and scripts under Rankwise, and under a Job with torchrun."""

import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tests.support import jobs, pod_specs
from tests.support.elastic_cluster import GATE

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
BEST = next(iter(TORCHRUNS))  # the quickest of them to recover from a killed rank
_ELASTIC = ["--nnodes=1:2", *TORCHRUNS["torchrun, c10d"]]
# With these, it neither waits 30 s for further nodes nor takes 15 s to miss one that has gone.
_SHORT_WAITS = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2"
ELASTIC_TORCHRUNS = {
    "elastic torchrun": _ELASTIC,
    "elastic torchrun, short waits": [*_ELASTIC, _SHORT_WAITS],
}


def manifest(
    launcher: str, words: Sequence[str], out: Path, spec: Manifest, is_gated: bool = False
) -> Manifest:
    """`spec` has further fields of a TrainingJob. Gated pods wait to be given a machine."""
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
    if is_gated:
        pod["schedulingGates"] = [GATE]
    template = {"metadata": {"labels": {"app": "job"}}, "spec": pod}
    script = [f"/scripts/{words[0]}", *words[1:]]
    if launcher == RANKWISE:
        command = ["python", *script]
        return jobs.manifest(
            nodes=2, procsPerNode=2, image=IMAGE, command=command, template=template, **spec
        )
    torchrun = ["python", "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    flags = (TORCHRUNS | ELASTIC_TORCHRUNS)[launcher]
    pod["containers"][0] |= {"image": IMAGE, "command": torchrun + flags + script}
    if launcher in ELASTIC_TORCHRUNS:
        # Otherwise the ranks of a later round find the keys of the first in the agent's store.
        pod["containers"][0]["env"].append(
            {"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"}
        )
    pod |= {"restartPolicy": "OnFailure", "subdomain": "job"}
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}
    service = {"clusterIP": "None", "selector": {"app": "job"}, "publishNotReadyAddresses": True}
    items = [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "job"}, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": job},
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}
