"""The Kubernetes client's port forward, made fit for large transfers and broken connections."""

import select
import socket

import websocket
from kubernetes.stream.ws_client import PortForward

from rankwise_cli.client.websockets import CHUNK_BYTES


class Tunnel(PortForward):
    """The library runs `_proxy` in a thread, which relays between a socket and the WebSocket.

    By itself, that gathers all that one side sends while the other is slow, without any limit.
    """

    class _Port(PortForward._Port):
        @property
        def data(self) -> bytes:
            return b""

        @data.setter
        def data(self, arrived: bytes) -> None:
            """Passes it on at once. The library would gather a download, in quadratic time."""
            self.python.sendall(arrived)

    def _proxy(self) -> None:
        """Closes if either side breaks off, where the library's thread prints a traceback."""
        for port in self.local_ports.values():
            port.python = _ThrottledSocket(port.python, self.websocket)
        try:
            super()._proxy()  # type: ignore[no-untyped-call]
        except (OSError, websocket.WebSocketException):
            for port in self.local_ports.values():
                port.python.close()
        finally:
            self.websocket.shutdown()


class _ThrottledSocket(socket.socket):
    """Gives the relay an upload only as quickly as the WebSocket takes it.

    Otherwise the relay would read all of it, and pass it on in one write that times out.
    """

    def __init__(self, source: socket.socket, target: websocket.WebSocket) -> None:
        super().__init__(fileno=source.detach())
        self._target = target

    def recv(self, size: int, flags: int = 0) -> bytes:
        # The pod may read no more until its answer is taken, so the wait also ends if one arrives.
        # The relay then gets a single byte, since it would take none for the end of the upload.
        _, writable, _ = select.select([self._target], [self._target], [])
        return super().recv(min(size, CHUNK_BYTES) if writable else 1, flags)
