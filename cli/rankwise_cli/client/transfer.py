"""Streams a file or a folder to or from one pod."""

import contextlib
import inspect
import io
import json
import tarfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.access import archive
from rankwise_cli.client import remote
from rankwise_cli.client.api import Api
from rankwise_cli.errors import ClusterError, InputError

_CUT_SHORT = "the copy was cut short, as when the pod ends; try again"


class Missing(InputError):
    """The path that was to be copied does not exist."""


@dataclass(frozen=True)
class Copy:
    """A finished copy."""

    source: str
    target: str
    files: int
    size: int  # in bytes
    notes: tuple[str, ...] = ()  # on what was left out, changed meanwhile, or was kept


def receive(
    api: Api,
    pod: str,
    sources: Sequence[str],
    target: Path,
    only: Collection[str] | None = None,
    keep_old: bool = False,
) -> Copy:
    """Copies the first of `sources` that exists. `only` picks from the names of `digests`."""
    notes: list[str] = []
    wanted = None if only is None else list(only)
    with _request(api, pod, action="pack", sources=sources, only=wanted) as process:
        stream = io.BufferedReader(process)
        source = _answer(process, stream, sources)
        try:
            files, size = archive.unpack(stream, target, notes.append, keep_old)
        except tarfile.TarError:
            process.check()
            raise ClusterError(_CUT_SHORT) from None
        except (OSError, archive.Refused) as error:
            raise InputError(f"cannot write {target}: {archive.describe(error)}") from None
        with contextlib.suppress(BrokenPipeError):  # `check` says why
            process.write(b"\n")  # the pod's end waits for this
        process.check()  # a stream that ends between two files looks whole
        return Copy(str(source), str(target), files, size, (*_notes(process), *notes))


def send(api: Api, pod: str, source: str, destination: str) -> Copy:
    """Copies a local file or folder to `destination`, or into it if that is a folder."""
    notes: list[str] = []
    with _request(api, pod, action="unpack", source=source, destination=destination) as process:
        try:
            archive.pack(Path(source), process, notes.append)  # type: ignore[arg-type]
        except BrokenPipeError:
            pass  # the pod has said why
        except (OSError, archive.Refused) as error:
            raise InputError(f"cannot read {source}: {archive.describe(error)}") from None
        stream = io.BufferedReader(process)
        target, files, size = _answer(process, stream)
        process.check()
        return Copy(source, target, files, size, (*notes, *_notes(process)))


def digests(api: Api, pod: str, source: str) -> dict[str, str | None]:
    """The names of a path and of all below it, each with its digest, or None for a folder."""
    with _request(api, pod, action="digests", sources=[source]) as process:
        stream = io.BufferedReader(process)
        return dict(_answer(process, stream, [source]))


@contextlib.contextmanager
def _request(api: Api, pod: str, **request: object) -> Iterator[remote.Process]:
    with remote.python(api, pod, inspect.getsource(archive)) as process:
        with contextlib.suppress(BrokenPipeError):  # `check` says why
            process.write(json.dumps(request).encode() + b"\n")
        yield process


def _answer(process: remote.Process, stream: io.BufferedIOBase, sources: Sequence[str] = ()) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(stream.readline())
    if process.wait() == archive.MISSING:
        raise Missing(f"there is no {' or '.join(sources)}")
    process.check()
    raise ClusterError(_CUT_SHORT)


def _notes(process: remote.Process) -> list[str]:
    return process.errors.decode(errors="replace").splitlines()
