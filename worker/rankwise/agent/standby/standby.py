"""The agent's handle on one standby: a rank's next process, started early."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rankwise.agent.process.output import Output
from rankwise.agent.process.ranks import Launch
from rankwise.agent.process.reaper import TAG_VARIABLE, Reaper
from rankwise.protocol import codec, standby
from rankwise.protocol.standby import ARGUMENTS, ImportRecord, StandbyOrder, StandbyReport
from rankwise.startup import PER_ATTEMPT, POSITION, PROXY, STANDBY, position_in


class StandbyProcess:
    """Starts one standby, and exchanges orders and reports with it over a socket pair.

    The pool creates it, and then calls either `release` or `end`. Until its release the process's
    output is buffered, and it is the kernel's first choice to kill for memory.
    """

    def __init__(
        self,
        launch: Launch,
        order: StandbyOrder,
        reaper: Reaper,
        on_report: Callable[["StandbyProcess", StandbyReport], None],
    ) -> None:
        self.launch, self.has_import_record = launch, order.import_record is not None
        self.is_loaded = self.is_released = False
        self.position_reads: frozenset[str] = frozenset()  # what its imports have relied on
        self._order, self._on_report = order, on_report
        self._folder_inode = _inode(launch.folder)
        self._outbox: asyncio.Queue[StandbyOrder] = asyncio.Queue()
        self._outbox.put_nowait(order)
        ours, theirs = socket.socketpair()
        self._streams, self._streams_number = None, None
        with theirs, contextlib.ExitStack() as closing:
            inherited = [theirs.fileno()]
            if PROXY in launch.env:  # it will take over the streams of a launcher's rank
                self._streams, their_streams = socket.socketpair()
                self._streams_number = closing.enter_context(their_streams).fileno()
                inherited.append(self._streams_number)
            env = launch.env | {STANDBY: str(theirs.fileno())}
            output = Output(launch.label, launch.is_shown, is_buffered=True)
            self.child = reaper.spawn(launch.command, env, launch.folder, output, inherited)
        self._task = asyncio.create_task(self._exchange_messages(ours))
        self._original_oom_score = self._set_oom_score(1000)

    @property
    def import_record(self) -> ImportRecord | None:
        return self._order.import_record

    @property
    def has_moved(self) -> bool:
        """Whether its import record was made at another rank or size than its own."""
        record = self._order.import_record
        return record is not None and record.position != position_in(self.launch.env)

    @property
    def is_position_known(self) -> bool:
        return not (self._order.undecided or self.has_moved)

    def obstacle_to(self, launch: Launch) -> str | None:
        """Why it cannot run as `launch`. A release can set variables, but cannot remove any."""
        ours, theirs = position_in(self.launch.env), position_in(launch.env)
        if stale := [name for name in self.position_reads if ours.get(name) != theirs.get(name)]:
            return f"{min(stale)} has changed, and a library reads it on import"
        if self._streams:
            is_suited = not self.difference_from(launch)
        elif self.launch.command == launch.command or self._can_change_words(launch):
            is_suited = self.launch.env.keys() <= launch.env.keys()
        elif ARGUMENTS in self.position_reads:
            return "its arguments have changed, and a library reads them on import"
        else:
            is_suited = False
        return None if is_suited else "its standbys were started for another command"

    def _can_change_words(self, launch: Launch) -> bool:
        """Whether a release can give it the new values of `$(RANK)` and the like."""
        ours, theirs = self.launch.command, launch.command
        is_alike = (len(ours), ours[0]) == (len(theirs), theirs[0])
        return is_alike and self._order.watches_arguments and ARGUMENTS not in self.position_reads

    def difference_from(self, launch: Launch) -> str | None:
        """What keeps it from running in place of a launcher's rank that was started like this.

        A launch script can set any variable, and native code may have read it already. It can also
        delete the working folder and make it again, which leaves the standby in the deleted one.
        """
        if self.launch.command != launch.command:
            return "command"
        if (self.launch.folder, self._folder_inode) != (launch.folder, _inode(launch.folder)):
            return "working folder"
        changed = {name for name, _ in self.launch.env.items() ^ launch.env.items()}
        changed -= PER_ATTEMPT | {TAG_VARIABLE, "TORCHELASTIC_RUN_ID"}
        changed -= POSITION.intersection(launch.env) - self.position_reads
        return f"variable {min(changed)}" if changed else None

    def stop_throttling(self) -> None:
        """Lets it import at full speed, once no ranks compete for the CPU."""
        if self._order.is_throttled:
            self._order = replace(self._order, is_throttled=False)
            self._outbox.put_nowait(StandbyOrder())

    def release(self, launch: Launch, streams: Sequence[int] = ()) -> None:
        """Orders it to run the script as `launch`, and with a launcher's rank's `streams`."""
        if self._streams:
            with self._streams:
                socket.send_fds(self._streams, [b"."], streams)
        pairs = enumerate(
            zip(self.launch.command, launch.command, strict=True), -len(launch.command)
        )
        words = {index: new for index, (old, new) in pairs if new != old}
        self.launch, self.is_released = launch, True
        self._set_oom_score(self._original_oom_score)
        self.child.output.release(launch.label)
        env = launch.env | self.child.tag
        self._outbox.put_nowait(
            StandbyOrder(env=env, changed_words=words, streams_socket=self._streams_number)
        )

    def end(self) -> None:
        """Kills the standby and all that it started."""
        self._task.cancel()
        if self._streams:
            self._streams.close()
        if not self.child.exit.done():
            with contextlib.suppress(OSError):
                os.killpg(self.child.pid, signal.SIGKILL)

    def _set_oom_score(self, score: int) -> int:
        """Sets `oom_score_adj` and returns the former value, which anybody may restore."""
        file, former = Path(f"/proc/{self.child.pid}/oom_score_adj"), 0
        with contextlib.suppress(OSError):
            former = int(file.read_text())
            file.write_text(str(score))
        return former

    async def _exchange_messages(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)

        async def send_orders() -> None:
            while True:
                writer.write(standby.encode(await self._outbox.get()))

        sender = asyncio.create_task(send_orders())
        try:
            with contextlib.suppress(OSError, ValueError):
                while line := await reader.readline():
                    report = codec.loads(StandbyReport, line)
                    self.is_loaded = not report.cold_reason
                    self.position_reads = frozenset(report.position_reads)
                    self._on_report(self, report)
        finally:
            sender.cancel()
            writer.close()


def _inode(folder: str | None) -> int | None:
    try:
        return os.stat(folder or ".").st_ino
    except OSError:
        return None
