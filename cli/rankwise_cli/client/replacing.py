"""Replaces a job: checks the new one, stops the old one gracefully, and only then swaps them."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import TYPE_CHECKING

from rankwise.protocol.timing import fence_seconds
from rankwise_cli.client import fetching, takeover, trial
from rankwise_cli.client.api import NotInstalled
from rankwise_cli.client.code import Archive
from rankwise_cli.errors import ClusterError, InputError
from rankwise_operator.api.base import KIND
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.status import SUSPENDED
from rankwise_operator.decide.pods import Pod
from rankwise_operator.decide.status import is_true
from rankwise_operator.plan import names

if TYPE_CHECKING:
    from rankwise_cli.client.jobs import Client

# How long a deleted job may take to free its name, and its share of the namespace's quotas.
FREEING_SECONDS = 30
# How long a suspension may go unnoticed before the user is told to check the operator.
OPERATOR_SECONDS = 15


class Replacement:
    """One replacement of a job. Each error that leaves it has a note on how to go on."""

    def __init__(
        self,
        client: "Client",
        new: TrainingJob,
        code: Archive | None,
        resumes: bool,
        tell: Callable[[str], None],
    ) -> None:
        self._client, self._new, self._code = client, new, code
        self._name, self._resumes, self._tell = new.metadata.name, resumes, tell

    def run(self, dry_run: bool = False) -> TrainingJob:
        name = self._name
        if not (old := self._find_old()):
            if dry_run:
                return self._new
            self._await_pods(self._new)  # those of a job that was deleted a moment ago
            return self._client.submit(self._new, self._code)
        with _noting(f"{name} has not been touched"):
            new = self._check(old)
        if dry_run:
            return new
        again = "run this command again to replace it"
        if not old.status.is_final:
            resume = shlex.join(["rankwise", "resume", name, *self._client.flags])
            again += f", or `{resume}` to let it go on"
        with _noting(f"{name} is still there, but may have been stopped; {again}"):
            stopped = self._stop(old)
            if self._resumes:
                takeover.check_last_checkpoint(old, stopped)
                new = takeover.successor(stopped, self._new)
        # Said first, since nothing on the cluster will know it once the job is deleted.
        self._say_what_stays(old, stopped, new)
        again = "run this command again"
        if self._resumes:
            again += f", with `{takeover.as_flags(new)}` in place of --resume"
        with _noting(
            f"the old {name} has stopped and may be deleted, but its folders stay; {again}"
        ):
            self._delete(old)
            return self._submit(new)

    def _find_old(self) -> TrainingJob | None:
        try:
            return self._client.status(self._name)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND or isinstance(error, NotInstalled):
                raise
        if self._resumes:
            raise InputError(
                f"there is no job {self._name} in the namespace {self._client.namespace} to resume "
                "from; leave out --resume, and if it has left checkpoints, give --checkpoint-from"
            )
        return None

    def _check(self, old: TrainingJob) -> TrainingJob:
        """Returns the new job, as it would be if the old one stopped where it is."""
        new = self._new
        if fetching.is_awaited(old):
            raise InputError(
                f"{self._name} has ended, and keeps its pods so that its files can be fetched; "
                "let that finish, or delete the job"
            )
        if self._resumes:
            takeover.check_state(old, new)
            pods = [] if old.status.phase == SUSPENDED else self._client.pods(old)
            takeover.check_folders(old, new, pods[-1].manifest if pods else None)
            new = takeover.successor(old, new)
        trial.check(self._client, old, new, self._code)
        return new

    def _stop(self, old: TrainingJob) -> TrainingJob:
        """Returns the job once none of its ranks can be left, with its last checkpoint."""
        if not old.status.is_final:
            if not _is_suspended(old):
                self._tell(f"stopping the old {self._name}, which first saves what it can")
            # With the UID, the API server refuses this for any other job of that name.
            patch = {"metadata": {"uid": old.metadata.uid}, "spec": {"suspend": True}}
            self._client.api.call("PATCH", path(KIND, self._client.namespace, self._name), patch)
            old = self._await_suspension(old)
        if old.status.is_final:  # a deadline, for one, ends a job before its pods have stopped
            self._await_pods(old)
        return old

    def _await_suspension(self, old: TrainingJob) -> TrainingJob:
        began, has_warned = time.monotonic(), False
        changes = self._client.changes(old)
        next(changes)  # from before the patch
        for job in changes:
            if job.status.is_final or _is_suspended(job):
                break
            if not job.spec.suspend:
                raise ClusterError(f"somebody has resumed {self._name} meanwhile")
            is_late = time.monotonic() - began > OPERATOR_SECONDS
            if is_late and job.status.phase != SUSPENDED and not has_warned:
                self._tell(f"no operator has begun to stop {self._name}; try `rankwise doctor`")
                has_warned = True
        return job

    def _await_pods(self, job: TrainingJob) -> None:
        """Waits until no pod of any job with this name can have ranks."""
        where, selector = path("Pod", self._client.namespace), f"{names.JOB_LABEL}={self._name}"
        # A dead machine never confirms that its pod has stopped, but its agent stops the ranks.
        fence = fence_seconds(job.spec.failure_policy.stop_grace_seconds, job.spec.lease)
        has_told = False
        while any(
            pod.holds_a_machine and not pod.has_exited and time.time() < pod.stop_deadline + fence
            for pod in map(Pod, self._client.api.items(where, labelSelector=selector))
            if names.NODE_LABEL in pod.manifest["metadata"]["labels"]
        ):
            if not has_told:
                self._tell(f"waiting for the pods of the old {self._name} to stop")
                has_told = True
            time.sleep(0.5)

    def _say_what_stays(self, old: TrainingJob, stopped: TrainingJob, new: TrainingJob) -> None:
        name, found = self._name, takeover.whereabouts(stopped)
        if not self._resumes:
            if found:
                self._tell(f"the old {name} leaves {' and '.join(found)}")
            return
        wanted = new.spec.checkpoint
        if wanted and wanted.start_from and not any(wanted.start_from in one for one in found):
            self._tell(f"the new {name} starts from {wanted.start_from}")
        if found:
            self._tell(f"the new {name} takes over {' and '.join(found)}")
        elif not (wanted and wanted.start_from):
            self._tell(f"the old {name} has no checkpoint and no outputs to take over")
        if unsaved := takeover.unsaved(stopped):
            self._tell(f"the old {name} had {unsaved}")
        if old.spec.checkpoint and old.spec.checkpoint.path and not (wanted and wanted.path):
            self._tell(f"the new {name} has no --checkpoint, and so writes no further checkpoints")

    def _delete(self, old: TrainingJob) -> None:
        try:
            self._client.delete(self._name, uid=old.metadata.uid)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # its TTL may have run out
                raise

    def _submit(self, new: TrainingJob) -> TrainingJob:
        deadline = time.monotonic() + FREEING_SECONDS
        while True:
            try:
                return self._client.submit(new, self._code)
            except ClusterError as error:
                if not trial.is_for_want_of_room(error) or time.monotonic() > deadline:
                    raise
            time.sleep(1)


def _is_suspended(job: TrainingJob) -> bool:
    """Whether all of its ranks have stopped, and are not about to start again."""
    status = job.status
    is_current = job.spec.suspend and status.observed_generation == job.metadata.generation
    return is_current and is_true(status, SUSPENDED)


@contextlib.contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        error.add_note(note)
        raise
