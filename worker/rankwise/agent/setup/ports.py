"""The ports that a node opens or holds."""

import asyncio
import contextlib
import socket
import sys

from rankwise.console import log
from rankwise.errors import SetupError
from rankwise.protocol.messages import Store


def listen(host: str, port: int, purpose: str) -> socket.socket:
    """An empty host means every address, of both families where the machine has both."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=dual)
    except OSError as error:
        raise SetupError(f"cannot listen on port {port} for {purpose}: {error.strerror}") from None


class Reservation:
    """A free port, kept from everybody but a server that asks for it by number.

    On Linux, a socket that is bound but not listening keeps the kernel from handing its port out,
    and still lets PyTorch's store bind it. So two jobs on a machine never meet on one port.
    """

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.bind(("", 0))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port: int = self._socket.getsockname()[1]
        if sys.platform != "linux":
            self.release()

    def release(self) -> None:
        self._socket.close()


class StorePorts:
    """Node 0's ports for PyTorch's store and XLA's coordinator, fresh for each attempt."""

    def __init__(self, host: str | None) -> None:
        self._host = host
        self._current: list[Reservation] = []
        self._next = [Reservation(), Reservation()]

    @property
    def offer(self) -> Store:
        return Store(self._next[0].port, self._host, self._next[1].port)

    def take(self, hold: bool) -> None:
        """Another launcher may test the port in a way that a reservation fails, so gets none."""
        spent, self._current, self._next = self._current, self._next, [Reservation(), Reservation()]
        for reservation in spent + ([] if hold else self._current):
            reservation.release()


class Readiness:
    """A port that is open only while the node is ready and has a coordinator."""

    def __init__(self, port: int | None) -> None:
        self._port = port
        self._has_complained = False
        self._socket: socket.socket | None = None

    def set(self, ready: bool) -> None:
        loop = asyncio.get_running_loop()
        if ready and self._port and not self._socket:
            try:
                self._socket = listen("", self._port, "the readiness probe")
            except SetupError as error:  # looking unready is no reason to stop training
                if not self._has_complained:
                    log(f"warning: {error}")
                self._has_complained = True
                return
            self._socket.setblocking(False)
            loop.add_reader(self._socket, _answer, self._socket)
        elif not ready and self._socket:
            loop.remove_reader(self._socket)
            self._socket.close()
            self._socket = None


def _answer(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.accept()[0].close()
