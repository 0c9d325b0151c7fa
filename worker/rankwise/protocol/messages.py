"""The messages between agents, the coordinator and the operator.

Agents send their whole state and the coordinator its whole order, never a difference. So a
repeated message changes nothing, and a new connection needs no replay.
"""

from dataclasses import dataclass

from rankwise.protocol.codec import Word
from rankwise.protocol.history import History, Policy
from rankwise.protocol.identity import Assignment
from rankwise.protocol.outputs import WrittenFiles
from rankwise.protocol.progress import Progress, ProgressSample
from rankwise.protocol.queries import EndOfAnswer, NodeView, Query, Stack, Stacks, Trend
from rankwise.protocol.rank_state import RankState
from rankwise.protocol.revisions import (
    CodeArchive,
    CodeRequest,
    Revision,
    RevisionRequest,
    RevisionState,
)
from rankwise.protocol.roster import Predecessor, Vacancy
from rankwise.protocol.snapshots import Fetch, Parts, SnapshotOrder, SnapshotReport
from rankwise.protocol.standby import SharedImports
from rankwise.protocol.verdict import Verdict
from rankwise.protocol.voters import Contact, Voters
from rankwise.protocol.work import JobWarning


class Phase(Word):
    """A job's phase, as its status shows it."""

    PENDING = "Pending"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


FINAL_PHASES = (Phase.SUCCEEDED, Phase.FAILED)
# What a node's state and the report say while that node runs the job's `prepare`.
RUNNING_PREPARE, PREPARING = "running prepare", "Preparing"
# What the report says while the job's pods stay only so that files can be copied out of them.
AWAITING_FETCH = "AwaitingFetch"


class Action(Word):
    """What an order tells every agent to do."""

    RUN = "Run"
    STOP = "Stop"  # also means "wait" to a node without ranks
    SUCCEED = "Succeed"
    FAIL = "Fail"


class Triage(Word):
    """What agents are asked for between an attempt's first failure and the order to stop."""

    QUIESCE = "Settle"  # report once each rank has failed or is waiting
    SURVEY = "Survey"  # also report every rank's state: no failure so far is a cause


@dataclass(frozen=True)
class Store:
    """Where node 0 hosts PyTorch's store. Without a host, agents use the coordinator's."""

    port: int
    host: str | None = None
    xla_port: int | None = None  # for the coordinator of JAX or torch_xla


@dataclass(frozen=True)
class Hardware:
    """What a node's preflight has found."""

    gpus: tuple[str, ...] | None = None  # those that ranks see, if that is known
    driver: str | None = None
    p2p_limitation: str | None = None  # why NCCL must do without peer-to-peer and InfiniBand

    JSON_KEYS = {"p2p_limitation": "flaw"}


@dataclass(frozen=True)
class NodeState:
    """An agent's whole state. It sends this to the coordinator after every change."""

    attempt: int = -1  # the latest attempt that the agent has had an order about
    busy: bool = False  # some process of that attempt may be alive
    done: bool = False  # all of its ranks exited 0 before any stop order
    failure: Verdict | None = None
    leaving_in: float | None = None  # the pod was told to stop, and had this long to do so
    store: Store | None = None  # its offer for the next attempt, should it be node 0
    preparing: str | None = None  # what the node is doing, until it is ready
    unfit: Verdict | None = None  # why it never will be ready, or why it is leaving its machine
    hardware: Hardware = Hardware()
    finished_triage: Triage | None = None  # the step of the triage that it has completed
    exit_codes: tuple[int, ...] = ()  # of the ranks that failed by themselves
    is_warm: bool = False  # all of its ranks started from standbys
    is_blocked: bool = False  # its ranks were told to stop, and all that are left wait in NCCL
    workspace_version: str | None = None  # of the user's code and files on this node
    hidden_failure: Verdict | None = None  # of a script whose wrapper exited with 0
    has_standbys: bool = False  # its next start is as warm as it can be
    has_snapshots: bool = False  # it may hold some
    voters_version: tuple[int, ...] = ()  # the latest that it has been sent
    written_files: WrittenFiles | None = None  # None if there is nothing to say of them
    revision: Revision | None = None  # the newest with which it could start an attempt
    code_problem: str | None = None  # why it cannot unpack a newer one's code
    code_conflicts: tuple[str, ...] = ()  # the files of `revision` that it will not use

    JSON_KEYS = {"finished_triage": "settled"}


