"""A job's status, which only the operator writes."""

from enum import StrEnum

from pydantic import ConfigDict, Field

from rankwise.protocol.messages import AWAITING_FETCH, FINAL_PHASES, PREPARING, Phase
from rankwise.protocol.verdict import Verdict
from rankwise_operator.api.base import Model

SUSPENDED = "Suspended"  # a phase and a condition, which only the operator can declare
HELD = "Held"  # likewise; a coordinator reports it as Restarting, with a hold in its history


class WaitingReason(StrEnum):
    """Why a job's ranks are not running. Programs read this, and never `status.message`."""

    QUEUED = "Queued"
    CODE_MISSING = "CodeMissing"
    POD_COUNT_EXCEEDED = "PodCountExceeded"
    SCHEDULER_MISSING = "SchedulerMissing"
    PROFILE_UNUSABLE = "ProfileUnusable"
    CREATION_REFUSED = "CreationRefused"
    IMAGE_NOT_PULLED = "ImageNotPulled"
    POD_TOO_LARGE = "PodTooLarge"
    POD_NOT_RUNNING = "PodNotRunning"
    PODS_STARTING = "PodsStarting"
    PREPARING = PREPARING
    AWAITING_FETCH = AWAITING_FETCH


class _Written(Model):
    """A part of status. It ignores unknown fields, which a later operator may have written."""

    model_config = ConfigDict(extra="ignore", validate_by_name=True, strict=False)


class Condition(_Written):
    type: str
    """`Running`, `Stalled`, `Degraded`, `Suspended`, `Held`, `Succeeded` or `Failed`."""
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
    """The index in the job of the node on which it happened."""
    node_name: str | None = None
    """The machine (the Kubernetes Node) that ran that node's pod."""
    pod_index: int | None = None
    """The index in the name of that pod, if it differs from `nodeIndex`, as after a swap."""
    location: str | None = None
    """The innermost line of your own code, as in `train.py:41`."""
    hint: str | None = None
    """What to do about it, if it is a known error."""
    exit_code: int | None = None
    """The exit code, or 128 plus the signal's number."""
    last_output: str | None = None
    """The failed process's last few lines of output, unless an exception explains the failure."""
    traceback: str | None = None
    """The rank's traceback or stack, up to 8 KiB. Only the latest failure keeps one."""
    time: str = ""
    """When it happened."""
    recovery_seconds: float | None = None
    """The time from the failure to the next attempt's first step, and absent until then. For a
    script that shows no steps, it is the time to that attempt's start, and appears once the attempt
    has succeeded or has lasted 5 minutes."""
    warm: bool | None = None
    """Whether every rank of the next attempt started from a standby."""
    lost_steps: int | None = None
    """How many finished steps the job had to take again. Absent until a later attempt takes steps,
    and if it cannot be told."""
    resumed_from: str | None = None
    """Where the job got its training state from afterwards: `Memory` for each node's own snapshot,
    `Peer` for another node's copy, `Checkpoint`, `Script` for a file that the script had saved, or
    `Nothing`. Absent until that is known. Later versions may add others."""

    def verdict(self) -> Verdict:
        return Verdict(**self.model_dump(include=set(Failure.model_fields)))


class SlowRank(_Written):
    rank: int
    """The rank that its peers wait for."""
    node_name: str | None = None
    """The machine (the Kubernetes Node) that it runs on."""
    factor: float
    """How many times longer than its peers it takes to load and work through a step."""
    reason: str | None = None
    """`DataLoader`, `CpuThrottling`, `GpuThrottling` or `GpuHeat`, where there is evidence. Later
    versions may add others."""


class NotFinite(_Written):
    name: str
    """The metric."""
    rank: int
    """The rank on which it first was NaN or infinite."""
    step: int | None = None
    """The step at which it first was."""


