"""What a probe tells its agent, as lines of JSON over loopback: a hello, then samples."""

from dataclasses import dataclass

from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.rank_state import RankState
from rankwise.protocol.standby import ImportRecord

SAMPLE_SECONDS = 0.5
# A rank counts as blocked once nothing about it has changed for so long.
BLOCKED_SECONDS = 0.4
# The agent's requests, of one byte each.
SAMPLE_NOW, SURVEY, RECIPE, LIVE_STACK = b".", b"?", b"i", b"g"
READ_EARLY = b"!"  # read the latest collectives without waiting for STILL_SECONDS
TEST_BLOCKED = b"b"  # say whether the script is blocked where no signal handler can run


@dataclass(frozen=True)
class Hello:
    secret: str
    pid: int
    rank: int
    world_size: int | None
    folder: str  # where the script started
    is_for_dumps: bool = False  # a second connection, on which faulthandler writes plain text


@dataclass(frozen=True)
class ScriptExit:
    """How the script ended, if by an exception or a call to exit."""

    code: int
    is_uncaught: bool = False
    location: str | None = None
    error: str | None = None  # the exception's type and message, also if it was caught
    chain: str = ""  # the same for it and for each exception that led to it
    traceback: str | None = None


@dataclass(frozen=True)
class Sample:
    progress: ProgressSample
    state: RankState
    thread: int = 0  # the probe's own
    has_joined: bool = False  # a process group, at any time
    awaits_gpu: bool = False  # an NCCL collective is outstanding
    is_surveyed: bool = False
    ending: ScriptExit | None = None
    is_goodbye: bool = False  # the script and its exit handlers are over
    recipe: ImportRecord | None = None  # on request
    live_stack: RankState | None = None  # on request: where it is, even while it takes steps
    handling: ScriptExit | None = None  # the exception in whose handler it waits for its peers
    is_blocked: bool = False  # on request
