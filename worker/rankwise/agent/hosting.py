"""Answers on the pod's port, and runs the job's coordinator whenever that is this pod's turn."""

import asyncio
import contextlib
import resource
import socket
import time

from rankwise.agent import tasks
from rankwise.agent.settings import Settings
from rankwise.agent.setup import ports
from rankwise.agent.state import AgentState
from rankwise.coordinator.server import MAX_UNAUTHENTICATED, Server
from rankwise.coordinator.state import Coordinator
from rankwise.machine import network
from rankwise.protocol import discovery
from rankwise.protocol.channel import listen
from rankwise.protocol.config import LOOPBACK
from rankwise.protocol.history import Policy
from rankwise.protocol.messages import Welcome
from rankwise.protocol.voters import Contact


def open_port(settings: Settings, policy: Policy) -> tuple[socket.socket | None, Contact | None]:
    """The pod's listening socket, and its address if the coordinator can move to it."""
    pod = settings.position.node
    if settings.listener is not None:
        listener = socket.socket(fileno=settings.listener)
    elif policy.roster or pod == 0:
        host = LOOPBACK if settings.coordinator == LOOPBACK else ""
        listener = ports.listen(host, settings.listen_port or settings.port, "the coordinator")
    else:
        return None, None
    host = settings.address or network.address_towards(settings.coordinator) or LOOPBACK
    contact = Contact(pod, settings.incarnation, host, listener.getsockname()[1], settings.machine)
    return listener, contact if policy.roster else None


def new_coordinator(settings: Settings, agent: AgentState, epoch: float) -> Coordinator:
    """A coordinator that starts from all that this pod's agent knows."""
    election = agent.election
    succession, election.succession, election.is_hosting = election.succession, None, True
    return Coordinator(
        settings.position.nodes,
        election.news(),
        settings.handover.history.merge(agent.history),
        settings.position.procs_per_node,
        epoch=epoch,
        replaces_pods=settings.ready_port is not None,
        node_timeout=settings.coordinator_timeout,
        job=settings.job,
        contact=election.contact,
        former=election.voters.coordinator if election.voters else None,
        succession=succession,
    )


class Host:
    """Passes each caller to this pod's coordinator. Without one, it says where to find that."""

    def __init__(
        self, settings: Settings, agent: AgentState, listener: socket.socket | None
    ) -> None:
        self._settings, self._agent, self._listener = settings, agent, listener
        self._server: Server | None = None
        self._running: set[asyncio.Task[None]] = set()
        self._callers = 0
        if agent.election.is_hosting:
            self.start()

    @property
    def server(self) -> Server | None:
        """This pod's coordinator, unless it has stepped down."""
        server = self._server if self._server and self._server.is_active else None
        self._agent.election.is_hosting = server is not None
        return server

    @property
    def address(self) -> tuple[str, int]:
        assert self._listener, "a pod that runs the coordinator listens"
        return LOOPBACK, self._listener.getsockname()[1]

    def start(self) -> None:
        settings = self._settings
        coordinator = new_coordinator(settings, self._agent, time.time())
        _allow_descriptors(coordinator.pods.roster.pods)
        is_observed = settings.policy_file is not None
        self._server = Server(
            coordinator,
            settings.token,
            settings.incarnation,
            lambda: self._agent.election.latest(settings.read_policy()),
            is_observed,
        )
        self._running.add(task := tasks.start(self._server.run()))
        task.add_done_callback(self._running.discard)

    async def serve(self) -> None:
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: [task.cancel() for task in self._running])
            if self._listener:
                undo.callback((await listen(self._listener, self._accept)).close)
            while True:  # a job can grow, and the coordinator has a connection to each pod
                if self.server and (roster := self._agent.election.policy.roster):
                    _allow_descriptors(roster.pods)
                await asyncio.sleep(1)

    async def wind_down(self) -> None:
        if self._server:
            await self._server.wind_down()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if server := self.server:
            await server.accept(reader, writer)
            return
        if self._callers >= MAX_UNAUTHENTICATED:
            writer.close()
            return
        settings, election = self._settings, self._agent.election
        welcome = Welcome(settings.incarnation, settings.position.node, False, election.redirect)
        self._callers += 1
        await discovery.redirect(reader, writer, settings.token, welcome)
        self._callers -= 1


def _allow_descriptors(pods: int) -> None:
    needed = 2 * pods + 512
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
        )
