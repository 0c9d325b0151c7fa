"""Builders for manifests."""

import textwrap
from pathlib import Path

import yaml

from rankwise_operator.api.job import TrainingJob

ROOT = Path(__file__).parents[2]
UID = "11111111-2222-3333-4444-555555555555"
# Without the garbage collector, the import takes little more than half the CPU time.
IMPORT_TORCH = (
    "import gc; gc.disable(); import torch, torch.distributed as dist; gc.freeze(); gc.enable()"
)


def manifest(name="job", **spec):
    return {
        "apiVersion": "rankwise.dev/v1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {"image": "image", "command": ["python", "train.py"], **spec},
    }


def script(source, name="job", **spec):
    """A job that runs this Python source. `RANK` and `ATTEMPT` are defined for it."""
    preamble = (
        "import os, signal, subprocess, sys, time\n"
        "RANK = int(os.environ['RANK'])\n"
        "ATTEMPT = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
    )
    files = {"train.py": preamble + textwrap.dedent(source), **spec.pop("files", {})}
    return manifest(name, files=files, **spec)


def example(path):
    return yaml.safe_load((ROOT / "examples" / path).read_text())


def stored(name="job", status=None, uid=UID, **spec):
    """A job as the operator reads it from a cluster."""
    document = manifest(name, **spec) | {"status": status}
    document["metadata"] |= {
        "namespace": "ns",
        "uid": uid,
        "generation": 1,
        "creationTimestamp": "1970-01-01T00:00:00Z",
    }
    return TrainingJob.model_validate(document)
