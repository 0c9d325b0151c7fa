"""A job's spec. The descriptions of its fields become the CRD's and docs/reference.md.

Each CEL rule, which the API server checks, stands beside the validator that checks the same thing
without a cluster.
"""

import contextlib
import re
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise.protocol.history import PROGRESS_SECONDS, Policy
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS
from rankwise_operator.api.base import DNS_NAME, MAX_INT, Model, rules
from rankwise_operator.api.checkpoint import Checkpointing
from rankwise_operator.api.folders import check_folder, folder_field
from rankwise_operator.api.pod import TRAINER, EnvVar, PodTemplate, Resources

MAX_NODES = 4096
MAX_SPARES = 256
MIN_LEASE_SECONDS = 5  # a few heartbeats
MAX_PROCS = 256
MAX_FILES = 64
# `kubectl apply` copies the whole manifest into an annotation, and those hold 256 KiB.
MAX_FILES_BYTES = 200 * 1024
# A Secret holds 1 MiB.
CODE_KEY, CODE_PART_BYTES, MAX_CODE_PARTS = "part", 2**20, 16

# Slash-separated names, none of which is empty, `.` or `..`.
_NAME = r"(\.?[^/.\x00][^/\x00]*|\.\.[^/\x00]+)"
_FILE_PATH = f"^{_NAME}(/{_NAME})*$"
_BAD_PATH = "each file's name must be a relative path without . or .., such as data/labels.txt"
_CLASH = "a file cannot have the name of another file's folder"
_TOO_BIG = f"files may hold {MAX_FILES_BYTES // 1024} KiB in all; ship more with `rankwise run`"
_NO_PROGRAM = "the first item of command is the program, and cannot be empty"
_SHARED_GPU = "procsPerNode cannot exceed gpusPerNode, because two ranks cannot share a GPU"
NO_IMAGE = "image is required on a cluster; use any image that has python3 and your libraries"

_NO_QUEUES = "queue needs a gang of Kueue or Volcano"
_MIN_ABOVE_NODES = "minNodes cannot exceed nodes; lower minNodes, or raise nodes"
KUEUE_IS_FIXED = (
    "minNodes cannot be below nodes under Kueue, which admits a fixed group of pods; "
    "remove minNodes, and use spareNodes to replace a lost node quickly"
)
NOT_RESIZABLE = (
    "cannot be changed while this job has its pods, because Kueue has admitted them as a fixed "
    "group or because they run the worker of release 0.1.0; suspend the job, edit it once it is "
    "Suspended, and resume it"
)

# These can change while the job runs, if its status says that it is resizable.
SIZE_FIELDS = ("nodes", "minNodes", "spareNodes")
# These can change at any time. Everything else can change only while the job is suspended.
MUTABLE = (
    "failurePolicy",
    "suspend",
    "revision",
    "fetchSeconds",
    "startDeadlineSeconds",
    "activeDeadlineSeconds",
    "ttlSecondsAfterFinished",
)

SPEC_RULES = rules(
    (
        "!has(self.procsPerNode) || self.gpusPerNode == 0 || self.procsPerNode <= self.gpusPerNode",
        _SHARED_GPU,
    ),
    ("!has(self.minNodes) || self.minNodes <= self.nodes", _MIN_ABOVE_NODES),
    (
        "!has(self.minNodes) || self.minNodes >= self.nodes || self.scheduling.gang != 'Kueue'",
        KUEUE_IS_FIXED,
    ),
    (
        "has(self.image) || (has(self.template) && has(self.template.spec)"
        " && has(self.template.spec.containers)"
        f" && self.template.spec.containers.exists(c, c.name == '{TRAINER}' && has(c.image)))",
        NO_IMAGE,
    ),
)


