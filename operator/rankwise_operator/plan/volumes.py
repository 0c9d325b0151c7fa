"""What is wrong with the place of a folder that a job means to keep."""

import posixpath
from collections.abc import Mapping
from pathlib import PurePosixPath

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.folders import NOT_ABSOLUTE
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import trainer

DIE_WITH_THE_POD = ("emptyDir", "ephemeral")
ALWAYS_READ_ONLY = ("configMap", "secret", "downwardAPI", "projected", "image")
_REMEDY = "use a writable volume that all nodes share"


def relative_path(paths: Mapping[str, str | None]) -> str | None:
    """Refuses the first path that is relative. Each is under the name of its field."""
    for name, path in paths.items():
        if path and not path.startswith("/"):
            return f"spec.{name}: {NOT_ABSOLUTE}; got {path!r}"
    return None


def warning(
    job: TrainingJob, pod: Manifest, kind: str, folder: str | None, may_gain_mounts: bool
) -> str | None:
    """Why this pod could not keep the job's folder, if its volumes show that.

    `kind` is what the folder holds, such as "checkpoint". `may_gain_mounts` says that the pod lacks
    the job's profile, which only the operator knows.
    """
    if not folder:
        return None
    subject = f"the {kind} path {PurePosixPath(folder).parent}"
    if not (mount := mount_of(folder, pod)):
        if may_gain_mounts and job.spec.profile:
            return None
        unless = " unless the default profile mounts one there" if may_gain_mounts else ""
        return f"{subject} is on no volume{unless}, so {kind}s die with their pod; {_REMEDY}"
    name, volumes = mount.get("name"), pod["spec"].get("volumes", [])
    volume: Manifest = next((volume for volume in volumes if volume.get("name") == name), {})
    if _is_read_only(mount, volume):
        return f"{subject} is on the volume {name}, which is read-only; {_REMEDY}"
    if source := next((source for source in DIE_WITH_THE_POD if source in volume), None):
        return f"{subject} is on the {source} volume {name}, which dies with its pod; {_REMEDY}"
    return None


def mount_of(path: str, pod: Manifest) -> Manifest | None:
    """The innermost of the trainer's mounts that holds the path."""
    mounts: list[Manifest] = trainer(pod).get("volumeMounts", [])
    by_place = {normal_path(str(mount.get("mountPath"))): mount for mount in mounts}
    inner = normal_path(path)
    return next((by_place[place] for place in (inner, *inner.parents) if place in by_place), None)


def normal_path(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(f"/{path.lstrip('/')}"))


def _is_read_only(mount: Manifest, volume: Manifest) -> bool:
    sources = (source for source in volume.values() if isinstance(source, dict))
    return any(kind in volume for kind in ALWAYS_READ_ONLY) or any(
        part.get("readOnly") for part in (mount, *sources)
    )
