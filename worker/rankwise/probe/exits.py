"""Notices how a script ends: by an exception, by a call to exit, or by running out."""

import atexit
import builtins
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rankwise.diagnosis import frames
from rankwise.diagnosis.boilerplate import condense
from rankwise.probe.stack import main_exception, main_stack
from rankwise.protocol.samples import ScriptExit
from rankwise.protocol.verdict import TRACEBACK_BYTES
from rankwise.text import abridge, clip

_ERROR_BYTES = 1000
_MAX_CHAIN = 4


class Exits:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._uncaught: ScriptExit | None = None
        self._asked: ScriptExit | None = None  # which the script may still catch
        self._handled = (0, 0)  # the id of the exception being handled, and the step count then

    def install(self, on_uncaught: Callable[[], None], on_goodbye: Callable[[bool], None]) -> None:
        """`on_goodbye` is told whether the process is in a hurry."""

        def exit_at_once(status: object = None) -> None:
            # multiprocessing turns a child's sys.exit into this.
            if not (self._asked and self._asked.error and self._asked.code == status):
                self._note_exit(status)
            on_goodbye(True)

        def exit_script(status: object = None) -> None:
            if threading.get_ident() == threading.main_thread().ident:
                self._note_exit(status)

        sys.excepthook = preceded(sys.excepthook, lambda *_: on_uncaught())
        sys.exit = preceded(sys.exit, exit_script)
        os._exit = preceded(os._exit, exit_at_once)
        os._exit.__module__ = "os"  # where pickle will find it
        if quitter := getattr(builtins, "exit", None):
            call = preceded(type(quitter).__call__, lambda _, code=None: exit_script(code))
            type(quitter).__call__ = call
        atexit.register(preceded(lambda: None, lambda: on_goodbye(False)))  # first, so it runs last

    def ending(self, is_goodbye: bool) -> ScriptExit | None:
        """Asked on every sample, because a script may have replaced `sys.excepthook`."""
        error = getattr(sys, "last_value", None)
        if not self._uncaught and isinstance(error, BaseException) and _ended_the_script(error):
            self._uncaught = replace(self._describe(error, code=1), is_uncaught=True)
        return self._uncaught or (self._asked if is_goodbye else None)

    def handling(self, beats: int, is_waiting: bool) -> ScriptExit | None:
        """The exception that a script is cleaning up after, while that waits for its peers.

        Asked on every sample, to rule out a script that goes on training inside an `except` block.
        """
        error = main_exception()
        if id(error) != self._handled[0]:
            self._handled = id(error), beats
        if error is None or not is_waiting or beats != self._handled[1]:
            return None
        if not isinstance(error, SystemExit):
            return replace(self._describe(error, code=1), is_uncaught=True)
        if not (code := _exit_code(error.code)):
            return None
        return self._asked if self._asked and self._asked.code == code else ScriptExit(code)

    def _note_exit(self, status: object) -> None:
        code, error = _exit_code(status), sys.exc_info()[1]
        if code and isinstance(error, Exception):
            self._asked = self._describe(error, code)
        else:
            stack = frames.walk(sys._getframe())
            self._asked = ScriptExit(code, location=frames.own_line(stack, self._folder))

    def _describe(self, error: BaseException, code: int) -> ScriptExit:
        # Part by part, so that a long message does not push out the frames.
        parts = [abridge(it, TRACEBACK_BYTES // 2) for it in traceback.format_exception(error)]
        errors = [_summary(it) for it in _chain(error)]
        return ScriptExit(
            code,
            location=frames.own_line(frames.from_traceback("".join(parts)), self._folder),
            error=errors[0],
            chain="\n".join(errors),
            traceback=abridge("".join(parts).rstrip(), TRACEBACK_BYTES),
        )


def preceded(function: Callable[..., Any], hook: Callable[..., object]) -> Any:
    """The function, with a hook that gets the same arguments first and can never fail it."""

    @functools.wraps(function)
    def hooked(*args: Any, **options: Any) -> Any:
        with contextlib.suppress(Exception):
            hook(*args, **options)
        return function(*args, **options)

    return hooked


def _exit_code(status: object) -> int:
    return status % 256 if isinstance(status, int) else int(status is not None)


_SCRIPT = ("<module>", "_run_module_as_main")


def _ended_the_script(error: BaseException) -> bool:
    """pytest, a console or a C extension can also leave an exception behind, and then go on."""
    if top := error.__traceback__ and error.__traceback__.tb_frame:
        is_main = top.f_globals.get("__name__") in ("__main__", "runpy")
        came_from_the_top = is_main and not top.f_back and top.f_code.co_name in _SCRIPT
    else:
        came_from_the_top = isinstance(error, SyntaxError)
    return came_from_the_top and not any(it.function in _SCRIPT for it in main_stack()[:1])


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CHAIN):
        if error:
            yield error
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    text = next((line for line in lines if not line.startswith(" ")), "")
    # A DataLoader, or DataParallel, quotes the whole traceback from its worker.
    if "\nOriginal Traceback" in text:
        quoted = text.rpartition('\n  File "')[2].splitlines()[1:]
        text = "\n".join(line for line in quoted if not line.startswith("  ")) or text
    return clip(condense(text).strip(), _ERROR_BYTES)
