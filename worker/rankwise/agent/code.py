"""Gets each new revision's code while the ranks run on, and installs it between two attempts."""

import asyncio
import contextlib
import shutil
import tempfile
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

from rankwise.agent import tasks
from rankwise.agent.settings import Settings
from rankwise.agent.setup.new_code import CodeChange
from rankwise.agent.setup.workspace import Workspace, unpack
from rankwise.errors import SetupError
from rankwise.protocol import archives
from rankwise.protocol import channel as wire
from rankwise.protocol.channel import Channel
from rankwise.protocol.revisions import MAX_CONFLICTS, CodeArchive, CodeRequest, Revision, digest
from rankwise.protocol.verdict import MESSAGE_BYTES
from rankwise.text import one_line

RETRY_SECONDS = 1.0


class CodeService:
    """Owns the pod's workspace. The agent runs `run` for its whole life.

    `revision` is the newest with which this pod could start an attempt. Its code waits in a folder
    of its own until `install`, since running ranks may still import from the old.
    """

    def __init__(
        self,
        settings: Settings,
        dial: Callable[[], Awaitable[Channel]],
        on_change: Callable[[], None],
    ) -> None:
        """`dial` opens another connection to the coordinator."""
        self._settings, self._dial, self._on_change = settings, dial, on_change
        self._archive = b"".join(part.read_bytes() for part in settings.code)
        self.workspace = unpack(settings.job, settings.home, self._archive)
        self.revision = Revision(
            settings.revision, digest(self._archive) if settings.code else None
        )
        self.problem: str | None = None  # why the newest code cannot be unpacked
        self.conflicts: tuple[str, ...] = ()  # the files of that revision that will not be used
        self._wanted, self._has_news = self.revision, asyncio.Event()
        self._unpacked: dict[int, Workspace] = {}  # by revision, the oldest first
        self._upload: asyncio.Task[None] | None = None

    def follow(self, wanted: Revision | None) -> None:
        if wanted and wanted.number > self._wanted.number:
            self._wanted, self.problem = wanted, None
            self._has_news.set()

    def upload(self, request: CodeRequest) -> None:
        """Gives the coordinator this pod's archive, for the pods that lack it."""
        if request.code == self.revision.code and (not self._upload or self._upload.done()):
            self._upload = tasks.start(self._send(request.code, self._archive))

    def install(self, revision: int) -> None:
        """Puts this revision's code into the working folder. No rank may be running."""
        if due := [number for number in self._unpacked if number <= revision]:
            self.workspace = CodeChange(self.workspace, self._unpacked[due[-1]]).install()
            for number in due:
                _remove_in_background(self._unpacked.pop(number).scratch)

    async def run(self) -> None:
        while True:
            self._has_news.clear()
            if self._wanted.number <= self.revision.number:
                await self._has_news.wait()
            elif not await self._try_to_get(self._wanted):
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._has_news.wait(), RETRY_SECONDS)

    async def _try_to_get(self, wanted: Revision) -> bool:
        conflicts: list[str] = []
        if wanted.code and wanted.code != self.revision.code:
            try:
                archive = await self._download(wanted.code)
            except wire.BROKEN:
                return False
            try:
                unpacked, conflicts = await tasks.in_daemon_thread(lambda: self._unpack(archive))
            except (SetupError, OSError) as error:
                self.problem = one_line(str(error), MESSAGE_BYTES)
                self._on_change()
                return False
            self._archive, self._unpacked[wanted.number] = archive, unpacked
        self.revision, self.problem = (
            Revision(wanted.number, wanted.code or self.revision.code),
            None,
        )
        self.conflicts = tuple(one_line(text, MESSAGE_BYTES) for text in conflicts[:MAX_CONFLICTS])
        self._on_change()
        return True

    def _unpack(self, archive: bytes) -> tuple[Workspace, list[str]]:
        if not self.workspace.files:
            raise SetupError("the job was started without shipped code")
        home = Path(tempfile.mkdtemp(prefix="code-", dir=self._settings.home))
        with contextlib.ExitStack() as on_error:
            on_error.callback(shutil.rmtree, home, ignore_errors=True)
            unpacked = unpack(self._settings.job, home, archive)
            conflicts = CodeChange(self.workspace, unpacked).conflicts()
            on_error.pop_all()
        return unpacked, conflicts

    async def _download(self, code: str) -> bytes:
        with contextlib.closing(await self._dial()) as channel:
            channel.send(CodeRequest(code))
            announced = await asyncio.wait_for(channel.receive(), archives.SILENCE_SECONDS)
            if not isinstance(announced, CodeArchive) or announced.code != code:
                raise ValueError("the coordinator has not sent that code")
            return await archives.receive(channel, announced)

    async def _send(self, code: str, archive: bytes) -> None:
        with contextlib.suppress(*wire.BROKEN), contextlib.closing(await self._dial()) as channel:
            await archives.send(channel, code, archive)


def _remove_in_background(folder: Path) -> None:
    threading.Thread(target=shutil.rmtree, args=(folder, True), daemon=True).start()
