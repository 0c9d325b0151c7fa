"""Cheap reads from the API server, for tests that poll it.

Starting kubectl for each read would keep a whole core busy. One `kubectl proxy` serves them all.
"""

import atexit
import http.client
import shutil
import socket
import subprocess
import tempfile
import time
from urllib.parse import urlencode


class ApiProxy:
    """A `kubectl proxy` on a Unix socket that only this user can reach. It ends with Python."""

    def __init__(self, kubectl):
        self._folder = tempfile.mkdtemp()
        self._socket = f"{self._folder}/socket"
        command = [*kubectl, "proxy", f"--unix-socket={self._socket}"]
        self._process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        atexit.register(self._close)
        assert "Starting to serve" in self._process.stdout.readline(), f"{command} did not start"

    def get(self, path, **query):
        """Returns the response's status code and text."""
        # As kubectl does, wait out a server that is still loading a resource, such as a new CRD's.
        for _ in range(30):
            code, text = self._request(f"{path}?{urlencode(query)}")
            if code != http.HTTPStatus.TOO_MANY_REQUESTS:
                break
            time.sleep(1)
        return code, text

    def _request(self, url):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(120)
            connection.sock.connect(self._socket)
            connection.request("GET", url)
            with connection.getresponse() as response:
                return response.status, response.read().decode(errors="replace")

    def _close(self):
        self._process.kill()
        self._process.communicate()
        shutil.rmtree(self._folder)
