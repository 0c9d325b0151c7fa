"""The ports that a node listens on or reserves."""

import asyncio
import contextlib
import socket
import sys

from rankwise.console import log
from rankwise.errors import SetupError
from rankwise.protocol.messages import Store


def listen(host: str, port: int, purpose: str) -> socket.socket:
    """Opens a listening socket. An empty host means every address, IPv6 too where there is any."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=dual)
    except OSError as error:
        raise SetupError(f"cannot listen on port {port} for {purpose}: {error.strerror}") from None


class Reservation:
    """Holds a free port, so that only a server that asks for it by number can bind it.

    On Linux, a socket that is bound but not listening keeps the kernel from handing its port out,
    and still lets PyTorch's store bind it. So two jobs on a machine never get the same port.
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
    """A pod's ports for PyTorch's store and XLA's coordinator, fresh for each attempt.

    Any pod may come to run node 0. So each agent reports `offer` to the coordinator, and calls
    `take` when an attempt starts on those ports. The next ones are always reserved already.
    """

    def __init__(self, host: str | None) -> None:
        self._host = host
        self._current: list[Reservation] = []
        self._next = [Reservation(), Reservation()]

    @property
    def offer(self) -> Store:
        """The address and the ports that the next attempt will use."""
        return Store(self._next[0].port, self._host, self._next[1].port)

    def take(self, hold: bool) -> None:
        """Gives the offered ports to the attempt that is starting, and reserves new ones.

        Unless `hold` is set, the attempt's ports are released at once. That is for another
        launcher, which may test them in a way that fails on a reserved port.
        """
        previous, self._current, self._next = (
            self._current,
            self._next,
            [Reservation(), Reservation()],
        )
        for reservation in previous + ([] if hold else self._current):
            reservation.release()


class Readiness:
    """The port of the pod's readiness probe: open while the node is ready and has a coordinator."""

    def __init__(self, port: int | None) -> None:
        self._port = port
        self._has_warned = False
        self._socket: socket.socket | None = None

    def set(self, ready: bool) -> None:
        """Opens or closes the port. Calling it again with the same value does nothing."""
        loop = asyncio.get_running_loop()
        if ready and self._port and not self._socket:
            try:
                self._socket = listen("", self._port, "the readiness probe")
            except SetupError as error:  # looking unready is no reason to stop training
                if not self._has_warned:
                    log(f"warning: {error}")
                self._has_warned = True
                return
            self._socket.setblocking(False)
            loop.add_reader(self._socket, _accept_and_close, self._socket)
        elif not ready and self._socket:
            loop.remove_reader(self._socket)
            self._socket.close()
            self._socket = None


def _accept_and_close(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.accept()[0].close()