class FailurePolicy(Model):
    max_restarts: int = Field(default=Policy.max_restarts, ge=0, le=MAX_INT)
    """How often the job restarts after a failure of its own, such as an exception or a crash."""
    max_disruptions: int = Field(
        default=Policy.max_disruptions,
        ge=0,
        le=MAX_INT,
        description="How many deleted, evicted or lost pods the job survives in a row. They do not "
        "count against `maxRestarts`. "
        f"An attempt that lasts {PROGRESS_SECONDS} s resets the count.",
    )
    stop_grace_seconds: int = Field(default=Policy.stop_grace_seconds, ge=0, le=MAX_INT)
    """After one rank fails, how long the others get between SIGTERM and SIGKILL."""
    fail_on_exit_codes: list[Annotated[int, Field(ge=1, le=255)]] = Field(
        default=[], max_length=255
    )
    """Exit codes that fail the job at once, with no restart. A rank exits with 1 after an uncaught
    exception, and with 128 plus the signal's number after a signal."""
    warm_restart: bool = Policy.warm_restart
    """Makes restarts faster by keeping a standby for each rank: a waiting process that has already
    imported the script's libraries."""
    hang_timeout_seconds: int | None = Field(default=None, ge=1, le=MAX_INT)
    """Fails an attempt with the cause `Hang` once it has been stalled this long. Make it longer
    than the job's longest evaluation, checkpoint or start-up. By default a stall is only
    reported."""
    # No default, which the API server would add to every job: an older operator could read none.
    protect_checkpoints: bool | None = None
    """Protects the script's own saves from restarts. A save that is cut short leaves the file that
    it was replacing whole, and an attempt that starts over keeps the earlier file as
    `NAME.attempt-N`. The default is true. With `false`, the script's files are left alone."""
    hold_seconds: int | None = Field(default=None, ge=0, le=MAX_INT)
    """How long a job keeps its pods after a failure of its own that it may not retry, before it
    fails. Meanwhile its phase is `Held`, `rankwise shell` works, and `rankwise sync` or
    `rankwise restart` sets it going again. The pods keep their GPUs. The default is 0."""
    slow_machine_seconds: int | None = Field(default=None, ge=1, le=MAX_INT)
    """Swaps a machine for a spare once a rank on it has been slow for this long. That needs
    `spareNodes`, and spends no restart. By default a slow rank is only reported."""

    def for_worker(self) -> Policy:
        return Policy(
            self.max_restarts,
            self.max_disruptions,
            self.stop_grace_seconds,
            self.hang_timeout_seconds,
            tuple(self.fail_on_exit_codes),
            self.warm_restart,
            protect_checkpoints=self.protect_checkpoints is not False,
            hold_seconds=self.hold_seconds or 0,
            slow_machine_seconds=self.slow_machine_seconds,
        )


class Scheduling(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("!has(self.queue) || self.gang in ['Kueue', 'Volcano']", _NO_QUEUES)
        )
    )

    gang: Literal["None", "Kueue", "Volcano", "Coscheduling"] = "None"
    """The gang scheduler that admits all of the job's pods together. With `None`, a job that has
    the label `kueue.x-k8s.io/queue-name` still uses Kueue."""
    queue: str | None = Field(default=None, max_length=63, pattern=f"^{DNS_NAME}$")
    """Kueue's LocalQueue or Volcano's Queue. For Kueue it defaults to the job's label
    `kueue.x-k8s.io/queue-name`. Otherwise the default is the queue named `default`."""
    timeout_seconds: int = Field(default=900, ge=1, le=MAX_INT)
    """How long the job waits while only some of its pods have a machine. It then releases all of
    its pods, and tries again later."""
    exclude_machines: (
        list[Annotated[str, Field(max_length=253, pattern=f"^{DNS_NAME}$")]] | None
    ) = Field(default=None, max_length=256)
    """The names of machines (Kubernetes Nodes) that the job's pods must not run on. This is added
    to any node affinity that the profile or the template has."""

    @model_validator(mode="after")
    def _has_queues(self) -> Self:
        if self.queue and self.gang not in ("Kueue", "Volcano"):
            raise ValueError(_NO_QUEUES)
        return self


class Code(Model):
    secrets: list[Annotated[str, Field(max_length=253, pattern=f"^{DNS_NAME}$")]] = Field(
        default=[],
        max_length=MAX_CODE_PARTS,
        description="The Secrets that hold the folder as a `.tar.gz`, in order. Each has one piece "
        f"of the archive under the key `{CODE_KEY}`.",
    )
    digest: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """The SHA-256 of that archive. `rankwise sync` sets it, so that running pods can tell the new
    code from any other."""


