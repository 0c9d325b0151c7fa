"""Follows the test job: says what it waits for, starts its measurements, and may give up on it."""

import contextlib
import socket
import time
from collections.abc import Callable

from rankwise.protocol.messages import Phase
from rankwise_cli.client.logs import MAX_FOLLOWED
from rankwise_cli.doctor.job import real_failure
from rankwise_cli.doctor.observations import Observations
from rankwise_cli.errors import ClusterError
from rankwise_cli.output import say
from rankwise_cli.views.why import advice_for
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.status import STALLED, is_true

# Longer than one replica of the operator takes to succeed another.
OPERATOR_SECONDS = 60
SIGNAL_SECONDS = 5


class GiveUp(Exception):
    """The job is not over, but there is nothing more to learn from it."""


class Tracker:
    """Holds the job's latest status and what its log has said.

    The runner gives each line to `seen.read`, and calls `on_status` about once a second or more.
    `connect` opens a connection to a loopback port of node 0.
    """

    def __init__(
        self, job: TrainingJob, timeout: float, connect: Callable[[TrainingJob, int], socket.socket]
    ) -> None:
        self.job, self.seen = job, Observations()
        self._timeout, self._connect = timeout, connect
        self._began, self._said = time.monotonic(), ""
        self._has_signalled = False

    def on_status(self, job: TrainingJob) -> None:
        """Raises GiveUp after a real failure, at the timeout, and if no operator takes the job."""
        self.job, status = job, job.status
        if status.is_final:
            return
        limit = self._timeout if status.message else min(self._timeout, OPERATOR_SECONDS)
        if real_failure(job) or time.monotonic() - self._began > limit:
            raise GiveUp
        is_ready = len(self.seen.settled_nodes) >= min(job.spec.nodes, MAX_FOLLOWED)
        if is_ready and self.seen.start_port and not (self._has_signalled or self.seen.sums):
            self._signal_start(self.seen.start_port)
        elif (activity := self._activity()) and activity != self._said:
            self._said = activity
            say(activity)

    def _activity(self) -> str | None:
        status = self.job.status
        if is_true(status, STALLED):
            return f"Stalled: {status.message}"
        if status.phase == Phase.PENDING and status.message:
            advice = advice_for(status)
            return f"Pending: {status.message}" + (f" ({advice})" if advice else "")
        if status.phase != Phase.RUNNING:
            return None
        if status.attempt:
            return "the ranks have restarted"
        if not self.job.spec.failure_policy.max_restarts and self.seen.sums:
            return "measuring"
        if self._has_signalled or self.seen.sums:
            return f"measuring; then rank {self.job.spec.world_size - 1} crashes on purpose"
        if self.seen.start_port:
            return "the ranks are taking steps; waiting for their standbys to load"
        return "the ranks are starting"

    def _signal_start(self, port: int) -> None:
        self._has_signalled = True
        try:
            with self._connect(self.job, port) as connection, contextlib.suppress(OSError):
                # A forwarded connection that is closed at once may never be made.
                connection.settimeout(SIGNAL_SECONDS)
                connection.recv(1)
        except (OSError, ClusterError) as error:
            say(f"cannot reach rank 0 ({error}); it will start measuring by itself, later")
