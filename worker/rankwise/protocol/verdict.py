"""One failure, explained."""

import calendar
import time
from dataclasses import dataclass, field

from rankwise.protocol.codec import Word

# A verdict, without its traceback, has to fit in a termination message beside the outcome.
MESSAGE_BYTES = 300
OUTPUT_BYTES = 400
LOCATION_BYTES = 120
TRACEBACK_BYTES = 8 * 1024

# Both give it: the agent when a rank runs out of memory, and the operator when a whole pod does.
HOST_MEMORY_HINT = (
    "raise the pod's memory limit, or use fewer DataLoader workers or a smaller batch"
)
# All that an agent knows when its pod gets SIGTERM. The operator puts Kubernetes' reason in its
# place, also for the workers of earlier releases, so these words must not change.
TOLD_TO_STOP = "was told to stop"


class Cause(Word):
    """The kinds of failure. docs/failures.md explains each."""

    EXCEPTION = "Exception"
    EXIT_CODE = "ExitCode"
    SIGNAL = "Signal"
    HOST_OUT_OF_MEMORY = "HostOutOfMemory"
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
    DEADLOCK = "Deadlock"
    HANG = "Hang"
    SETUP = "Setup"
    DISRUPTED = "Disrupted"
    NODE_LOST = "NodeLost"
    GPU_FAULT = "GpuFault"


class SecondaryFailure(Word):
    """The ways in which a rank fails only because another rank has failed or hung."""

    LOST_PEER = "LostPeer"
    TIMED_OUT = "TimedOut"
    SIZE_MISMATCH = "SizeMismatch"  # a peer sent it more than it expected; either may be wrong


_STAMP = "%Y-%m-%dT%H:%M:%SZ"


def timestamp() -> str:
    return time.strftime(_STAMP, time.gmtime())


def seconds_since_epoch(stamp: str) -> int | None:
    try:
        return calendar.timegm(time.strptime(stamp, _STAMP))
    except ValueError:
        return None


@dataclass(frozen=True)
class Verdict:
    """Why an attempt failed, with the rank, the node and the line where they are known.

    An agent makes one for each failure that it sees, and the coordinator picks the attempt's own
    from those. `cause` is a plain string, so that a reader accepts a cause that is newer than it.
    """

    cause: str
    message: str = ""
    attempt: int = 0
    rank: int | None = None
    node_index: int | None = None
    node_name: str | None = None
    pod_index: int | None = None  # of the pod that ran the node, unless that is `node_index`
    exit_code: int | None = None
    time: str = field(default_factory=timestamp)
    location: str | None = None
    hint: str | None = None
    last_output: str | None = None
    traceback: str | None = None
    recovery_seconds: float | None = None
    warm: bool | None = None
    lost_steps: int | None = None  # finished steps that the next attempt had to take again
    resumed_from: str | None = None  # a `Source`
    is_traceback_logged: bool | None = None  # it is in the log of the rank's node already
    # These two are cleared when it becomes the attempt's verdict.
    secondary: SecondaryFailure | None = None
    failed_ranks: tuple[int, ...] | None = None  # the ranks that failed in this way

    JSON_KEYS = {"secondary": "echo", "failed_ranks": "alike"}

    @property
    def pod(self) -> int | None:
        return self.node_index if self.pod_index is None else self.pod_index

    @property
    def is_disruption(self) -> bool:
        """Whether the cluster is at fault, not the job."""
        return self.cause in (Cause.DISRUPTED, Cause.NODE_LOST, Cause.GPU_FAULT)

    @property
    def is_node_failure(self) -> bool:
        """Whether a whole node failed, and not just one of its ranks."""
        return self.is_disruption or (self.cause == Cause.HOST_OUT_OF_MEMORY and self.rank is None)

    @property
    def is_hang_or_deadlock(self) -> bool:
        return self.cause in (Cause.DEADLOCK, Cause.HANG)

    @property
    def with_hint(self) -> str:
        return f"{self}; hint: {self.hint}" if self.hint else str(self)

    def __str__(self) -> str:
        places = {"rank": self.rank, "node": self.node_index}
        who = " on ".join(f"{word} {index}" for word, index in places.items() if index is not None)
        if self.node_name:
            who += f" ({self.node_name})"
        if self.location:
            who = f"{who} at {self.location}".lstrip()
        return f"{who}: {self.message}" if who else self.message
