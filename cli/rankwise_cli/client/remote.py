"""Runs a command in a pod, and streams bytes to and from it."""

import contextlib
import inspect
import io
import json
import select
import socket
import ssl
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import websocket
from kubernetes.stream import ws_client

from rankwise.access import drain, watchdog
from rankwise.text import one_line
from rankwise_cli.client.api import READ_SECONDS, Api
from rankwise_cli.client.websockets import CHUNK_BYTES
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.pod import TRAINER
from rankwise_operator.plan.template import AGENT_FLAGS

PYTHON = ("python3", *AGENT_FLAGS)
_PING_SECONDS = 20  # load balancers close a connection that is idle
_KEPT_ERROR_BYTES = 4096


class Interrupted(ClusterError):
    """A command has no exit code, since it did not start or the connection to it was lost."""


class _Channels(ws_client.WSClient):
    """The Kubernetes client's end of an exec, over a WebSocket that is open already."""

    def __init__(self, connection: websocket.WebSocket) -> None:
        self.sock, self.subprotocol = connection, connection.getsubprotocol()
        self.binary, self.newline = True, b"\n"
        self._all: Any = ws_client._IgnoredIO()
        self._connected, self._channels, self._closed_channels = True, {}, set()

    def _frames_immediately_available(self) -> bool:
        return False  # or `update` would read a quick sender's whole output into memory

    def take(self, channel: int) -> bytes:
        """What has arrived on a channel. Unlike `read_channel`, it does not look for more."""
        return bytes(self._channels.pop(channel, b""))


class Process(io.RawIOBase):
    """A command that runs in the trainer container of the pod with the API path `pod`.

    It is a binary file, for one thread: reading gives the command's output, and writing goes to its
    input. Wrap it in `io.BufferedReader` to read lines. Closing it does not stop the command.
    """

    def __init__(
        self,
        api: Api,
        pod: str,
        command: Sequence[str],
        tty: bool = False,
        may_leave_input: bool = False,
        connect_seconds: float = READ_SECONDS,
    ) -> None:
        """The connection counts as lost once the other end has taken nothing for a minute.

        `may_leave_input` turns that off, for a command that may be slow to read its input.
        """
        self.pod_name = pod.rpartition("/")[2]
        self.output = bytearray()  # what has arrived and is yet to be read
        self.errors = bytearray()  # likewise for stderr; only the end of it is kept
        self._outcome = bytearray()
        self._connection: Any = api.execute(pod, TRAINER, command, tty, connect_seconds)
        self._connection.settimeout(None)
        if sys.platform == "linux" and not may_leave_input:  # which otherwise tries for 15 minutes
            tcp: Any = self._connection.sock
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * READ_SECONDS)
        self._channels: Any = _Channels(self._connection)
        self._next_ping = time.monotonic() + _PING_SECONDS

    @property
    def is_running(self) -> bool:
        return bool(self._channels.is_open())

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self.is_running and not self.output:
            self.exchange()
        size = min(len(buffer), len(self.output))
        buffer[:size] = self.output[:size]
        del self.output[:size]
        return size

    def write(self, data: Any) -> int:
        """Sends all of `data`. Raises BrokenPipeError if the command ends first."""
        for start in range(0, len(data), CHUNK_BYTES):
            while not self.exchange(bytes(data[start : start + CHUNK_BYTES])):
                if not self.is_running:
                    raise BrokenPipeError
        return len(data)

    def exchange(self, data: bytes = b"", also: Sequence[int] = ()) -> bool:
        """Waits until a message arrives, `data` is sent, or a descriptor in `also` is readable.

        Returns whether it has sent `data`, which may be up to `CHUNK_BYTES` long.
        """
        if not self.is_running or not (tcp := self._connection.sock):
            self._channels.close()
            return False
        del self.errors[:-_KEPT_ERROR_BYTES]
        until_ping = self._next_ping - time.monotonic()
        if isinstance(tcp, ssl.SSLSocket) and tcp.pending():
            self._receive()
            return False
        writers = [tcp] if data or until_ping <= 0 else []
        timeout = None if writers else until_ping
        readable, writable, _ = select.select([tcp, *also], writers, [], timeout)
        if writable:
            self._next_ping = time.monotonic() + _PING_SECONDS
            with self._sending():
                self._channels.write_stdin(data) if data else self._connection.ping()
        if tcp in readable:
            self._receive()
        return bool(data and writable)

    def close_input(self) -> None:
        with self._sending():
            self._channels.close_channel(ws_client.STDIN_CHANNEL)

    def resize(self, columns: int, lines: int) -> None:
        size = json.dumps({"Width": columns, "Height": lines}).encode()
        with self._sending():
            self._channels.write_channel(ws_client.RESIZE_CHANNEL, size)

    def wait(self) -> int:
        """Drops any further output, and returns the exit code. Raises `Interrupted` without one."""
        while self.is_running:
            self.output.clear()
            self.exchange()
        try:
            outcome = json.loads(self._outcome)
        except ValueError:
            raise Interrupted(f"the connection to pod {self.pod_name} was lost") from None
        if outcome["status"] == "Success":
            return 0
        for cause in outcome.get("details", {}).get("causes", []):
            if cause.get("reason") == "ExitCode":
                return int(cause["message"])
        reason = one_line(outcome.get("message", ""), 400)
        raise Interrupted(f"cannot run a command in pod {self.pod_name}: {reason}")

    def check(self) -> None:
        """Waits for the end, and raises ClusterError with the last line of stderr if it failed."""
        if code := self.wait():
            lines = self.errors.decode(errors="replace").strip().splitlines()
            reason = one_line(lines[-1], 400) if lines else f"a command exited with code {code}"
            raise ClusterError(f"{reason} (in pod {self.pod_name})")

    def close(self) -> None:
        if hasattr(self, "_connection"):  # it is also called if connecting has failed
            self._connection.shutdown()
        super().close()

    def _receive(self) -> None:
        try:
            self._channels.update()
        except (OSError, websocket.WebSocketException):
            self._connection.shutdown()
        self.output += self._channels.take(ws_client.STDOUT_CHANNEL)
        self.errors += self._channels.take(ws_client.STDERR_CHANNEL)
        self._outcome += self._channels.take(ws_client.ERROR_CHANNEL)

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        """Ignores a closed connection, since the exit code may still be there to read."""
        with contextlib.suppress(OSError, websocket.WebSocketException):
            yield


def python(api: Api, pod: str, source: str, *arguments: str) -> Process:
    """Starts a Python 3.10 program that needs only the standard library.

    Its source goes through its input, since a command is part of a URL, whose length proxies limit.
    It is ended soon after that input is closed, or the connection is lost.
    """
    program = "".join([*map(inspect.getsource, (drain, watchdog)), source]).encode()
    loader = f"import sys; exec(sys.stdin.buffer.read({len(program)}))"
    process = Process(api, pod, [*PYTHON, "-c", loader, *arguments])
    with contextlib.suppress(BrokenPipeError):  # `wait` says why
        process.write(program)
    return process
