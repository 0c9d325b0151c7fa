"""What a script has imported, and the lines of JSON between an agent and a standby.

All of a job's pods run the same worker, so these fields need no compatibility.
"""

from dataclasses import dataclass, field

from rankwise.protocol import codec

# Stands for the script's arguments, among the position variables below.
ARGUMENTS = "sys.argv"
# Carries a source file's bytes through JSON as they are, whatever the file's own encoding.
SOURCE_ENCODING = "latin-1"


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int


@dataclass(frozen=True)
class RecordedImport:
    """One import of an installed module, with the process state in which the script made it.

    Imports that a library makes while it is being imported are not recorded separately.
    """

    name: str
    file: str | None
    path: tuple[str, ...]  # sys.path
    folder: str
    # What the script had changed in os.environ by then. None stands for a deleted variable.
    env_changes: dict[str, str | None] = field(default_factory=dict)
    # The global random generators that the script had seeded or drawn from.
    used_generators: tuple[str, ...] = ()
    fromlist: tuple[str, ...] = ()  # the names after `from name import`
    # The rank had joined its peers or taken a step, so it could not have started over alone.
    is_after_join: bool = False
    # A GPU context existed when the import ended, so the import may have created it.
    had_gpu_context: bool = False
    # The shared libraries that it loaded. Known only if a GPU context existed before it began.
    shared_libraries: tuple[str, ...] | None = None
    # The user's frames that made it, innermost first. Empty if a library made it lazily.
    callers: tuple[SourceLine, ...] = ()
    latest_source: str | None = None  # the last of the user's files to be imported before it


@dataclass(frozen=True)
class ImportRecord:
    """What a running rank has imported, in order, for its standby to import ahead of time."""

    imports: tuple[RecordedImport, ...] = ()
    memory_bytes: int = 0  # the private memory of an interpreter that has made these imports
    program: str = ""  # sys.argv[0]
    stop_reason: str | None = None  # why later imports were left out
    # The modification time of each of the user's own modules, in the order of their imports.
    source_mtimes: dict[str, int] = field(default_factory=dict)
    position: dict[str, str] = field(default_factory=dict)  # the rank's RANK, WORLD_SIZE and so on
    data_version: str | None = None  # of the shipped files that are not Python source


@dataclass(frozen=True)
class SharedImports:
    """One node's import records, for the pods that have never run a rank.

    One agent sends it, and the coordinator passes it on unread. Its JSON fits in 60 KiB.
    """

    packed: str = ""  # see `agent/standby/sharing.py`


@dataclass(frozen=True)
class StandbyOrder:
    """From the agent to a standby. The first order starts it loading."""

    import_record: ImportRecord | None = None  # if None, it reads the script's first lines
    unsafe_modules: tuple[str, ...] = ()  # it must stop before importing any of these
    is_throttled: bool = False  # ranks are running, so it must leave them the CPU
    undecided: tuple[str, ...] = ()  # the position variables that no import may rely on
    watches_arguments: bool = False  # the command has a position variable in it
    # The user's files as they were when the record was made, in `SOURCE_ENCODING`.
    sources: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] | None = None  # releases it, to run as the rank with these variables
    # With `env`: the words of the command that have changed, by their index from its end.
    changed_words: dict[int, str] = field(default_factory=dict)
    # For a launcher's rank: the standby's socket on which that rank's standard streams have come.
    streams_socket: int | None = None


@dataclass(frozen=True)
class StandbyReport:
    """From a standby to the agent: it has loaded, or else why it will have to start cold."""

    cold_reason: str | None = None
    unsafe_module: str | None = None  # the module whose import was the reason
    skipped: str | None = None  # the first library that it left out, since it may start CUDA
    position_reads: tuple[str, ...] = ()  # the position variables that its imports have relied on
    pause_reason: str | None = None  # why it waits for its release in the middle of an import
    is_record_outdated: bool = False  # an edit has changed the script's imports


def encode(message: StandbyOrder | StandbyReport) -> bytes:
    """One line of JSON. Surrogates pass, since variables and paths need not be valid UTF-8."""
    return codec.dumps(message).encode(errors="surrogatepass") + b"\n"
