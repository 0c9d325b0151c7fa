"""The agent's one entry to this package."""

import asyncio
from collections.abc import Callable

from rankwise.agent.settings import Settings
from rankwise.agent.setup.workspace import Workspace
from rankwise.protocol.outputs import WrittenFiles


class OutputService:
    """The agent tells it when ranks start and end, and reads `written_files` after `on_change`."""

    def __init__(
        self, settings: Settings, workspace: Callable[[], Workspace], on_change: Callable[[], None]
    ) -> None:
        """`workspace` returns the present one, which `rankwise sync` can replace."""
        self.written_files: WrittenFiles | None = None

    def begin_attempt(self, attempt: int, node: int) -> None:
        """Ranks are about to start."""

    def end_attempt(self) -> None:
        """No rank is left. It may be called again, and always before the coordinator is told."""

    async def run(self) -> None:
        await asyncio.Future()

    async def close(self) -> None:
        """The agent is about to exit."""
