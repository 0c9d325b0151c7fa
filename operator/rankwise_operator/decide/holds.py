"""What status says of a job that keeps its pods after its last failure, and when that ends."""

from rankwise.protocol import history as worker
from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase
from rankwise.protocol.verdict import MESSAGE_BYTES, seconds_since_epoch
from rankwise.text import one_line
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Hold, Status
from rankwise_operator.decide import times
from rankwise_operator.decide.outcome import Outcome
from rankwise_operator.plan.objects import worker_policy

# The coordinator ends a hold. The operator does so this much later, for a job that has none.
MARGIN_SECONDS = 120
_LAST_SECOND = 2**32  # a job can forge the time, and a date has only four digits for its year


def shown(job: TrainingJob, history: History) -> Hold | None:
    if not (hold := history.current_hold):
        return None
    moments = hold.since, history.held_until(worker_policy(job))
    since, until = (times.show(min(max(moment, 0), _LAST_SECOND)) for moment in moments)
    return Hold(since=since, until=until, reason=one_line(hold.reason, MESSAGE_BYTES))


def with_remedy(hold: Hold, message: str) -> str:
    return f"held until {hold.until} for `rankwise shell`, `sync` or `restart`; {message}"


def without_remedy(status: Status) -> str:
    """The status's message as the coordinator gave it."""
    return status.message.removeprefix(with_remedy(status.hold, "") if status.hold else "")


def remembered(status: Status) -> worker.Hold | None:
    """Reads what `shown` has written."""
    if not (hold := status.hold):
        return None
    return worker.Hold(status.attempt or 0, seconds_since_epoch(hold.since) or 0, hold.reason)


def deadline(job: TrainingJob, history: History) -> tuple[float, Outcome] | None:
    """When to fail a held job by ourselves, as when it has lost its pods, and with what outcome."""
    if not history.current_hold or (job.spec.revision or 0) > history.revision:
        return None
    policy, verdict = worker_policy(job), history.failures[-1]
    ends_at = history.held_until(policy) + policy.fetch_seconds + MARGIN_SECONDS
    return ends_at, Outcome(Phase.FAILED, verdict.cause, history.held_failure)
