"""The agent's end of one standby: a rank's next process, started early."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rankwise.agent.process.output import Output
from rankwise.agent.process.ranks import Launch
from rankwise.agent.process.reaper import Reaper
from rankwise.protocol import codec, standby
from rankwise.protocol.standby import StandbyOrder, StandbyReport
from rankwise.startup import STANDBY


class Standby:
    def __init__(
        self,
        launch: Launch,
        cue: StandbyOrder,
        reaper: Reaper,
        on_notice: Callable[["Standby", StandbyReport], None],
    ) -> None:
        self.launch, self.has_recipe = launch, cue.recipe is not None
        self.is_loaded = self.is_released = False
        self._cue, self._on_notice = cue, on_notice
        self._cues: asyncio.Queue[StandbyOrder] = asyncio.Queue()
        self._cues.put_nowait(cue)
        ours, theirs = socket.socketpair()
        with theirs:
            env = launch.env | {STANDBY: str(theirs.fileno())}
            output = Output(launch.label, launch.is_shown, is_held=True)
            self.child = reaper.spawn(launch.command, env, launch.folder, output, [theirs.fileno()])
        self._task = asyncio.create_task(self._converse(ours))
        self._score = self._set_oom_score(1000)

    def can_become(self, launch: Launch) -> bool:
        """Its release can set variables, but removes none."""
        return self.launch.command == launch.command and self.launch.env.keys() <= launch.env.keys()

    def hurry(self) -> None:
        if self._cue.is_paced:
            self._cue = replace(self._cue, is_paced=False)
            self._cues.put_nowait(StandbyOrder())

    def release(self, env: dict[str, str]) -> None:
        self.is_released = True
        self._set_oom_score(self._score)
        self.child.output.release()
        self._cues.put_nowait(StandbyOrder(env=env | self.child.marking))

    def end(self) -> None:
        self._task.cancel()
        if not self.child.exit.done():
            with contextlib.suppress(OSError):
                os.killpg(self.child.pid, signal.SIGKILL)

    def _set_oom_score(self, score: int) -> int:
        """Returns the former one. The kernel lets anybody go back to the one they started with."""
        file, former = Path(f"/proc/{self.child.pid}/oom_score_adj"), 0
        with contextlib.suppress(OSError):
            former = int(file.read_text())
            file.write_text(str(score))
        return former

    async def _converse(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)

        async def speak() -> None:
            while True:
                writer.write(standby.encode(await self._cues.get()))

        speaking = asyncio.create_task(speak())
        try:
            with contextlib.suppress(OSError, ValueError):
                while line := await reader.readline():
                    notice = codec.loads(StandbyReport, line)
                    self.is_loaded = not notice.objection
                    self._on_notice(self, notice)
        finally:
            speaking.cancel()
            writer.close()
