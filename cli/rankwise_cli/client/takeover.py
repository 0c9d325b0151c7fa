"""What a job takes over from the one that it replaces, and when it cannot."""

import shlex
from dataclasses import dataclass
from pathlib import PurePosixPath

from rankwise.protocol.work import Reason
from rankwise_cli.errors import InputError
from rankwise_cli.manifests.validation import as_written, validate
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import HELD, SUSPENDED, Checkpoint
from rankwise_operator.decide import work
from rankwise_operator.plan import outputs
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.template import pod_template
from rankwise_operator.plan.volumes import DIE_WITH_THE_POD, mount_of, normal_path

_START_OVER = "leave out --resume to start over"


def successor(old: TrainingJob, new: TrainingJob) -> TrainingJob:
    """The new job, set to go on from what the old one has left so far."""
    spec: Manifest = {"takesOver": outputs.folder_name(old)}
    inherited, asked = checkpoint_folder(old), _start_from(new)
    # One checkpoint out of that folder is the user's own choice.
    if inherited and not PurePosixPath(asked or "").is_relative_to(inherited):
        spec["checkpoint"] = {"from": inherited}
    return validate(merge(as_written(new), {"spec": spec}), "the new job")


def as_flags(job: TrainingJob) -> str:
    """The flags that make a job the same successor, once the old one is gone."""
    fields = {"takesOver": job.spec.takes_over, "checkpoint.from": _start_from(job)}
    flags = (f"--set=spec.{name}={value}" for name, value in fields.items() if value)
    return shlex.join(flags)


def checkpoint_folder(old: TrainingJob) -> str | None:
    """The job's own folder if it has written a checkpoint, or else the one that it started from."""
    written = _checkpoint(old)
    return _start_from(old) if written.step is None else written.path


def whereabouts(old: TrainingJob) -> list[str]:
    """Where the job's work is, in words."""
    written, found = _checkpoint(old), []
    if written.step is not None:
        found.append(f"the checkpoint of step {written.step} in {written.path}")
    if old.status.output_path:
        found.append(f"the outputs in {old.status.output_path}")
    return found


def unsaved(stopped: TrainingJob) -> str | None:
    """Says which of the job's steps are in no checkpoint, if any."""
    written = _checkpoint(stopped)
    if not stopped.status.is_final:
        return work.unsaved(stopped, work.remembered(stopped.status).work)
    if (written.snapshot_step or 0) > (written.step or 0):
        return f"reached step {written.snapshot_step}, which no checkpoint of Rankwise's holds"
    return None


def check_state(old: TrainingJob, new: TrainingJob) -> None:
    """Refuses a job whose training state would not outlast its pods, or has not."""
    name, written = old.metadata.name, _checkpoint(old)
    own_save = work.remembered(old.status).work.script_save
    if written.step is not None and not _start_from(new):
        _check_held_snapshot(old)
    if written.step is not None or (own_save and not own_save.is_ephemeral):
        return
    if written.snapshot_step is None:
        if own_save and not _start_from(old):
            raise InputError(
                f"{name} has saved only to {own_save.path}, which dies with its pod; copy that out "
                f"with `rankwise cp` and save to $RANKWISE_OUTPUT_DIR from now on, or {_START_OVER}"
            )
        return
    step = f"step {written.snapshot_step}"
    if old.status.is_final:
        # Its status no longer says whether the script has saved by itself.
        if not (_start_from(old) or old.spec.output_path or old.spec.resume_args):
            raise InputError(f"{name} has ended at {step} without a checkpoint; {_START_OVER}")
    elif not _will_write_checkpoint(old) and not (written.path and _start_from(old)):
        why = "it has written no checkpoint" if written.path else "it has no checkpoint path"
        raise InputError(
            f"the state of {name}, at {step}, is only in its pods' memory, since {why}; to keep "
            f"it, change the code with `rankwise sync`, or else {_START_OVER}"
        )


def _check_held_snapshot(old: TrainingJob) -> None:
    """A held job has no ranks that could write its snapshot to a checkpoint."""
    written = _checkpoint(old)
    if old.status.phase == HELD and (written.snapshot_step or 0) > (written.step or 0):
        raise InputError(
            f"{old.metadata.name} has step {written.snapshot_step} in its pods' memory, but its "
            f"checkpoint is of step {written.step}; to keep those steps, set it going with "
            f"`rankwise sync`, or to give them up, add --checkpoint-from "
            f"{shlex.quote(written.path or '')}"
        )