class Spec(Model):
    nodes: int = Field(default=1, ge=1, le=MAX_NODES)
    """How many nodes the job trains on. Each is one pod. It can be changed while the job runs, also
    with `kubectl scale`."""
    # These three have no default, which the API server would add to every job: an older operator
    # could read none.
    min_nodes: int | None = Field(default=None, ge=1, le=MAX_NODES)
    """The fewest nodes that the job trains on while pods are missing. It grows back when they
    arrive. The default is `nodes`, which it cannot exceed. Under Kueue it cannot be lower."""
    spare_nodes: int | None = Field(default=None, ge=0, le=MAX_SPARES)
    """How many extra pods wait, prepared and warm, to take a lost node's place. They hold their
    GPUs meanwhile. The default is 0."""
    lease_seconds: int | None = Field(default=None, ge=MIN_LEASE_SECONDS, le=3600)
    """How long a pod may be out of touch before it counts as lost, and stops its own ranks. The
    default is 15. A lower value replaces a dead machine sooner, but restarts the job after a
    shorter network fault."""
    gpus_per_node: int = Field(default=0, ge=0, le=MAX_PROCS)
    """How many GPUs each pod asks for."""
    procs_per_node: int | None = Field(default=None, ge=1, le=MAX_PROCS)
    """How many ranks each pod runs. The default is the command's `--nproc-per-node` if it has one,
    or else one rank for each GPU, or 1 without GPUs."""
    image: str | None = Field(default=None, pattern=r"^\S+$")
    """Any image with `python3` 3.10 or newer. Local mode does not use it."""
    command: list[str] = Field(
        min_length=1, json_schema_extra=rules(("size(self) == 0 || self[0] != ''", _NO_PROGRAM))
    )
    """What each rank runs, without a shell. `$(NAME)` expands from the rank's environment, as in
    `$(RANK)`, and `$$(NAME)` prevents that. If the command starts with torchrun, Rankwise reads
    torchrun's flags and starts the ranks in its place."""
    resume_args: list[str] = []
    """Arguments, such as `--resume`, that are added to the end of `command` once an earlier attempt
    has taken training steps. If the script then fails because it finds nothing to resume from, the
    next attempt runs without them, and that does not count against `maxRestarts`."""
    checkpoint: Checkpointing | None = None
    """Even when empty, as `{}`, this makes the Hugging Face Trainer and Lightning keep snapshots in
    memory, and resume from them after a failure. `path` adds checkpoints on a volume. A script that
    calls `rankwise.keep()` has snapshots without this field."""
    output_path: str | None = folder_field("outputPath")
    """A folder on a volume that all nodes share, in which the job makes a folder of its own:
    `status.outputPath`, which ranks find in `RANKWISE_OUTPUT_DIR`. It also gets each pod's log, and
    a copy of what the job writes to its working folder. Deleting the job does not delete it. The
    path must be absolute, except in local mode, where it starts from the current folder."""
    takes_over: str | None = Field(default=None, max_length=63, pattern=f"^{DNS_NAME}$")
    """The name of an earlier job's folder, such as `gpt-3f9a1`, if this job goes on with that job's
    work. It then uses that folder inside `outputPath`, and gets `resumeArgs` from its first
    attempt. `rankwise run --replace --resume` sets it."""
    fetch_seconds: int | None = Field(default=None, ge=0, le=MAX_INT)
    """How long the pods stay after the last attempt, so that files can be copied out of them.
    Meanwhile `status.waitingReason` is `AwaitingFetch`, and removing this field ends the wait.
    `rankwise run --fetch` sets and removes it."""
    launch: Literal["PerRank", "PerNode"] = "PerRank"
    """With `PerRank`, the command runs once for each rank. With `PerNode`, it runs once on each
    node and starts that node's ranks itself, as `accelerate launch` does."""
    auto_init: Literal["None", "Torch", "Jax"] = "None"
    """For a script that does not set up distributed training itself. When the script imports the
    chosen framework, each rank selects its device and connects to the other ranks."""
    prepare: str | None = Field(default=None, max_length=16 * 1024)
    """A shell script that runs once in each pod, before the ranks. They inherit what it exports.
    It stops at its first error, and is then tried again up to `maxRestarts` times."""
    entrypoint: list[str] = []
    """A command that wraps Rankwise's agent in each pod, such as the image's own entrypoint or
    `uv run`. It must end by running its arguments, and pass SIGTERM on to them."""
    working_dir: str | None = Field(default=None, min_length=1)
    """The ranks' working directory. The default is the folder that holds `code` and `files` if the
    job has any, or else the image's working directory. A relative path starts from that default."""
    files: dict[str, Annotated[str, Field(max_length=MAX_FILES_BYTES)]] = Field(
        default={},
        max_length=MAX_FILES,
        description=f"Text files by relative path, {MAX_FILES_BYTES // 1024} KiB in all. They are "
        "unpacked into a writable folder, where the ranks start. One that begins with `#!` is "
        "executable.",
        json_schema_extra=rules(
            (f"self.all(name, name.matches(r'{_FILE_PATH}'))", _BAD_PATH),
            ("self.all(a, self.all(b, !b.startsWith(a + '/')))", _CLASH),
            (f"self.map(name, size(bytes(self[name]))).sum() <= {MAX_FILES_BYTES}", _TOO_BIG),
        ),
    )
    code: Code = Code()
    """A folder that `rankwise run` has uploaded. It is unpacked into the same folder as `files`,
    before them. While the job runs, it can change only along with a higher `revision`."""
    revision: int | None = Field(default=None, ge=0, le=MAX_INT)
    """Raising this number restarts the ranks in their pods, with the present `code`. That does not
    count against `maxRestarts`, and it sets a held job going again. `rankwise sync` and
    `rankwise restart` raise it. It can never be lowered. The default is 0."""
    env: list[EnvVar] = Field(default=[], max_length=1000)
    """Environment variables, as in a container. Those that identify a rank, such as `RANK`, cannot
    be set."""
    resources: Resources = Resources()
    """CPU, memory and other resources for each pod's ranks together, as in a container."""
    gpu_resource: str = Field(
        default="nvidia.com/gpu", pattern=r"^([a-z0-9.-]+/[A-Za-z0-9][A-Za-z0-9_.-]*)?$"
    )
    """The name of the resource that `gpusPerNode` asks for. Set it to the empty string to ask for
    none, when the GPUs come from resource claims."""
    profile: str | None = Field(default=None, max_length=63)
    """The name of a pod template that the admin has defined in the chart's values. The default is
    the chart's `defaultProfile`. The empty string selects no profile."""
    template: PodTemplate = PodTemplate()
    """A pod template that is merged over the operator's pod and the profile, like a strategic merge
    patch: entries of a list are matched by their key, such as `name`, and your values win."""
    failure_policy: FailurePolicy = FailurePolicy()
    """When to restart and when to give up."""
    scheduling: Scheduling = Scheduling()
    """Queues and gang scheduling."""
    suspend: bool = False
    """Set it to true to stop the ranks gracefully and free their GPUs, and back to false to resume.
    This does not count against `maxRestarts`, and the deadlines pause meanwhile."""
    start_deadline_seconds: int | None = Field(default=None, ge=1, le=MAX_INT)
    """Fails the job if its ranks have not started this long after it was created."""
    active_deadline_seconds: int | None = Field(default=None, ge=1, le=MAX_INT)
    """Fails the job this long after its ranks first started."""
    ttl_seconds_after_finished: int | None = Field(default=None, ge=0, le=MAX_INT)
    """Deletes the job, with its pods and their logs, this long after it has finished."""

    @property
    def procs(self) -> int:
        """How many ranks each node runs, with the defaults of `procsPerNode` applied."""
        return self.procs_per_node or self._torchrun_procs() or self.gpus_per_node or 1

    def _torchrun_procs(self) -> int | None:
        with contextlib.suppress(SetupError):
            wrapper = torchrun.unwrap(self.command)
            return wrapper.procs if wrapper else None
        return None

    @property
    def least_nodes(self) -> int:
        """`minNodes`, with its default applied."""
        return self.min_nodes or self.nodes

    @property
    def pods(self) -> int:
        """How many pods the job is to have, with its spares."""
        return self.nodes + (self.spare_nodes or 0)

    @property
    def is_elastic(self) -> bool:
        """Whether the job can train while some of its pods are missing."""
        return self.least_nodes < self.pods

    @property
    def lease(self) -> float:
        """`leaseSeconds`, with its default applied."""
        return self.lease_seconds or DEFAULT_LEASE_SECONDS

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs

    @property
    def has_image(self) -> bool:
        containers = self.template.spec.containers or []
        return bool(self.image) or any(
            container.name == TRAINER and container.image for container in containers
        )

    _is_a_folder = field_validator("output_path")(check_folder)

    @field_validator("command")
    @classmethod
    def _names_a_program(cls, command: list[str]) -> list[str]:
        if not command[0]:
            raise ValueError(_NO_PROGRAM)
        return command

    @field_validator("files")
    @classmethod
    def _files_fit(cls, files: dict[str, str]) -> dict[str, str]:
        for name in files:
            if not re.fullmatch(_FILE_PATH, name):
                raise ValueError(f"{_BAD_PATH}; got {name!r}")
            if any(other.startswith(f"{name}/") for other in files):
                raise ValueError(f"{_CLASH}; got {name!r}")
        if sum(len(text.encode()) for text in files.values()) > MAX_FILES_BYTES:
            raise ValueError(_TOO_BIG)
        return files

    @model_validator(mode="after")
    def _a_gpu_for_each_rank(self) -> Self:
        if 0 < self.gpus_per_node < (self.procs_per_node or 0):
            raise ValueError(f"{_SHARED_GPU}; got {self.procs} ranks for {self.gpus_per_node}")
        return self

    @model_validator(mode="after")
    def _min_nodes_can_be_met(self) -> Self:
        if self.least_nodes > self.nodes:
            raise ValueError(f"{_MIN_ABOVE_NODES}; got {self.min_nodes} and {self.nodes}")
        if self.least_nodes < self.nodes and self.scheduling.gang == "Kueue":
            raise ValueError(KUEUE_IS_FIXED)
        return self
