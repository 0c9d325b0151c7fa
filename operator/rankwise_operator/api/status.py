"""What the operator says of a job."""

from pydantic import ConfigDict, Field

from rankwise.protocol.messages import FINAL_PHASES, Phase
from rankwise.protocol.verdict import Verdict
from rankwise_operator.api.base import Model

SUSPENDED = "Suspended"  # a phase and a condition, which only the operator can declare


class _Written(Model):
    """Built in Python as well as read from JSON, which a later operator may have written."""

    model_config = ConfigDict(extra="ignore", validate_by_name=True, strict=False)


class Condition(_Written):
    type: str
    """`Running`, `Stalled`, `Suspended`, `Succeeded` or `Failed`."""
    status: str
    """`True` or `False`."""
    reason: str = ""
    """Why, in one CamelCase word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: str = ""
    """When `status` last changed."""


class Failure(_Written):
    attempt: int
    """The attempt that failed."""
    cause: str
    """`Exception`, `ExitCode`, `Signal`, `HostOutOfMemory`, `GpuOutOfMemory`, `Deadlock`, `Hang`,
    `Setup`, `Disrupted`, `NodeLost` or `GpuFault`. Later versions may add others."""
    message: str = ""
    """What happened, in one line."""
    rank: int | None = None
    """The rank at fault, if the evidence singles one out."""
    node_index: int | None = None
    """Its node's place in the job."""
    node_name: str | None = None
    """The machine that ran that node."""
    location: str | None = None
    """The innermost line of your own code, as in `train.py:41`."""
    hint: str | None = None
    """What to do about it, if it is a known error."""
    exit_code: int | None = None
    """The exit code, or 128 plus the signal."""
    last_output: str | None = None
    """The last few lines that it wrote, unless an exception says more."""
    traceback: str | None = None
    """Its traceback or stack, up to 8 KiB. Only the latest failure keeps one."""
    time: str = ""
    """When it happened."""
    recovery_seconds: float | None = None
    """From the failure to the next attempt's first step, or to its start until it takes one."""
    warm: bool | None = None
    """Whether every rank of the next attempt started from a standby."""

    def verdict(self) -> Verdict:
        return Verdict(**self.model_dump(include=set(Failure.model_fields)))


class Progress(_Written):
    step: int | None = None
    """The step that the script has reported, or else how many this attempt's optimizers took."""
    steps_per_second: float | None = None
    """Over the latest 10 s, or the latest step if that took longer."""
    goodput: float | None = None
    """The share of the time since the ranks first started, in this placement, that lay between an
    attempt's first step and its last."""
    metrics: dict[str, float] | None = None
    """The latest values given to `rankwise.report()`."""


class Placement(_Written):
    number: int = 0
    """How often the job has released all of its pods, for a suspension or after
    `scheduling.timeoutSeconds`."""
    incomplete_since: str | None = None
    """Since when only some of its pods have been on machines."""
    releasing: bool = False
    """Whether its pods are being stopped."""
    retry_time: str | None = None
    """When it makes new ones, after `scheduling.timeoutSeconds`."""
    has_secret: bool = False
    """Whether an earlier placement made the job's Secret."""
    has_stepped: bool = False
    """Whether an earlier placement took steps, so that `resumeArgs` apply."""
    suspended_attempt: int = -1
    """The latest attempt that needs no recovery, since the job was stopped on purpose, or -1."""
    suspended_seconds: int = 0
    """For how long it has been suspended, since `startTime` if there is one."""


class Status(_Written):
    phase: str = Phase.PENDING.value
    """`Pending`, `Running`, `Restarting`, `Suspended`, `Succeeded` or `Failed`. Later versions
    may add others."""
    message: str = ""
    """One line: what is happening, or what is in the way."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """For `kubectl wait` and other tools."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    world_size: int | None = None
    """How many ranks the job has."""
    attempt: int | None = None
    """The latest attempt, counted from 0. Absent until the first one starts."""
    restarts: int = 0
    """How much of `maxRestarts` is spent."""
    disruptions: int = 0
    """How much of `maxDisruptions` is spent."""
    progress: Progress | None = None
    """Renewed every 10 s. Absent until the script takes a step or reports something."""
    failures: list[Failure] = []
    """The first failure and the latest nine, oldest first."""
    start_time: str | None = None
    """When the ranks first started."""
    completion_time: str | None = None
    """When the job finished."""
    incarnations: str | None = None
    """How many pods each node has had, in runs: `1x3,2x1` is one each for three nodes, then two
    for the fourth. It keeps a replacement from reusing a name."""
    placement: Placement | None = None
    """The operator's records of suspensions and of waits for room. Absent until there are any."""

    @property
    def placed(self) -> Placement:
        return self.placement or Placement()

    def with_placement(self, **changes: object) -> "Status":
        placement = self.placed.model_copy(update=changes)
        return self.model_copy(
            update={"placement": None if placement == Placement() else placement}
        )

    @property
    def is_final(self) -> bool:
        return self.phase in FINAL_PHASES
