"""Talks to a job's coordinator, through a forwarded port and with the job's own token."""

import asyncio
import base64
import contextlib
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from rankwise.protocol import archives
from rankwise.protocol import channel as wire
from rankwise.protocol.config import TOKEN_FILE
from rankwise.protocol.messages import Message
from rankwise.protocol.queries import GATHERING_SECONDS, EndOfAnswer, Query, Stack, grouped
from rankwise.protocol.revisions import Revision, RevisionRequest, RevisionState
from rankwise_cli.client.api import CONNECT_SECONDS
from rankwise_cli.client.code import Archive
from rankwise_cli.client.logs import latest_pods
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names

if TYPE_CHECKING:
    from rankwise_cli.client.jobs import Client

T = TypeVar("T")
# What to say on a connection, once both ends have proved that they hold the token.
Conversation = Callable[[wire.Channel], Awaitable[T]]


class Unreachable(Exception):
    """The coordinator cannot be queried. The message says why."""


class Redirected(Unreachable):
    """The pod that was asked runs no coordinator. `pod` is the index of the one that it follows."""

    def __init__(self, pod: int | None) -> None:
        super().__init__("the coordinator is moving to another pod")
        self.pod = pod


def fetch_stacks(client: "Client", job: TrainingJob) -> list[Stack]:
    """Returns every rank's stack, with equal ones grouped and the smallest group first."""
    answers = ask(client, job, latest_pods(job, client.pods(job)), Query(wants_stacks=True))
    return grouped(answer for answer in answers if isinstance(answer, Stack))


def pod_to_ask(job: TrainingJob, pods: Mapping[int, Pod]) -> Pod | None:
    """The coordinator's pod, or if that has gone, another that can say where it is now."""
    running = {index: pod for index, pod in pods.items() if pod.is_running}
    if not (name := job.status.coordinator_pod):  # an older operator names none
        return running.get(0)
    able = (pod for pod in running.values() if pod.name == name or pod.has_roster)
    return min(able, key=lambda pod: (pod.name != name, not pod.is_ready), default=None)


def ask(client: "Client", job: TrainingJob, pods: Mapping[int, Pod], query: Query) -> list[Message]:
    """Returns the coordinator's answers. `pods` are the latest of each index."""
    return _talk(client, job, pods, lambda channel: collect_answers(channel, query))


def upload(client: "Client", job: TrainingJob, pods: Mapping[int, Pod], code: Archive) -> None:
    """The coordinator keeps the code, and does nothing with it until a revision names it."""
    _talk(client, job, pods, lambda channel: archives.send(channel, code.digest, code.data))


def request_revision(
    client: "Client", job: TrainingJob, pods: Mapping[int, Pod], revision: Revision
) -> RevisionState:
    return _talk(client, job, pods, lambda channel: ask_for_revision(channel, revision))


def _talk(
    client: "Client", job: TrainingJob, pods: Mapping[int, Pod], conversation: Conversation[T]
) -> T:
    if not (first := pod_to_ask(job, pods)):
        raise Unreachable("the coordinator's pod is not running")
    try:
        return _talk_to_pod(client, job, first, conversation)
    except Redirected as redirected:  # status is behind, as it is while the operator is down
        if redirected.pod is None or redirected.pod not in pods:
            raise
        return _talk_to_pod(client, job, pods[redirected.pod], conversation)


def _talk_to_pod(client: "Client", job: TrainingJob, pod: Pod, conversation: Conversation[T]) -> T:
    try:
        secret = client.api.call("GET", path("Secret", client.namespace, names.lasting_name(job)))
        token = base64.b64decode(secret["data"][TOKEN_FILE]).decode()
        where, port = path("Pod", client.namespace, pod.name), pod.listen_port
        return asyncio.run(converse(client.api.forward(where, port), token, conversation))
    except ClusterError as error:
        is_forbidden = error.status == 403
        raise Unreachable("that takes the edit role" if is_forbidden else str(error)) from None
    except wire.BROKEN:
        raise Unreachable(f"the coordinator in pod {pod.name} does not answer") from None


async def converse(connection: socket.socket, token: str, conversation: Conversation[T]) -> T:
    """Authenticates on an open connection, has the conversation, and hangs up."""
    channel = wire.Channel(
        *await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
    )
    with contextlib.closing(channel):
        welcome = await asyncio.wait_for(channel.answer(token), CONNECT_SECONDS)
        if not welcome.is_coordinator:
            raise Redirected(welcome.redirect.pod if welcome.redirect else None)
        return await conversation(channel)


async def collect_answers(channel: wire.Channel, query: Query) -> list[Message]:
    channel.send(query)
    answers: list[Message] = []
    async with asyncio.timeout(4 * GATHERING_SECONDS):
        while not isinstance(message := await channel.receive(), EndOfAnswer):
            answers.append(message)
    return answers


async def ask_for_revision(channel: wire.Channel, revision: Revision) -> RevisionState:
    channel.send(RevisionRequest(revision))
    answer = await asyncio.wait_for(channel.receive(), 4 * GATHERING_SECONDS)
    if not isinstance(answer, RevisionState):
        raise ValueError("not the answer to that request")
    return answer