class Progress(_Written):
    step: int | None = None
    """The script's own step where that is known, or else the optimizer steps of this attempt."""
    total_steps: int | None = None
    """The step at which the script will end, if that is known."""
    seconds_left: int | None = None
    """An estimate of the time until `totalSteps`. Present only while the job takes steps."""
    steps_per_second: float | None = None
    """The rate over the latest 10 s, or over the latest step if that took longer."""
    goodput: float | None = None
    """The share of time spent training, from 0 to 1. Training is the time between each attempt's
    first step and its last, less that of steps that were lost. The total is the time since the
    ranks first started, less that from a release of all pods, as for a suspension, to the next
    attempt."""
    metrics: dict[str, float] | None = None
    """The latest finite values that the script has logged or given to `rankwise.report()`."""
    not_finite: list[str] | None = None
    """The names of up to 8 metrics that are NaN or infinite on some rank. They are left out of
    `metrics`. A new attempt starts with none."""
    not_finite_since: list[NotFinite] | None = None
    """Where and when each of those began."""
    slow_ranks: list[SlowRank] | None = None
    """Up to 8 ranks that hold the others up, the slowest first. They are cleared when the attempt
    ends or stalls. A finished job shows those that it had at its end."""
    speed: float | None = None
    """With `slowRanks`: the share of its speed that the job has left, from 0 to 1."""


class Charts(_Written):
    seconds: int = 0
    """The time that the charts cover."""
    series: dict[str, str] = {}
    """For `steps/s` and each metric, up to 36 averages, oldest first and separated by spaces."""


class Checkpoint(_Written):
    path: str | None = None
    """The job's own folder inside `spec.checkpoint.path`. Once there is a `step`, another job can
    start from it with `spec.checkpoint.from`."""
    step: int | None = None
    """The step of the newest whole checkpoint in that folder. Absent while there is none."""
    time: str | None = None
    """When that checkpoint was written."""
    snapshot_step: int | None = None
    """The step of the newest snapshot that every node has in memory. It is cleared when the job
    releases its pods. A finished job shows the last one that it had."""


class Hold(_Written):
    since: str = ""
    """When the ranks of the failed attempt had stopped."""
    until: str = ""
    """When the job fails, unless it is set going again or `holdSeconds` is raised."""
    reason: str = ""
    """Why the job may not restart by itself."""


class StatusWarning(_Written):
    reason: str
    """Its kind, in one CamelCase word such as `StartedOver` or `CheckpointFailed`."""
    message: str = ""
    """What happened, and what to do about it."""
    time: str = ""
    """When it was first said in these words."""


class Placement(_Written):
    number: int = 0
    """How often the job has released all of its pods, for a suspension or after
    `scheduling.timeoutSeconds`."""
    incomplete_since: str | None = None
    """Since when only some of the job's pods have had a machine."""
    releasing: bool = False
    """Whether the job's pods are being stopped, in order to release them all."""
    stopping_pods: int = 0
    """How many pods may have had ranks when the release began."""
    stop_deadline: str | None = None
    """When those ranks must have stopped. The release waits until then if one of the pods has
    vanished, as after a deletion by force."""
    retry_time: str | None = None
    """When the job gets new pods, after it released them for `scheduling.timeoutSeconds`."""
    planned_pods: list[str] | None = None
    """The operator's notes on up to 16 replacement pods that it has yet to create, so that it still
    knows how the lost pods ended once they are gone."""
    excluded_machines: list[str] | None = None
    """Machines with a GPU fault that this placement must not use, because Kueue had pinned the
    previous one to them."""
    retired: str | None = None
    """For each pod index, 1 if scaling down has left it without any process, run-length encoded
    like `incarnations`. The pod itself may be gone, and with it the proof."""
    has_secret: bool = False
    """Whether an earlier placement made the job's Secret."""
    has_stepped: bool = False
    """Whether an earlier placement took steps, so that `resumeArgs` apply."""
    suspended_attempt: int = -1
    """The latest attempt that was stopped on purpose, and so needs no recovery. It is -1 if there
    is none."""
    suspended_seconds: int = 0
    """The total time spent suspended, by which the deadlines are extended. Once there is a
    `startTime`, only the time after it counts."""
    running_seconds: float = 0.0
    """The total time of `progress.goodput`, up to the end of the latest attempt that has ended."""
    stepping_seconds: float = 0.0
    """The part of that time that was spent on steps, including those that were lost."""
    work: str | None = None
    """The operator's note on the step that the job has reached and on its latest saves, for the
    job's next pods."""


