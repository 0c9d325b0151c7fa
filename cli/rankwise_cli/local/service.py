"""Stands in for a job's Service: it tells each new agent where the coordinator is."""

import asyncio

from rankwise.protocol import discovery
from rankwise.protocol.messages import Welcome
from rankwise.protocol.voters import Contact


class Service:
    """Answers as a pod without a coordinator does, so no traffic of the job passes through it.

    An agent's own port would not do, since that agent may die before the new one has asked it.
    """

    def __init__(self, token: str) -> None:
        self.target: Contact | None = None
        self._token = token

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        welcome = Welcome(0, is_coordinator=False, redirect=self.target)
        await discovery.redirect(reader, writer, self._token, welcome)