def check_last_checkpoint(before: TrainingJob, stopped: TrainingJob) -> None:
    """Refuses a job that was to write its first checkpoint as it stopped, and has not."""
    is_due = _checkpoint(before).snapshot_step is not None and _will_write_checkpoint(before)
    own_save = work.remembered(stopped.status).work.script_save
    if is_due and not (checkpoint_folder(stopped) or own_save or stopped.status.is_final):
        name = stopped.metadata.name
        raise InputError(
            f"{name} has stopped without writing a checkpoint; see its logs, and {_START_OVER}"
        )


def check_folders(old: TrainingJob, new: TrainingJob, old_pod: Manifest | None) -> None:
    """Refuses a new job that could not see the old one's folders at the same paths.

    `old_pod` is one of the old job's real pods, which alone show the volumes of its profile.
    """
    name, written, paths = old.metadata.name, _checkpoint(old), []
    if path := old.spec.output_path:
        if not new.spec.output_path or normal_path(new.spec.output_path) != normal_path(path):
            raise InputError(
                f"the outputs of {name} are in {path}; give --output-path {shlex.quote(path)} to "
                "take them over, or leave out --resume"
            )
        paths.append(path)
    if written.path and (written.step is not None or _will_write_checkpoint(old)):
        paths.append(written.path)
    if written.step is None and (path := _start_from(old)):
        paths.append(path)
    for path in paths:
        if problem := _out_of_reach(path, old, new, old_pod):
            raise InputError(f"the new job could not see {path} of {name}, {problem}")


@dataclass(frozen=True)
class _Place:
    """Where a path of a pod leads, whatever the volume's name and wherever it is mounted."""

    kind: str
    source: str
    path: PurePosixPath


def _out_of_reach(
    path: str, old: TrainingJob, new: TrainingJob, old_pod: Manifest | None
) -> str | None:
    """Why the path leads elsewhere in the new job's pods, as far as that can be known."""
    declared, now = (_place(path, pod_template(job, "")) for job in (old, new))
    was = _place(path, old_pod) if old_pod else declared
    if was is None and (old_pod or old.spec.profile == ""):
        return f"which is on no volume; {_START_OVER}"
    if was is None:
        return None
    if was.kind in DIE_WITH_THE_POD:
        return f"which is on a volume that dies with its pod; {_START_OVER}"
    has_other_profile = bool(new.spec.profile) and new.spec.profile != old.spec.profile
    may_be_in_profile = has_other_profile or (declared is None and new.spec.profile != "")
    if now == was or (now is None and may_be_in_profile):
        return None
    volume = f"{was.kind} {was.source}".strip()
    return f"which is on the {volume} volume; mount that as the old job does, with --volume"


def _place(path: str, pod: Manifest) -> _Place | None:
    if not (mount := mount_of(path, pod)):
        return None
    inner, top = normal_path(path), normal_path(str(mount.get("mountPath")))
    volumes = pod["spec"]["volumes"]
    volume = next((one for one in volumes if one.get("name") == mount.get("name")), None)
    if volume is None:  # it is the profile's
        return None
    kind = next((key for key in volume if key != "name"), "emptyDir")
    source = volume.get(kind) or {}
    below = mount.get("subPath") or mount.get("subPathExpr") or ""
    inside = normal_path(f"{source.get('path', '')}/{below}/{inner.relative_to(top)}")
    names = (source.get(field) for field in ("claimName", "server", "driver"))
    return _Place(kind, next(filter(None, names), ""), inside)


def _will_write_checkpoint(job: TrainingJob) -> bool:
    """Whether stopping the job's ranks can be expected to write one."""
    status = job.status
    has_no_ranks = status.is_final or status.phase == HELD
    has_no_ranks |= status.phase == SUSPENDED and not status.placed.releasing
    has_failed = any(one.reason == Reason.CHECKPOINT_FAILED for one in status.warnings or [])
    return bool(_checkpoint(job).path) and not (has_no_ranks or has_failed)


def _checkpoint(job: TrainingJob) -> Checkpoint:
    return job.status.checkpoint or Checkpoint()


def _start_from(job: TrainingJob) -> str | None:
    return job.spec.checkpoint.start_from if job.spec.checkpoint else None
