"""Real agents, started by hand, with a relay between them that the test can cut."""

import contextlib
import socket
import sys
import threading

import pytest

from rankwise.agent.setup.ports import Reservation
from tests.support.waiting import until

SCRIPT = """
import os, signal, sys, time
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
print("attempt", attempt)
while not os.path.exists("go"):
    time.sleep(0.01)
"""


class Relay:
    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.is_open = True
        self.answers = 0
        self._sockets = []
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def reset(self):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self, port):
        while True:
            near = self._listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", port))
            except OSError:
                near.close()
                continue
            self._sockets += [near, far]
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self.is_open:
                    self.answers += b"Order" in data
                    sink.sendall(data)
            if self.is_open:
                sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def pair(local):
    reserved = Reservation()
    relay = Relay(reserved.port)
    env = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "RANKWISE_TOKEN": "secret"}
    command = [sys.executable, "-m", "rankwise", sys.executable, "-c", SCRIPT]
    second = local.spawn(*command, **env, NODE_RANK="1", MASTER_PORT=str(relay.port))
    first = local.spawn(*command, **env, NODE_RANK="0", MASTER_PORT=str(reserved.port))
    return first.wait_for("attempt 0"), second.wait_for("attempt 0"), relay


def test_a_reset_connection_is_redialled_and_the_attempt_goes_on(pair, tmp_path):
    first, second, relay = pair
    for _ in range(3):
        before = relay.answers
        relay.reset()
        until(lambda before=before: relay.answers > before)
    (tmp_path / "go").touch()
    assert (first.finish().said("attempt .*"), second.finish().said("attempt .*")) == ([0], [1])


def test_both_sides_of_a_partition_stop_and_start_again_when_it_heals(pair, tmp_path):
    first, second, relay = pair
    relay.is_open = False
    first.wait_for("stopped")
    second.wait_for("stopped")
    relay.is_open = True
    relay.reset()
    second.wait_for("attempt 1")
    (tmp_path / "go").touch()
    assert "attempt 0 failed (NodeLost): node 1" in first.finish().output
    second.finish()
