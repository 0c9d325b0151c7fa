"""Follows a job on a cluster: prints its logs, and says what it is waiting for."""

import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from rankwise.protocol.messages import Phase
from rankwise_cli.client import Client, size
from rankwise_cli.client.logs import MAX_FOLLOWED
from rankwise_cli.errors import ClusterError
from rankwise_cli.output import say
from rankwise_cli.run import results
from rankwise_cli.run.fetch import Fetch
from rankwise_cli.signals import exiting_on_signals
from rankwise_cli.views.terminal import invocation
from rankwise_operator.api.job import TrainingJob

# How long a new job may go without a status before the user is told to check the operator.
OPERATOR_SECONDS = 15


def follow_to_end(
    client: Client, job: TrainingJob, result: Path | None, fetch: Sequence[str] = ()
) -> int:
    """Follows a job that was just submitted, and returns the exit code of `rankwise run`.

    Ctrl-C, a closed pipe and a lost connection all leave the job running. A job that succeeds
    gives 2 if a path in `fetch` could not be copied.
    """
    name, spec, began, last_said = job.metadata.name, job.spec, time.monotonic(), ""
    fetcher = Fetch(client, fetch)

    def on_status(latest: TrainingJob) -> None:
        nonlocal job, last_said
        job, status, message = latest, latest.status, last_said
        if status.observed_generation is None and time.monotonic() - began > OPERATOR_SECONDS:
            message = f"no operator has seen the job yet; try `{invocation(client, 'doctor')}`"
        elif status.message and not status.is_final and status.phase != Phase.RUNNING:
            message = f"{status.phase}: {status.message}"
        if message != last_said:
            say(last_said := message)
        fetcher.on_status(latest)

    try:
        say(f"submitted {name} in the namespace {client.namespace}: {size.describe(spec)}")
        warn_of_unfollowed_nodes(job)
        with exiting_on_signals():
            for line in client.logs(job, follow=True, on_status=on_status):
                print(line.text, flush=True)
    except KeyboardInterrupt:
        fetcher.abandon(job)
        say_job_continues(client, job)
        return 130
    except (ClusterError, BrokenPipeError, SystemExit) as error:
        if isinstance(error, ClusterError) and error.status == HTTPStatus.GONE:  # it was deleted
            say(str(error))
            return 1
        fetcher.abandon(job)
        say_job_continues(client, job)
        raise
    has_succeeded = results.report_outcome(job, result)
    fetcher.report(job)
    if has_succeeded:
        return 2 if fetcher.remaining else 0
    say(f"`{invocation(client, 'why', name)}` has more")
    return 1


def say_job_continues(client: Client, job: TrainingJob) -> None:
    """Tells a user who has stopped following the job how to get back to it, or end it."""
    name = job.metadata.name
    follow, stop = (invocation(client, command, name) for command in ("logs -f", "delete"))
    say(f"{name} stays on the cluster; follow it with `{follow}`, or end it with `{stop}`")


def warn_of_unfollowed_nodes(job: TrainingJob) -> None:
    if job.spec.pods > MAX_FOLLOWED:
        say(f"following the first {MAX_FOLLOWED} pods; `logs --rank` reaches the others")
