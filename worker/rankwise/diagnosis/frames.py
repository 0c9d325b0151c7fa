"""Parses and formats stacks, and finds the user's own line in one. Outer frames come first."""

import os
import re
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from rankwise.library.origins import package_of
from rankwise.protocol.verdict import LOCATION_BYTES
from rankwise.text import abridge

_FRAME_LINE = re.compile(r'^[ |]*File "([^"\n]+)", line (\d+)(?:,? in (.*))?', re.MULTILINE)
# The standard library, generated code, and the stub that starts a console script.
_NOT_USER_CODE = re.compile(r"/lib(64)?/python3[^/]*/|^<|/torchinductor_|/bin/[^/.]+$")
_RANKWISE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
TIMING_HOOKS = os.path.join(_RANKWISE_FOLDER, "splits", "hooks.py")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def walk(frame: FrameType | None) -> list[Frame]:
    """The stack that ends in `frame`, which is the same whether or not the step is being timed."""
    frames = []
    while frame:
        if (file := frame.f_code.co_filename) != TIMING_HOOKS:
            frames.append(Frame(file, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def from_traceback(text: str) -> list[Frame]:
    """The frames in a traceback, including any that its message quotes, as a DataLoader's does."""
    return [Frame(file, int(line), function) for file, line, function in _FRAME_LINE.findall(text)]


def from_dump(text: str) -> list[Frame]:
    """The stack in faulthandler's dump of the thread that got the signal, or of the main thread."""
    threads = [part for part in re.split(r"(?m)^(?=Thread|Current thread)", text) if "File" in part]
    current = [part for part in threads if part.startswith("Current")]
    return from_traceback("".join((current or threads)[-1:]))[::-1]


def format_stack(frames: Sequence[Frame]) -> str:
    lines = (f'  File "{frame.file}", line {frame.line}, in {frame.function}' for frame in frames)
    return "\n".join(["Stack (most recent call last):", *lines])


def user_location(frames: Sequence[Frame], folder: str) -> str | None:
    """The innermost line of the user's own code, such as train.py:41, relative to `folder`.

    If the program is itself an installed package, that package counts as the user's code.
    """
    frames = [frame for frame in frames if not frame.file.startswith(_RANKWISE_FOLDER)]
    packages = [package_of(frame.file) for frame in frames]
    own = [
        frame
        for frame, package in zip(frames, packages, strict=True)
        if not package
        and (frame.file == frames[0].file == "<string>" or not _is_system_code(frame))
    ]
    if not own and (program := next(filter(None, packages), None)):
        own = [frame for frame, package in zip(frames, packages, strict=True) if package == program]
    if not own:
        return None
    file = os.path.normpath(own[-1].file).removeprefix(folder.rstrip(os.sep) + os.sep)
    return abridge(f"{file.rpartition('-packages/')[2]}:{own[-1].line}", LOCATION_BYTES)


def _is_system_code(frame: Frame) -> bool:
    return bool(_NOT_USER_CODE.search(frame.file))
