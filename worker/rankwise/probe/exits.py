"""Notices how a script ends: by an exception, by a call to exit, or by reaching its end."""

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
    """Hooks the ways in which a script can end, and remembers which one it took.

    The hooks run on the script's threads, and the sampler reads the result. Only text is kept,
    never an exception, which would keep the script's tensors alive.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._uncaught: ScriptExit | None = None
        self._requested: ScriptExit | None = None  # the latest exit call, which may yet be caught
        self._handled = (0, 0)  # the id of the exception being handled, and the step count then

    def install(self, on_uncaught: Callable[[], None], on_exit: Callable[[bool], None]) -> None:
        """Wraps `sys.excepthook` and the exit functions, and registers an exit handler.

        `on_exit` is called last of all, with True if the process is leaving through `os._exit`.
        """

        def exit_at_once(status: object = None) -> None:
            # multiprocessing turns a child's sys.exit into this.
            if not (self._requested and self._requested.error and self._requested.code == status):
                self._record_exit(status)
            on_exit(True)

        def exit_script(status: object = None) -> None:
            if threading.get_ident() == threading.main_thread().ident:
                self._record_exit(status)

        sys.excepthook = with_hook(sys.excepthook, lambda *_: on_uncaught())
        sys.exit = with_hook(sys.exit, exit_script)
        os._exit = with_hook(os._exit, exit_at_once)
        os._exit.__module__ = "os"  # where pickle will find it
        if quitter := getattr(builtins, "exit", None):
            call = with_hook(type(quitter).__call__, lambda _, code=None: exit_script(code))
            type(quitter).__call__ = call
        atexit.register(with_hook(lambda: None, lambda: on_exit(False)))  # first, so it runs last

    def script_exit(self, is_final: bool) -> ScriptExit | None:
        """How the script has ended, if it has. A call to exit counts only in the final sample.

        It is called for every sample, because a script may have replaced `sys.excepthook`.
        """
        error = getattr(sys, "last_value", None)
        if not self._uncaught and isinstance(error, BaseException) and _ended_the_script(error):
            self._uncaught = replace(self._describe(error, code=1), is_uncaught=True)
        return self._uncaught or (self._requested if is_final else None)

    def handled_exception(self, ticks: int, is_waiting: bool) -> ScriptExit | None:
        """The exception that the script is handling while it waits for its peers, if any.

        It is called for every sample, to rule out a script that goes on training inside an `except`
        block.
        """
        error = main_exception()
        if id(error) != self._handled[0]:
            self._handled = id(error), ticks
        if error is None or not is_waiting or ticks != self._handled[1]:
            return None
        if not isinstance(error, SystemExit):
            return replace(self._describe(error, code=1), is_uncaught=True)
        if not (code := _exit_code(error.code)):
            return None
        return (
            self._requested
            if self._requested and self._requested.code == code
            else ScriptExit(code)
        )

    def _record_exit(self, status: object) -> None:
        code, error = _exit_code(status), sys.exc_info()[1]
        if code and isinstance(error, Exception):
            self._requested = self._describe(error, code)
        else:
            stack = frames.walk(sys._getframe())
            self._requested = ScriptExit(code, location=frames.user_location(stack, self._folder))

    def _describe(self, error: BaseException, code: int) -> ScriptExit:
        # Part by part, so that a long message does not push out the frames.
        parts = [abridge(part, TRACEBACK_BYTES // 2) for part in traceback.format_exception(error)]
        errors = [_summary(link) for link in _chain(error)]
        return ScriptExit(
            code,
            location=frames.user_location(frames.from_traceback("".join(parts)), self._folder),
            error=errors[0],
            chain="\n".join(errors),
            traceback=abridge("".join(parts).rstrip(), TRACEBACK_BYTES),
        )


def with_hook(function: Callable[..., Any], hook: Callable[..., object]) -> Any:
    """Wraps `function` so that `hook` runs first, with the same arguments and errors ignored."""

    @functools.wraps(function)
    def hooked(*args: Any, **options: Any) -> Any:
        with contextlib.suppress(Exception):
            hook(*args, **options)
        return function(*args, **options)

    return hooked


def _exit_code(status: object) -> int:
    return status % 256 if isinstance(status, int) else int(status is not None)


_OUTERMOST_FUNCTIONS = ("<module>", "_run_module_as_main")


def _ended_the_script(error: BaseException) -> bool:
    """Whether the exception in `sys.last_value` really ended the script.

    pytest, a console or a C extension can also leave one there, and then go on.
    """
    if top := error.__traceback__ and error.__traceback__.tb_frame:
        is_main = top.f_globals.get("__name__") in ("__main__", "runpy")
        came_from_the_top = (
            is_main and not top.f_back and top.f_code.co_name in _OUTERMOST_FUNCTIONS
        )
    else:
        came_from_the_top = isinstance(error, SyntaxError)
    return came_from_the_top and not any(
        frame.function in _OUTERMOST_FUNCTIONS for frame in main_stack()[:1]
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The exception and those that led to it, latest first."""
    for _ in range(_MAX_CHAIN):
        if error:
            yield error
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _summary(error: BaseException) -> str:
    """The exception's type and message, without stock phrases or a quoted traceback."""
    lines = traceback.format_exception_only(error)
    text = next((line for line in lines if not line.startswith(" ")), "")
    # A DataLoader, or DataParallel, quotes the whole traceback from its worker.
    if "\nOriginal Traceback" in text:
        quoted = text.rpartition('\n  File "')[2].splitlines()[1:]
        text = "\n".join(line for line in quoted if not line.startswith("  ")) or text
    return clip(condense(text).strip(), _ERROR_BYTES)
