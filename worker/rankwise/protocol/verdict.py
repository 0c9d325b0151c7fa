"""One failure, explained, and the choice of it among a failed attempt's evidence."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankwise.protocol.codec import Word

# A verdict has to fit in a termination message beside the outcome.
MESSAGE_BYTES = 300
OUTPUT_BYTES = 400

LOST_COORDINATOR = "lost contact with the coordinator"
_ECHO = re.compile(
    f"{LOST_COORDINATOR}|Connection (closed|reset) by (remote )?peer|gloo/transport.*Broken pipe"
    "|remote process exited|DistNetworkError"
)


class Cause(Word):
    EXIT_CODE = "ExitCode"
    SIGNAL = "Signal"
    HOST_OUT_OF_MEMORY = "HostOutOfMemory"
    SETUP = "Setup"
    DISRUPTED = "Disrupted"
    NODE_LOST = "NodeLost"
    GPU_FAULT = "GpuFault"


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


@dataclass(frozen=True)
class Verdict:
    cause: str
    message: str = ""
    attempt: int = 0
    rank: int | None = None
    node_index: int | None = None
    node_name: str | None = None
    exit_code: int | None = None
    time: str = field(default_factory=timestamp)
    last_output: str | None = None

    @property
    def is_disruption(self) -> bool:
        """Whether the cluster is at fault, not the job."""
        return self.cause in (Cause.DISRUPTED, Cause.NODE_LOST, Cause.GPU_FAULT)

    @property
    def took_the_node(self) -> bool:
        return self.is_disruption or (self.cause == Cause.HOST_OUT_OF_MEMORY and self.rank is None)

    @property
    def is_echo(self) -> bool:
        """Whether this only says that somebody else went away."""
        return bool(_ECHO.search(f"{self.message}\n{self.last_output}"))

    def __str__(self) -> str:
        places = {"rank": self.rank, "node": self.node_index}
        who = " on ".join(f"{word} {index}" for word, index in places.items() if index is not None)
        if self.node_name:
            who += f" ({self.node_name})"
        return f"{who}: {self.message}" if who else self.message


def blame(evidence: Iterable[Verdict]) -> Verdict | None:
    """The verdict that best explains the others. Among equals, the earliest wins."""
    return min(evidence, key=_distance_from_cause, default=None)


def _distance_from_cause(verdict: Verdict) -> tuple[bool, bool, bool]:
    # Losing a whole node makes healthy ranks fail, never the other way round.
    return verdict.cause != Cause.SETUP, not verdict.took_the_node, verdict.is_echo
