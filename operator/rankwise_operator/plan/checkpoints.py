"""Where a job's checkpoints go, and what is wrong with that place."""

import posixpath
from pathlib import PurePosixPath

from rankwise.protocol.config import CheckpointConfig
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.folders import NOT_ABSOLUTE
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import trainer
from rankwise_operator.api.spec import Spec
from rankwise_operator.plan import names

_DIE_WITH_THE_POD = ("emptyDir", "ephemeral")
_ALWAYS_READ_ONLY = ("configMap", "secret", "downwardAPI", "projected", "image")
_REMEDY = "use a writable volume that all nodes share"


def folder(job: TrainingJob) -> str | None:
    """The job's own folder. Its name is the same in each placement, and in no other job."""
    path = job.spec.checkpoint and job.spec.checkpoint.path
    return str(PurePosixPath(path, names.lasting_name(job))) if path else None


def for_worker(job: TrainingJob) -> CheckpointConfig | None:
    if (wanted := job.spec.checkpoint) is None:
        return None
    return CheckpointConfig(folder(job), wanted.every_seconds, wanted.keep, wanted.start_from)


def mistake(spec: Spec) -> str | None:
    """Why the spec cannot run on a cluster, though it can in local mode."""
    wanted = spec.checkpoint
    paths = {"path": wanted.path, "from": wanted.start_from} if wanted else {}
    for name, path in paths.items():
        if path and not path.startswith("/"):
            return f"spec.checkpoint.{name}: {NOT_ABSOLUTE}; got {path!r}"
    return None


def volume_warning(job: TrainingJob, pod: Manifest, may_gain_mounts: bool = False) -> str | None:
    """Why this pod could not keep the job's checkpoints, if its volumes show that.

    `may_gain_mounts` says that the pod lacks the job's profile, which only the operator knows.
    """
    if not (path := folder(job)):
        return None
    subject = f"the checkpoint path {PurePosixPath(path).parent}"
    if not (mount := _mount_of(path, pod)):
        if may_gain_mounts and job.spec.profile:
            return None
        unless = " unless the default profile mounts one there" if may_gain_mounts else ""
        return f"{subject} is on no volume{unless}, so checkpoints die with their pod; {_REMEDY}"
    name, volumes = mount.get("name"), pod["spec"].get("volumes", [])
    volume: Manifest = next((volume for volume in volumes if volume.get("name") == name), {})
    if _is_read_only(mount, volume):
        return f"{subject} is on the volume {name}, which is read-only; {_REMEDY}"
    if kind := next((kind for kind in _DIE_WITH_THE_POD if kind in volume), None):
        return f"{subject} is on the {kind} volume {name}, which dies with its pod; {_REMEDY}"
    return None


def _mount_of(path: str, pod: Manifest) -> Manifest | None:
    """The innermost of the trainer's mounts that holds the path."""
    mounts: list[Manifest] = trainer(pod).get("volumeMounts", [])
    by_place = {_normal(str(mount.get("mountPath"))): mount for mount in mounts}
    inner = _normal(path)
    return next((by_place[place] for place in (inner, *inner.parents) if place in by_place), None)


def _normal(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(f"/{path.lstrip('/')}"))


def _is_read_only(mount: Manifest, volume: Manifest) -> bool:
    sources = (source for source in volume.values() if isinstance(source, dict))
    return any(kind in volume for kind in _ALWAYS_READ_ONLY) or any(
        part.get("readOnly") for part in (mount, *sources)
    )
