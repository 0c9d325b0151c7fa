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
from rankwise_operator.plan.template import coordinator_port


class Unreachable(Exception):
    """The coordinator cannot be queried. The message says why."""


def fetch_stacks(client: Client, job: TrainingJob) -> list[Stack]:
    """Returns every rank's stack, with equal ones grouped and the smallest group first."""
    pod = pod_of(job, latest_pods(job, client.pods(job)))
    answers = ask(client, job, pod, Query(wants_stacks=True))
    return grouped(answer for answer in answers if isinstance(answer, Stack))


def pod_of(job: TrainingJob, pods: Mapping[int, Pod]) -> Pod | None:
    """The coordinator's pod, among the latest of each index. An older operator names none."""
    if not (name := job.status.coordinator_pod):
        return pods.get(0)
    return next((pod for pod in pods.values() if pod.name == name), None)


def port_of(pod: Pod) -> int:
    """The port on which a pod answers for the coordinator."""
    env = {variable["name"]: variable.get("value") for variable in pod.container.get("env", [])}
    return int(env.get("RANKWISE_LISTEN_PORT") or coordinator_port(pod.manifest))


def ask(client: Client, job: TrainingJob, pod: Pod | None, query: Query) -> list[Message]:
    """Returns the answers of the coordinator, which runs in `pod`."""
    if not pod or not pod.is_running:
        raise Unreachable("the coordinator's pod is not running")
    try:
        secret = client.api.call("GET", path("Secret", client.namespace, names.lasting_name(job)))
        token = base64.b64decode(secret["data"][TOKEN_FILE]).decode()
        where, port = path("Pod", client.namespace, pod.name), port_of(pod)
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
        await asyncio.wait_for(channel.answer(token), CONNECT_SECONDS)
        channel.send(query)
        answers: list[Message] = []
        async with asyncio.timeout(4 * GATHERING_SECONDS):
            while not isinstance(message := await channel.receive(), EndOfAnswer):
                answers.append(message)
        return answers
