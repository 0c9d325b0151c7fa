"""Queries a job's coordinator, through a forwarded port and with the job's own token."""

import asyncio
import base64
import contextlib
import socket
from collections.abc import Mapping

from rankwise.protocol import channel as wire
from rankwise.protocol.config import TOKEN_FILE
from rankwise.protocol.messages import Message
from rankwise.protocol.queries import GATHERING_SECONDS, EndOfAnswer, Query, Stack, grouped
from rankwise_cli.client.api import CONNECT_SECONDS
from rankwise_cli.client.jobs import Client
from rankwise_cli.client.logs import latest_pods
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names


class Unreachable(Exception):
    """The coordinator cannot be queried. The message says why."""


class Redirected(Unreachable):
    """The pod that was asked runs no coordinator. `pod` is the index of the one that it follows."""

    def __init__(self, pod: int | None) -> None:
        super().__init__("the coordinator is moving to another pod")
        self.pod = pod


def fetch_stacks(client: Client, job: TrainingJob) -> list[Stack]:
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


def ask(client: Client, job: TrainingJob, pods: Mapping[int, Pod], query: Query) -> list[Message]:
    """Returns the coordinator's answers. `pods` are the latest of each index."""
    if not (first := pod_to_ask(job, pods)):
        raise Unreachable("the coordinator's pod is not running")
    try:
        return _ask_pod(client, job, first, query)
    except Redirected as redirected:  # status is behind, as it is while the operator is down
        if redirected.pod is None or redirected.pod not in pods:
            raise
        return _ask_pod(client, job, pods[redirected.pod], query)


def _ask_pod(client: Client, job: TrainingJob, pod: Pod, query: Query) -> list[Message]:
    try:
        secret = client.api.call("GET", path("Secret", client.namespace, names.lasting_name(job)))
        token = base64.b64decode(secret["data"][TOKEN_FILE]).decode()
        where, port = path("Pod", client.namespace, pod.name), pod.listen_port
        return asyncio.run(send_query(client.api.forward(where, port), token, query))
    except ClusterError as error:
        is_forbidden = error.status == 403
        raise Unreachable("that takes the edit role" if is_forbidden else str(error)) from None
    except wire.BROKEN:
        raise Unreachable(f"the coordinator in pod {pod.name} does not answer") from None


async def send_query(connection: socket.socket, token: str, query: Query) -> list[Message]:
    """Authenticates on an open connection, and collects the answers to one query."""
    channel = wire.Channel(
        *await asyncio.open_connection(sock=connection, limit=wire.MESSAGE_LIMIT)
    )
    with contextlib.closing(channel):
        welcome = await asyncio.wait_for(channel.answer(token), CONNECT_SECONDS)
        if not welcome.is_coordinator:
            raise Redirected(welcome.redirect.pod if welcome.redirect else None)
        channel.send(query)
        answers: list[Message] = []
        async with asyncio.timeout(4 * GATHERING_SECONDS):
            while not isinstance(message := await channel.receive(), EndOfAnswer):
                answers.append(message)
        return answers
