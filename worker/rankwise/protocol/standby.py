"""What a script has imported, and the lines of JSON between an agent and a standby."""

from dataclasses import dataclass, field

from rankwise.protocol import codec


@dataclass(frozen=True)
class Import:
    """Of an installed module, by something other than the import of another."""

    name: str
    file: str | None
    path: tuple[str, ...]  # sys.path
    folder: str
    changes: dict[str, str | None] = field(default_factory=dict)  # the script's, to os.environ
    used: tuple[str, ...] = ()  # the random generators that the script had seeded or drawn from
    members: tuple[str, ...] = ()  # after `from name import`
    is_late: bool = False  # the rank had met its peers, so could no longer start over by itself
    had_gpu: bool = False  # there was a GPU context by its end, so it may be what made one
    # The shared libraries that it loaded. Known only if there was a context before it began.
    native: tuple[str, ...] | None = None


@dataclass(frozen=True)
class ImportRecord:
    imports: tuple[Import, ...] = ()
    size: int = 0  # the bytes of private memory that an interpreter with these takes
    program: str = ""  # sys.argv[0]
    ends: str | None = None  # why later imports were left out
    sources: dict[str, int] = field(default_factory=dict)  # the user's files, by when last edited


@dataclass(frozen=True)
class StandbyOrder:
    """To a standby. The first one starts it loading."""

    recipe: ImportRecord | None = None  # without one, it goes by the script's first lines
    barred: tuple[str, ...] = ()  # it must stop short of these modules
    is_paced: bool = False  # ranks are running beside it
    env: dict[str, str] | None = None  # with this it becomes the rank


@dataclass(frozen=True)
class StandbyReport:
    """From a standby: it has loaded, or else why it will have to start cold."""

    objection: str | None = None
    barred: str | None = None  # the module that was in the way
    skipped: str | None = None  # the first library that it left out, since it may start CUDA


def encode(message: StandbyOrder | StandbyReport) -> bytes:
    """Variables and paths need not be valid UTF-8."""
    return codec.dumps(message).encode(errors="surrogatepass") + b"\n"
