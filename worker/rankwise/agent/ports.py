"""The ports that a node opens or holds."""

import asyncio
import contextlib
import socket
import sys

from rankwise.library.topology import SetupError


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


class Readiness:
    """A port that is open only while the agent has a coordinator, for the kubelet to probe."""

    def __init__(self, port: int | None) -> None:
        self._port = port
        self._socket: socket.socket | None = None

    def set(self, ready: bool) -> None:
        loop = asyncio.get_running_loop()
        if ready and self._port and not self._socket:
            self._socket = listen("", self._port, "the readiness probe")
            self._socket.setblocking(False)
            loop.add_reader(self._socket, _answer, self._socket)
        elif not ready and self._socket:
            loop.remove_reader(self._socket)
            self._socket.close()
            self._socket = None


def _answer(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.accept()[0].close()
