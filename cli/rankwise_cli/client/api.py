"""A plain JSON client for the API server, whose errors say what is wrong and what to do."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import urllib3
import websocket
from kubernetes.client import ApiClient, ApiException
from kubernetes.stream.ws_client import V4_CHANNEL_PROTOCOL, V5_CHANNEL_PROTOCOL, PortForward

from rankwise.text import one_line
from rankwise_cli.client.kubeconfig import Login
from rankwise_cli.client.tunnel import Tunnel
from rankwise_cli.client.websockets import open_websocket
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.base import API_VERSION, Manifest
from rankwise_operator.api.paths import ONLY_METADATA

CONNECT_SECONDS, READ_SECONDS = 5, 60
_SLOWEST_UPLOAD = 20_000  # bytes per second
MAX_CONNECTIONS = 1024
PAGE_SIZE = 500

Query = Mapping[str, object]
_JSON = "application/json, */*"
_JOBS = f"/apis/{API_VERSION}"


class NotInstalled(ClusterError):
    """The cluster has no TrainingJob CRD."""


class Api:
    """Holds the pool of connections to one API server. Several threads may use it at once.

    A request is never retried. One that fails raises `ClusterError`.
    """

    def __init__(self, login: Login) -> None:
        configuration, self._impersonation = login.configuration, login.impersonation
        configuration.retries, configuration.connection_pool_maxsize = False, MAX_CONNECTIONS
        configuration.keep_alive = True
        self.host, self._client = configuration.host, ApiClient(configuration)

    def call(self, method: str, where: str, body: Manifest | None = None, **query: object) -> Any:
        with self._request(method, where, body, query) as response:
            return json.loads(response.data)

    def items(self, where: str, **query: object) -> Iterator[Manifest]:
        """Yields every object of a list, fetching one page at a time."""
        while True:
            page = self.call("GET", where, None, limit=PAGE_SIZE, **query)
            yield from page["items"]
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    def names(self, where: str, **query: object) -> list[str]:
        """The names in a short list, without downloading the objects themselves."""
        with self._request("GET", where, None, query, accept=ONLY_METADATA) as response:
            return [item["metadata"]["name"] for item in json.loads(response.data)["items"] or ()]

    def lines(self, where: str, **query: object) -> Iterator[bytes]:
        """Streams a response, and yields each complete line as it arrives."""
        with self._request("GET", where, None, query) as response:
            yield from (line for line in response if line.endswith(b"\n"))

    def forward(self, pod: str, port: int) -> socket.socket:
        """Connects to a port of the pod with this API path, as `kubectl port-forward` does."""
        with contextlib.closing(self.tunnel(pod, port)) as tunnel:
            return socket.socket(fileno=os.dup(tunnel.socket(port).fileno()))

    def tunnel(self, pod: str, port: int) -> PortForward:
        """Like `forward`, for a caller that wants to know why the pod ended the connection."""
        try:
            connection = self._upgrade(
                f"{pod}/portforward", {"ports": port}, CONNECT_SECONDS, [V4_CHANNEL_PROTOCOL]
            )
            # A busy API server can put the pod's first words in one TLS record with its answer.
            # The tunnel sees those only once more data arrives, so ask for some.
            connection.ping()
        except (OSError, ValueError, websocket.WebSocketException) as error:
            raise self._failed_upgrade("forward a port", pod, error) from None
        connection.settimeout(READ_SECONDS)
        return Tunnel(connection, [port])  # type: ignore[no-untyped-call]

    def execute(
        self, pod: str, container: str, command: Sequence[str], tty: bool, timeout: float
    ) -> websocket.WebSocket:
        """Starts a command in the pod with this API path, as `kubectl exec -i` does."""
        streams = {"stdin": True, "stdout": True, "stderr": not tty, "tty": tty}
        query = {"container": container, "command": list(command), **streams}
        protocols = V5_CHANNEL_PROTOCOL, V4_CHANNEL_PROTOCOL  # only version 5 can end the input
        try:
            return self._upgrade(f"{pod}/exec", query, timeout, protocols)
        except (OSError, ValueError, websocket.WebSocketException) as error:
            raise self._failed_upgrade("run a command in a pod", pod, error) from None

    def _upgrade(
        self, where: str, query: Query, timeout: float, protocols: Sequence[str]
    ) -> websocket.WebSocket:
        _, url, headers, *_ = self._serialise("GET", where, None, query)
        token = [
            (name, value) for name, value in headers.items() if name.lower() == "authorization"
        ]
        login = [*token, *self._impersonation]
        return open_websocket(self._client.configuration, url, login, timeout, protocols)

    def _failed_upgrade(self, action: str, where: str, error: Exception) -> ClusterError:
        if isinstance(error, websocket.WebSocketBadStatusException) and error.resp_body:
            refusal = self._refusal(where, error.status_code, error.resp_body)
            return ClusterError(f"cannot {action}: {refusal}", refusal.status)
        return ClusterError(f"cannot {action}: {one_line(str(error).partition('-+-+-')[0], 100)}")

    def _serialise(
        self, method: str, where: str, body: Manifest | None, query: Query, accept: str = _JSON
    ) -> Any:
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return self._client.param_serialize(
            method,
            where,
            query_params=[(name, value) for name, value in query.items() if value is not None],
            header_params={"Accept": accept, "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
            collection_formats={"command": "multi"},
        )

    @contextlib.contextmanager
    def _request(
        self, method: str, where: str, body: Manifest | None, query: Query, accept: str = _JSON
    ) -> Iterator[urllib3.HTTPResponse]:
        _, url, headers, content, _ = self._serialise(method, where, body, query, accept)
        headers = urllib3.HTTPHeaderDict(headers)
        for name, value in self._impersonation:
            headers.add(name, value.encode().decode("latin-1"))  # sent as Latin-1, read as UTF-8
        try:
            # urllib3's timeout for connecting also limits the time for sending the whole body.
            send_seconds = CONNECT_SECONDS + len(json.dumps(body)) / _SLOWEST_UPLOAD
            # A followed log can be silent for days. TCP's keep-alive notices a dead connection.
            timeouts = send_seconds, None if "follow" in query else READ_SECONDS
            answer = self._client.call_api(method, url, headers, content, _request_timeout=timeouts)
            with contextlib.closing(answer.response) as response:
                if response.status >= 300:
                    raise self._refusal(where, response.status, response.data)
                yield response
        except (urllib3.exceptions.HTTPError, ApiException, OSError, ValueError) as error:
            cause = error.reason if isinstance(error, ApiException) else error.__cause__ or error
            proxy = urlsplit(self._client.configuration.proxy or "").netloc.rpartition("@")[2]
            route = f" through the proxy {proxy}" if proxy else ""
            raise ClusterError(
                f"cannot reach the cluster at {self.host}{route} ({one_line(str(cause), 150)}); "
                "check your network and `kubectl config current-context`"
            ) from None

    def _refusal(self, where: str, status: int, data: bytes) -> ClusterError:
        """Turns the API server's refusal into an error that gives the remedy."""
        try:
            words = str(json.loads(data)["message"])
        except (ValueError, KeyError, TypeError):  # the answer of a proxy, not of the API server
            words = f"{status} {data.decode(errors='replace')}"
        words = one_line(words, 1000)
        if status == 401 or "system:anonymous" in words:
            return ClusterError(
                f"your login to {self.host} has expired or is not accepted; "
                "log in again, as you would for kubectl",
                401,
            )
        if status == 404 and where == _JOBS:
            return NotInstalled(
                f"the cluster at {self.host} has no TrainingJob CRD; "
                "ask its admin to install Rankwise's Helm chart",
                status,
            )
        if status in (403, 404) and where.startswith(f"{_JOBS}/"):
            self.call("GET", _JOBS)  # raises NotInstalled if a missing CRD is the real cause
        if status == 403 and " cannot impersonate " in words:
            words += "; check `as` in your kubeconfig's user"
        elif status == 403 and " cannot " in words:
            words = words.rpartition("forbidden: ")[2]
            if "at the cluster scope" not in words:
                words += "; name your own namespace with -n, or ask an admin for the edit role "
                words += "there, which covers jobs while Rankwise's chart is installed"
            elif where.startswith(f"{_JOBS}/"):
                words += "; leave out -A, or ask an admin for the view role in all namespaces"
        elif words.startswith("namespaces "):
            words += "; name another with -n"
        return ClusterError(words, status)