class Status(_Written):
    phase: str = Phase.PENDING.value
    """`Pending`, `Running`, `Restarting`, `Suspended`, `Held`, `Succeeded` or `Failed`. Later
    versions may add others."""
    message: str = ""
    """One line: what is happening, or what is in the way."""
    waiting_reason: str | None = None
    """If something keeps the job's ranks from running, its kind: `Queued` by a gang scheduler,
    `CodeMissing` until `code` is uploaded, `PodCountExceeded` for a `count/pods` quota,
    `SchedulerMissing`, `ProfileUnusable`, `CreationRefused` if the API server refuses an object for
    another reason, `ImageNotPulled`, `PodTooLarge` for any machine even when idle, `PodNotRunning`,
    `PodsStarting` while nothing is wrong, `Preparing` while a node runs `prepare`, or
    `AwaitingFetch` during `fetchSeconds`. `message` has the details. A job that fails for
    `startDeadlineSeconds` keeps its last value. Later versions may add others."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Standard conditions, for `kubectl wait` and other tools."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    world_size: int | None = None
    """How many ranks the current attempt has, or before the first, how many the job asks for."""
    nodes: int | None = None
    """How many nodes the current attempt has. Between attempts it is that of the last one. Absent
    until the first one starts."""
    spare_nodes: int | None = None
    """How many pods are ready to take a lost node's place. Absent if the job asks for no spares."""
    moved_nodes: dict[str, int] | None = None
    """The nodes of that attempt that do not run in the pod with their own index: the pod's index,
    and the node that it runs."""
    coordinator_pod: str | None = None
    """The name of the pod that runs the job's coordinator, or is to."""
    resizable: bool | None = None
    """Whether `nodes`, `minNodes` and `spareNodes` can be changed while the job has its present
    pods. They cannot under Kueue, or if the pods run the worker of release 0.1.0."""
    selector: str | None = None
    """The label selector of the job's pods, for the scale subresource."""
    attempt: int | None = None
    """The latest attempt, counted from 0. Absent until the first one starts."""
    revision: int | None = None
    """The `spec.revision` that the latest attempt was started with. Absent while that is 0."""
    hold: Hold | None = None
    """Present while the phase is `Held`."""
    restarts: int = 0
    """How many restarts have counted against `maxRestarts`."""
    disruptions: int = 0
    """How many disruptions in a row have counted against `maxDisruptions`."""
    progress: Progress | None = None
    """Training progress, updated every 10 s. Absent until the script takes a step or reports
    something."""
    charts: Charts | None = None
    """The history of `progress` in brief, which `rankwise status` draws once the job has ended."""
    failures: list[Failure] = []
    """The first failure and the latest nine, oldest first."""
    checkpoint: Checkpoint | None = None
    """What Rankwise has kept of the job's training state. The script's own saves are not shown."""
    output_path: str | None = None
    """The job's own folder inside `spec.outputPath`."""
    warnings: list[StatusWarning] | None = None
    """What has cost the job some of its work, or puts that at risk: the latest warning of each
    reason, oldest first. A warning stays after its cause has gone."""
    start_time: str | None = None
    """When the ranks first started."""
    completion_time: str | None = None
    """When the job finished."""
    incarnations: str | None = None
    """How many pods each node has had, run-length encoded: `1x3,2x1` is one each for three nodes,
    then two for the fourth. It keeps a replacement pod from reusing a name."""
    longest_stop_grace_seconds: int | None = None
    """The highest `stopGraceSeconds` that the job's present pods have had. A disconnected pod still
    uses the old value after an edit, so this is how long its ranks may take to stop."""
    placement: Placement | None = None
    """The operator's records of suspensions, of waits for machines, and of what the job's next pods
    must know. A placement is one set of the job's pods, from their creation until all are released.
    Absent while there is nothing to record."""

    @property
    def placed(self) -> Placement:
        """`placement`, or its defaults while it is absent."""
        return self.placement or Placement()

    def with_placement(self, **changes: object) -> "Status":
        """A copy with these fields of `placement` changed. One with only defaults is left out."""
        placement = self.placed.model_copy(update=changes)
        return self.model_copy(
            update={"placement": None if placement == Placement() else placement}
        )

    @property
    def is_final(self) -> bool:
        return self.phase in FINAL_PHASES
