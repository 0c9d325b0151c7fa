"""What goes into the agent's state machine, and what comes out of it."""

from dataclasses import dataclass

from rankwise.protocol.messages import Dismissal, Hardware, Order, Store, TerminationMessage, Triage
from rankwise.protocol.outputs import WrittenFiles
from rankwise.protocol.revisions import Revision
from rankwise.protocol.verdict import Verdict


@dataclass(frozen=True)
class RanksStatus:
    """The processes of the latest attempt that this node has started."""

    is_busy: bool = False  # some process may be alive, or the GPUs are being checked
    is_done: bool = False  # every rank exited 0 without being told to stop
    is_stopping: bool = False
    is_stuck: bool = False  # a process has survived SIGKILL for too long
    is_blocked: bool = False  # they were told to stop, and all that are left wait in NCCL
    failure: Verdict | None = None
    hidden_failure: Verdict | None = None  # of a script whose wrapper exited with 0
    lost_gpu: Verdict | None = None
    exit_codes: tuple[int, ...] = ()
    finished_triage: Triage | None = None  # the step of the triage that this node has completed


@dataclass(frozen=True)
class LocalStatus:
    """What is true of the node right now. The loop reads it afresh for every event."""

    ranks: RanksStatus | None = None
    preparing: str | None = None  # what the node is doing, until it is ready
    unfit: Verdict | None = None  # why it never will be ready
    hardware: Hardware = Hardware()
    store: Store | None = None  # the ports for the next attempt, should it be node 0
    is_warm: bool = False  # the latest attempt's ranks all started from standbys
    workspace_version: str | None = None
    has_standbys: bool = False  # its next start is as warm as it can be
    has_snapshots: bool = False  # it may hold some
    written_files: WrittenFiles | None = None
    revision: Revision | None = None  # the newest that it has ready
    code_problem: str | None = None  # why it cannot unpack a newer one's code
    code_conflicts: tuple[str, ...] = ()


@dataclass(frozen=True)
class StatusChanged:
    """Something in the `LocalStatus` has changed."""


@dataclass(frozen=True)
class LeaseChecked:
    """Comes at short intervals, and says whether the coordinator has been heard from lately."""

    is_held: bool


@dataclass(frozen=True)
class TerminationRequested:
    """The pod was told to stop, as by SIGTERM from the kubelet."""


@dataclass(frozen=True)
class LaunchFailed:
    """The answer to a `StartRanks` that could not be carried out."""

    problem: str


Event = Order | Dismissal | StatusChanged | LeaseChecked | TerminationRequested | LaunchFailed


@dataclass(frozen=True)
class ForgetRanks:
    """Drop the status of the former attempt's processes, all of which have ended."""


@dataclass(frozen=True)
class StartRanks:
    order: Order


@dataclass(frozen=True)
class SitOut:
    """This pod is a spare in the attempt that the order starts."""

    order: Order


@dataclass(frozen=True)
class SetTriage:
    """Tell the monitor how closely the coordinator wants the running ranks looked at."""

    triage: Triage | None
    is_urgent: bool


@dataclass(frozen=True)
class StopRanks:
    """Send SIGTERM, and SIGKILL `grace` seconds after it. A repeat can only extend that time."""

    grace: float
    is_planned: bool = False  # SIGTERM may wait until the ranks have taken a last snapshot


@dataclass(frozen=True)
class LimitGrace:
    """Kill ranks that are being stopped no later than this many seconds from now."""

    seconds: float


@dataclass(frozen=True)
class KillBlockedRanks:
    """End the grace at once for ranks that wait in NCCL, where no SIGTERM handler can run."""


@dataclass(frozen=True)
class WriteTerminationMessage:
    message: TerminationMessage


@dataclass(frozen=True)
class SendState:
    """Send the coordinator this node's state, as it is after the effects before this one."""


@dataclass(frozen=True)
class Log:
    text: str


# These do nothing on a node that has no ranks.
RanksEffect = SetTriage | StopRanks | LimitGrace | KillBlockedRanks
Effect = ForgetRanks | StartRanks | SitOut | RanksEffect | WriteTerminationMessage | SendState | Log
