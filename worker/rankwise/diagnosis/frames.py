"""Finds the user's own line in a stack."""

import os
import re
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import rankwise
from rankwise.protocol.verdict import LOCATION_BYTES
from rankwise.text import abridge

_WRITTEN = re.compile(r'^[ |]*File "([^"\n]+)", line (\d+)(?:,? in (.*))?', re.MULTILINE)
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
# The standard library, generated code, and the stub that starts a console script.
_PLUMBING = re.compile(r"/lib(64)?/python3[^/]*/|^<|/torchinductor_|/bin/[^/.]+$")
_OURS = os.path.dirname(rankwise.__file__) + os.sep


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def walk(frame: FrameType | None) -> list[Frame]:
    """Outermost first, as in every list here."""
    frames = []
    while frame:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def from_traceback(text: str) -> list[Frame]:
    """Also those that a message quotes, as a DataLoader's does for its worker's."""
    return [Frame(file, int(line), function) for file, line, function in _WRITTEN.findall(text)]


def from_dump(text: str) -> list[Frame]:
    """Of the thread that got the signal in faulthandler's dump, or else of the main thread."""
    threads = [part for part in re.split(r"(?m)^(?=Thread|Current thread)", text) if "File" in part]
    current = [part for part in threads if part.startswith("Current")]
    return from_traceback("".join((current or threads)[-1:]))[::-1]


def show(frames: Sequence[Frame]) -> str:
    lines = (f'  File "{it.file}", line {it.line}, in {it.function}' for it in frames)
    return "\n".join(["Stack (most recent call last):", *lines])


def own_line(frames: Sequence[Frame], folder: str) -> str | None:
    """Such as train.py:41. Where the program itself is installed, its package is the user's."""
    frames = [it for it in frames if not it.file.startswith(_OURS)]
    packages = [match and match[1] for match in (_PACKAGE.match(it.file) for it in frames)]
    own = [
        frame
        for frame, package in zip(frames, packages, strict=True)
        if not package and (frame.file == frames[0].file == "<string>" or not _is_plumbing(frame))
    ]
    if not own and (program := next(filter(None, packages), None)):
        own = [frame for frame, it in zip(frames, packages, strict=True) if it == program]
    if not own:
        return None
    file = os.path.normpath(own[-1].file).removeprefix(folder.rstrip(os.sep) + os.sep)
    return abridge(f"{file.rpartition('-packages/')[2]}:{own[-1].line}", LOCATION_BYTES)


def _is_plumbing(frame: Frame) -> bool:
    return bool(_PLUMBING.search(frame.file))
