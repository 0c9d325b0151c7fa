"""What the operator, or local mode, hands to an agent: a folder of files and some variables."""

from dataclasses import dataclass, field

from rankwise.protocol.codec import Word
from rankwise.protocol.history import History
from rankwise.protocol.roster import Predecessor

JOB_FILE = "job.json"
POLICY_FILE = "policy.json"
HANDOVER_FILE = "handover.json"
TOKEN_FILE = "token"
WORKER_FILE = "worker.zip"
CODE_PREFIX = "code-"  # these files, in the order of their names, make up one .tar.gz

LOOPBACK = "127.0.0.1"
MAX_UNPACKED_BYTES = 256 * 2**20

# The folder, inside the agent's home, that `code` and `files` are unpacked into.
WORK_FOLDER = "work"


class Variable(Word):
    """The environment variables with which an agent is started."""

    CONFIG = "RANKWISE_CONFIG"  # the folder with the files above
    HOME = "RANKWISE_HOME"  # a writable folder
    TERMINATION_MESSAGE = "RANKWISE_NOTE"  # the path to write it to
    COORDINATOR = "RANKWISE_COORDINATOR"
    PORT = "RANKWISE_PORT"
    LISTEN_PORT = "RANKWISE_LISTEN_PORT"  # where this pod answers for the coordinator
    LEASE = "RANKWISE_LEASE_SECONDS"  # which `timing.py` reads
    READY_PORT = "RANKWISE_READY_PORT"
    ADDRESS = "RANKWISE_ADDRESS"  # this node's IP
    MACHINE = "RANKWISE_MACHINE"
    INCARNATION = "RANKWISE_INCARNATION"
    REVISION = "RANKWISE_REVISION"  # that the pod was made with
    TOKEN = "RANKWISE_TOKEN"  # in place of the token file
    LISTENER = "RANKWISE_LISTENER"  # local mode: in place of LISTEN_PORT, a listening socket
    PARENT_PIPE = "RANKWISE_LIFELINE"  # local mode: a pipe that closes when the CLI dies


class AutoInit(Word):
    NONE = "None"
    TORCH = "Torch"
    JAX = "Jax"


class LaunchMode(Word):
    PER_RANK = "PerRank"
    PER_NODE = "PerNode"


@dataclass(frozen=True)
class CheckpointConfig:
    """The job's `spec.checkpoint`. Without a folder, snapshots stay in memory."""

    folder: str | None = None  # the job's own, inside `spec.checkpoint.path`; absolute
    every_seconds: int = 600
    keep: int = 2
    start_from: str | None = None  # another job's folder, or one checkpoint in it; absolute


@dataclass(frozen=True)
class JobConfig:
    """The parts of a job's spec that the worker needs. They never change while its pods live."""

    command: tuple[str, ...]
    run_id: str = "none"
    auto_init: AutoInit = AutoInit.NONE
    launch: LaunchMode = LaunchMode.PER_RANK
    prepare: str | None = None
    gpus: int = 0  # how many NVIDIA GPUs each node was promised
    working_dir: str | None = None
    pod_grace_seconds: int = 30
    files: dict[str, str] = field(default_factory=dict)
    resume_args: tuple[str, ...] = ()
    checkpoint: CheckpointConfig | None = None
    name: str | None = None  # the job's
    output_folder: str | None = None  # the job's own, inside `spec.outputPath`; absolute
    takes_over: bool = False  # from an earlier job, whose steps count as this job's


@dataclass(frozen=True)
class Handover:
    """What a replacement pod needs to know about the time before it."""

    history: History = History()
    predecessor: Predecessor | None = None
