"""Turns a rank's raw output into whole, prefixed lines."""

import asyncio
import codecs
import collections
import contextlib
import math
import os
import re
import select
import threading
import time
from collections.abc import Iterator

from rankwise import console
from rankwise.text import plain

LINE_LIMIT = 64 * 1024  # characters; a longer line continues on the next
REDRAW_SECONDS = 2.0  # a progress bar is shown this often, and when it ends
TAIL_LINES = 200  # C++ prints a long stack after the reason for an abort
# How long an exiting agent waits for streams that a process out of its reach keeps open.
OPEN_STREAM_SECONDS = 1.0
_RELAY_THREAD = "relay"


def wait_for_reader() -> None:
    """Blocks until all output has been passed on, however late its reader comes."""
    seconds_left, pause = OPEN_STREAM_SECONDS, 0.005
    while seconds_left > 0 and any(
        thread.name == _RELAY_THREAD for thread in threading.enumerate()
    ):
        time.sleep(pause)
        if not console.is_writing():
            seconds_left -= pause


class Lines:
    """Splits a byte stream into lines, and limits how often a progress bar is shown.

    A carriage return starts a redraw of the current line, which marks that line as a progress bar.
    One relay thread owns each instance.
    """

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._text = ""
        self._after_carriage_return = False  # the next text overwrites `_text`
        self._is_bar = False
        self._shown: str | None = None
        self._shown_at = -math.inf

    @property
    def has_unshown_bar(self) -> bool:
        return self._is_bar and self._text not in ("", self._shown)

    def feed(self, data: bytes, now: float) -> Iterator[str]:
        """Yields the lines that `data` completes. Empty data ends the stream."""
        for piece in re.split(r"([\r\n])", self._decoder.decode(data, final=not data)):
            if piece == "\n":
                yield from self._end_line()
            elif piece == "\r":
                self._after_carriage_return = self._is_bar = True
            elif piece:
                yield from self._append(piece, now)
        if not data and self._text:
            yield from self._end_line()

    def show_bar(self, now: float) -> Iterator[str]:
        """Yields the progress bar's current text, unless that has been shown already."""
        if self.has_unshown_bar:
            self._shown, self._shown_at = self._text, now
            yield self._text

    def _append(self, piece: str, now: float) -> Iterator[str]:
        if self._after_carriage_return:
            if now - self._shown_at >= REDRAW_SECONDS:
                yield from self.show_bar(now)
            self._text, self._after_carriage_return = "", False
        self._text += piece
        while len(self._text) > LINE_LIMIT:
            yield self._text[:LINE_LIMIT]
            self._text = self._text[LINE_LIMIT:]

    def _end_line(self) -> Iterator[str]:
        if self._text != self._shown:
            yield self._text
        self._text, self._shown = "", None
        self._after_carriage_return = self._is_bar = False


class Output:
    """Relays one process's stdout and stderr to the agent's, and keeps the last lines for verdicts.

    Each stream has its own thread, so a slow log reader slows that process and never the agent.
    """

    def __init__(self, label: str, is_shown: bool = True, is_buffered: bool = False) -> None:
        """`is_buffered` keeps the output back until `release`, as a standby needs."""
        self.tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self.last_line_at = time.monotonic()  # of the tail
        self.writes = 0  # grows with any output, also with a line that has not ended yet
        self._prefix, self._is_shown = f"[{label}] ", is_shown
        self._loop = asyncio.get_running_loop()
        self._ended: list[asyncio.Future[None]] = []
        self._is_buffered, self._lock = is_buffered, threading.Lock()
        self._unshown: collections.deque[tuple[int, list[str]]]
        self._unshown = collections.deque(maxlen=TAIL_LINES)

    @contextlib.contextmanager
    def pipe(self, stream: int) -> Iterator[int]:
        """Yields a descriptor for a child to inherit. What it writes there goes to our `stream`."""
        source, sink = os.pipe()
        ended = self._loop.create_future()
        self._ended.append(ended)
        threading.Thread(
            target=self._relay, name=_RELAY_THREAD, args=(source, stream, ended), daemon=True
        ).start()
        try:
            yield sink
        finally:
            os.close(sink)

    async def drain(self, seconds: float) -> None:
        """Waits for both streams to end, but only so long: a leftover child can keep them open."""
        await asyncio.wait(self._ended, timeout=seconds)

    def release(self, label: str) -> None:
        """Shows what has been buffered, and from then on each line as it comes, with this label."""
        self._prefix, self._is_buffered = f"[{label}] ", False
        if self._unshown:
            threading.Thread(target=self._show, daemon=True).start()

    def reveal(self) -> None:
        """Shows the last lines of a rank whose output is hidden, to explain its failure."""
        if not self._is_shown and (lines := list(self.tail)[-50:]):
            console.log("\n".join(self._prefix + line for line in lines))

    def _relay(self, source: int, stream: int, ended: "asyncio.Future[None]") -> None:
        lines, poller = Lines(), select.poll()
        poller.register(source, select.POLLIN)
        data = None
        while data != b"":
            if lines.has_unshown_bar and not poller.poll(REDRAW_SECONDS * 1000):
                self._emit(stream, lines.show_bar(time.monotonic()))
            data = os.read(source, 65536)
            self.writes += bool(data)
            self._emit(stream, lines.feed(data, time.monotonic()))
        os.close(source)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(ended.set_result, None)

    def _emit(self, stream: int, raw: Iterator[str]) -> None:
        if lines := [plain(line) for line in raw]:
            if kept := [line for line in lines if line.strip()]:
                self.tail.extend(kept)
                self.last_line_at = time.monotonic()
            if self._is_shown:
                self._unshown.append((stream, lines))
                self._show()

    def _show(self) -> None:
        with self._lock:
            while self._unshown and not self._is_buffered:
                stream, lines = self._unshown.popleft()
                console.write_output(stream, "".join(f"{self._prefix}{line}\n" for line in lines))