@dataclass(frozen=True)
class Welcome:
    """A pod's first message to any caller. It says how good a claim its coordinator has.

    The defaults describe a coordinator that cannot move, in one of node 0's pods.
    """

    incarnation: int
    pod: int = 0
    is_coordinator: bool = True  # if not, the pod hangs up after this message
    redirect: Contact | None = None  # the coordinator that such a pod follows
    has_quorum: bool = True
    term: int = 0  # 0 until it has had a quorum
    is_appointed: bool = False  # by the operator, or by the former coordinator
    former: Contact | None = None  # the coordinator that it means to take over from
    has_former_ended: bool = False

    @property
    def is_fixed(self) -> bool:
        """Whether it cannot move, and so has its quorum without a term.

        An operator that was rolled back makes such a coordinator, and can reach no other.
        """
        return self.has_quorum and not self.term

    @property
    def claim(self) -> tuple[int, ...]:
        """Of two coordinators, everyone prefers the one for which this is higher."""
        strength = self.is_fixed, self.has_quorum, self.term, self.is_appointed
        return *strength, -self.pod, self.incarnation

    def is_from(self, contact: "Contact | Welcome | None") -> bool:
        return bool(contact and (self.pod, self.incarnation) == (contact.pod, contact.incarnation))


@dataclass(frozen=True)
class Join:
    """An agent's first message on each connection."""

    node: int  # the pod's index
    incarnation: int
    instance: str  # tells two agents apart even if their incarnation is the same
    state: NodeState
    history: History
    machine: str | None = None
    predecessor: Predecessor | None = None  # for as long as that pod can matter
    dialled: str | None = None  # the IP at which it found the coordinator
    shape: tuple[int, ...] = ()  # nodes and ranks per node, as this agent was told
    progress: ProgressSample | None = None
    contact: Contact | None = None  # if it can run a coordinator
    voters: Voters | None = None  # the latest that it has been sent
    silent_seconds: float = 0.0  # since it last heard from the coordinator of those voters
    assignment: Assignment | None = None  # the latest that it knows of

    JSON_KEYS = {"progress": "pulse"}


@dataclass(frozen=True)
class Dismissal:
    """Tells an agent that it has no place in the job, so that it stops its ranks and exits."""

    reason: str


@dataclass(frozen=True)
class Heartbeat:
    """Sent every second and echoed by the coordinator. The echo renews the agent's lease."""

    sent: float  # by the sender's clock
    # The coordinator's clock in an echo, which the next heartbeat repeats. That proves to the
    # coordinator until when it has been heard.
    stamp: float | None = None


@dataclass(frozen=True)
class Order:
    """What the coordinator wants of every agent. It sends this after every change."""

    action: Action
    history: History
    grace: float  # between SIGTERM and SIGKILL
    max_restarts: int
    store: Store | None = None
    message: str = ""
    p2p_limitation: str | None = None  # of any node's hardware, which all nodes then allow for
    triage: Triage | None = None
    progress: Progress | None = None  # only with the outcome
    resumes: bool = False  # the command gets `resumeArgs`
    warm_restart: bool = True
    asked_to_leave: str | None = None  # the agent, by its instance, that is to leave its machine
    is_urgent: bool = False  # report waiting ranks at once, since one is handling an exception
    kills_blocked: bool = False  # every rank that is left is blocked, so the grace is of no use
    assignment: Assignment | None = None  # the latest attempt's
    # The policy's stop grace, which is all that an agent gives its ranks once it may have been
    # replaced. `grace` can be longer.
    stop_grace: float | None = None
    is_cut_off: bool = False  # the coordinator may have been replaced, along with any of its agents
    protects_checkpoints: bool = True
    is_planned: bool = False  # no rank has failed, so all can finish a step and save before SIGTERM
    blamed_failures: int = 0  # in a row, for which `asked_to_leave` is to leave
    released: tuple[int, ...] = ()  # the pods that are to exit, since the job has been scaled down
    wants_imports: bool = False  # one node is to send what its ranks import, for the spares
    policy: Policy | None = None  # for whichever pod runs the coordinator next
    voters: Voters | None = None
    successor: Contact | None = None  # this coordinator has resigned in favour of that pod
    revision: Revision | None = None  # to get ready for; the attempt's own is in `history`

    JSON_KEYS = {"triage": "inquest", "p2p_limitation": "flaw", "asked_to_leave": "ousted"}


