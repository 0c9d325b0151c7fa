"""`rankwise run --fetch`: copies files home when the job waits for that, and says how it went."""

from collections.abc import Sequence
from pathlib import Path

from rankwise_cli.client import Client, fetching
from rankwise_cli.client.transfer import Missing
from rankwise_cli.errors import ClusterError, InputError
from rankwise_cli.output import say
from rankwise_cli.views.copies import say_copied
from rankwise_cli.views.terminal import invocation
from rankwise_operator.api.job import TrainingJob


class Fetch:
    """The paths that one command has yet to fetch."""

    def __init__(self, client: Client, paths: Sequence[str]) -> None:
        self.remaining = list(dict.fromkeys(paths))
        self._client, self._has_begun, self._is_copying = client, False, False

    def on_status(self, job: TrainingJob) -> None:
        """Copies the paths, the first time that the job waits for it."""
        if self._has_begun or not self.remaining or not fetching.is_awaited(job):
            return
        self._has_begun = self._is_copying = True
        with fetching.keeping_pods(self._client, job):
            results = [self._fetch(job, path) for path in list(self.remaining)]
        self._is_copying = False
        if all(results):
            fetching.release(self._client, job)
        else:  # a slip in a name must not cost the model
            self._say_pods_stay(job, "; Ctrl-C here lets them go")

    def abandon(self, job: TrainingJob) -> None:
        """For a user who has stopped following the job. A copy that was cut off can be redone."""
        if self._is_copying:
            self._say_pods_stay(job, "")
        elif self.remaining and not job.status.is_final:
            fetching.release(self._client, job)
            self.report(job)

    def report(self, job: TrainingJob) -> None:
        if self.remaining:
            copy = invocation(self._client, "cp", f"{job.metadata.name}:{self.remaining[0]}", ".")
            can_copy = job.spec.output_path or not (job.status.is_final or self._has_begun)
            say(
                f"not fetched: {', '.join(self.remaining)}"
                + (f"; try `{copy}`" if can_copy else "")
            )

    def _fetch(self, job: TrainingJob, path: str) -> bool:
        """Returns whether the pods are no longer needed for this path."""
        say(f"fetching {path}")
        try:
            for copy in fetching.fetch(self._client, job, path, Path()):
                say_copied(copy)
        except (ClusterError, InputError) as error:
            say(f"cannot fetch {path}: {error}")
            return isinstance(error, Missing) and _is_failing(job)
        self.remaining.remove(path)
        return True

    def _say_pods_stay(self, job: TrainingJob, ending: str) -> None:
        name = job.metadata.name
        shell = invocation(self._client, "shell", name)
        copy = invocation(self._client, "cp", f"{name}:PATH", ".")
        say(f"the pods stay up to {job.spec.fetch_seconds} s, for `{shell}` and `{copy}`{ending}")


def _is_failing(job: TrainingJob) -> bool:
    """Whether the job's last attempt has failed, so that it may well not have written a path."""
    attempt = job.status.attempt
    return attempt is None or any(failure.attempt == attempt for failure in job.status.failures)
