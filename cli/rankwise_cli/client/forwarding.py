"""Forwards local ports to one of a job's nodes, whichever pod runs it at the time."""

import contextlib
import os
import select
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Self

from rankwise.protocol.config import LOOPBACK
from rankwise.text import one_line
from rankwise_cli.client import nodes
from rankwise_cli.errors import ClusterError, InputError
from rankwise_operator.api.job import TrainingJob

if TYPE_CHECKING:
    from rankwise_cli.client.jobs import Client

_LOOKUP_SECONDS = 1.0  # connections that come this close together share one look-up of the pod
_PATIENCE_SECONDS = 10  # how long a connection waits for the node to have a pod
# Kubernetes cannot pass on that one side has finished sending. So the pod's side is closed once it
# has then been silent for this long.
_LINGER_SECONDS = 5
_BUFFER_BYTES = 2**16


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


class Forwarder:
    """Listens on loopback for as long as a `with` block lasts, with threads for each connection.

    `ports` maps each local port to the pod's. A local port of 0 is replaced by a free one.
    """

    def __init__(
        self,
        client: "Client",
        job: TrainingJob,
        ports: Mapping[int, int],
        node: int,
        on_change: Callable[[str], None],
    ) -> None:
        nodes.check_node(job, node)
        if job.status.is_final:
            nodes.running_pod(job, (), node)  # raises an error that says so
        self.ports = dict(ports)
        self._client, self._job, self._node, self._on_change = client, job, node, on_change
        self._stack, self._lock = contextlib.ExitStack(), threading.RLock()
        self._pod: str | None = None  # its API path
        self._looked_up_at = -_LOOKUP_SECONDS
        self._connections: set[socket.socket] = set()  # local ones, to that pod
        self._said: dict[int | None, str] = {}  # the latest news of each port, and of the pod

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.callback(self._disconnect)
            self.ports = {self._listen(*pair, stack): pair[1] for pair in self.ports.items()}
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait(self) -> TrainingJob:
        """Returns the job once it has finished. Meanwhile it reports each change of the pod."""
        for job in self._client.changes(self._job):
            self._job = job
            if not job.status.is_final:
                with contextlib.suppress(ClusterError):  # `changes` gives up if that lasts
                    self._find_pod()
        return self._job

    def _listen(self, local: int, port: int, stack: contextlib.ExitStack) -> int:
        serve = self._serve

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                serve(self.request, port)

        try:
            listener = stack.enter_context(_Listener((LOOPBACK, local), Handler))
        except OSError as error:
            remedy = f"choose another local port with LOCAL:{port}, or any free one with :{port}"
            raise InputError(f"cannot listen on port {local}: {error.strerror}; {remedy}") from None
        threading.Thread(target=listener.serve_forever, args=[0.1], daemon=True).start()
        stack.callback(listener.shutdown)
        return int(listener.server_address[1])

    def _find_pod(self, max_age: float = 0) -> str | None:
        with self._lock:
            if time.monotonic() - self._looked_up_at < max_age:
                return self._pod
            job, where = self._client.status(self._job.metadata.name), None
            try:
                pod = nodes.running_pod(job, self._client.pods(self._job), self._node)
                where = nodes.api_path(job, pod)
                self._say(None, f"node {self._node} is in pod {pod.name}")
            except InputError as error:
                self._say(None, f"waiting, since {error}")
            if where != self._pod:
                self._disconnect()  # a connection to a dead machine would hang
            self._pod, self._looked_up_at = where, time.monotonic()
            return where

    def _serve(self, local: socket.socket, port: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while not (pod := self._find_pod(_LOOKUP_SECONDS)):
                if time.monotonic() > deadline:
                    return
                time.sleep(_LOOKUP_SECONDS)
            self._connections.add(local)
            with contextlib.closing(self._client.api.tunnel(pod, port)) as tunnel:
                with socket.socket(fileno=os.dup(tunnel.socket(port).fileno())) as remote:
                    _relay(local, remote)
                if problem := tunnel.error(port):
                    self._say(port, _explain(problem, port, self._node))
                else:
                    self._said.pop(port, None)
        except (ClusterError, InputError) as error:
            self._say(port, str(error))
        finally:
            self._connections.discard(local)

    def _disconnect(self) -> None:
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _say(self, subject: int | None, message: str) -> None:
        with self._lock:
            if self._said.get(subject) != message:
                self._said[subject] = message
                self._on_change(message)


def _explain(problem: str, port: int, node: int) -> str:
    if "connection refused" in problem.lower():
        return f"nothing listens on port {port} of node {node}; start it with `rankwise shell`"
    return f"a connection to port {port} broke: {one_line(problem, 300)}"


def _relay(local: socket.socket, remote: socket.socket) -> None:
    """Passes bytes both ways, until the pod's side closes or has lingered."""
    has_sent_all = threading.Event()

    def send() -> None:
        with contextlib.suppress(OSError), remote.dup() as writer:
            while data := local.recv(_BUFFER_BYTES):
                writer.sendall(data)
        has_sent_all.set()

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError):
        while True:
            was_done = has_sent_all.is_set()
            if select.select([remote], [], [], _LINGER_SECONDS)[0]:
                if not (data := remote.recv(_BUFFER_BYTES)):
                    break
                local.sendall(data)
            elif was_done:
                break
    with contextlib.suppress(OSError):
        local.shutdown(socket.SHUT_RDWR)  # which ends the other thread