@dataclass(frozen=True)
class Succession:
    """What a coordinator that resigns tells its successor, just before the order that says so."""

    history: History
    is_fenced: bool = False  # no pod can have ranks, so the successor need not wait
    vacancies: tuple[Vacancy, ...] = ()
    seconds_since_failure: float | None = None
    is_suspending: bool = False


@dataclass(frozen=True)
class Silence:
    """Pods from which the coordinator has heard nothing for a whole lease."""

    nodes: tuple[int, ...]
    incarnation: int | None = None  # of the pods that it last heard, if any
    is_long: bool = False  # they have been silent for two leases


@dataclass(frozen=True)
class Observe:
    """An observer's first message. It asks for the report now and whenever that changes."""


@dataclass(frozen=True)
class Suspension:
    """An observer's notice that it is about to stop the job's pods, to suspend the job."""


@dataclass(frozen=True)
class Report:
    """The coordinator's view of the job, from which the operator makes the job's status."""

    phase: Phase
    message: str
    history: History
    progress: Progress | None = None
    is_stalled: bool = False
    silences: tuple[Silence, ...] = ()
    assignment: Assignment | None = None  # while an attempt may have ranks
    waiting_reason: str | None = None  # for the status field of that name
    warnings: tuple[JobWarning, ...] = ()  # this coordinator's latest of each reason
    spares: int = 0  # that are ready
    has_quorum: bool = True
    # The pods that it cannot reach may be training on without it, so none must be replaced.
    may_be_outvoted: bool = False
    voters: tuple[Contact, ...] = ()  # where to look if this coordinator goes
    trend: Trend | None = None  # in brief, for the charts that outlive the coordinator


@dataclass(frozen=True)
class TerminationMessage:
    """What an agent leaves in its pod's status for the operator.

    Kubernetes may cut off its end, so the most important fields come first.
    """

    outcome: Phase | None = None
    ran: bool = False  # this pod has started ranks
    history: History = History()
    message: str = ""
    unfit: Verdict | None = None  # why this pod left for another to take its place
    progress: Progress | None = None  # with the outcome
    is_released: bool | None = None  # it has left because the job was scaled down


Message = (
    Welcome
    | Join
    | Dismissal
    | Heartbeat
    | NodeState
    | ProgressSample
    | RankState
    | Order
    | Observe
    | Suspension
    | Report
    | Query
    | NodeView
    | Trend
    | Stack
    | Stacks
    | EndOfAnswer
    | SnapshotOrder
    | SnapshotReport
    | Fetch
    | Parts
    | Policy
    | Succession
    | SharedImports
    | CodeRequest
    | CodeArchive
    | RevisionRequest
    | RevisionState
)

# Each message's kind on the wire. Running jobs rely on these, so they never change.
KINDS: dict[str, type[Message]] = {
    "Welcome": Welcome,
    "Join": Join,
    "Dismissal": Dismissal,
    "Heartbeat": Heartbeat,
    "NodeState": NodeState,
    "Pulse": ProgressSample,
    "Sighting": RankState,
    "Order": Order,
    "Observe": Observe,
    "Suspension": Suspension,
    "Report": Report,
    "Inquiry": Query,
    "NodeView": NodeView,
    "Trend": Trend,
    "Stack": Stack,
    "Stacks": Stacks,
    "Answered": EndOfAnswer,
    "SnapshotOrder": SnapshotOrder,
    "SnapshotReport": SnapshotReport,
    "Fetch": Fetch,
    "Parts": Parts,
    "Policy": Policy,
    "Succession": Succession,
    "SharedImports": SharedImports,
    "CodeRequest": CodeRequest,
    "CodeArchive": CodeArchive,
    "RevisionRequest": RevisionRequest,
    "RevisionState": RevisionState,
}
