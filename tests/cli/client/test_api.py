"""Calls, log streams and forwarded ports, through servers and proxies on loopback."""

import base64
import random
import select
import socket
import socketserver
import ssl
import subprocess
import threading

import pytest

from rankwise_cli.client import Client, ClusterError, InputError
from rankwise_cli.client.api import CONNECT_SECONDS
from tests.support.http_api import api_server, serving, write_kubeconfig

POD = "/api/v1/namespaces/ns/pods/pod"
LOGIN = "me:p%40ss@"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    file = tmp_path_factory.mktemp("tls") / "both.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    request += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
    subprocess.run([*request.split(), "-keyout", file, "-out", file], check=True)
    return str(file)


@pytest.fixture
def server(certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    tls.load_verify_locations(certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    with api_server(tls, pod=lambda _: {"kind": "Pod"}, log=lambda _: b"a\nb\n") as server:
        yield server


@pytest.fixture
def connect(server, certificate, tmp_path):
    def connect(cluster=(), user=()):
        cluster = {"server": server.url, "certificate-authority": certificate, **dict(cluster)}
        user = {"client-certificate": certificate, "client-key": certificate, **dict(user)}
        return Client(kubeconfig=write_kubeconfig(tmp_path / "config", cluster, user)).api

    return connect


def use_in_every_way(api):
    assert api.call("GET", POD) == {"kind": "Pod"}
    assert list(api.lines(f"{POD}/log", follow=True)) == [b"a\n", b"b\n"]
    with api.forward(POD, 24000) as connection:
        connection.settimeout(20)
        assert connection.recv(100) == b"hello"


class Proxy(socketserver.StreamRequestHandler):
    """Speaks SOCKS5 or HTTP's CONNECT. Records what is asked, and dials only the test's server."""

    rbufsize = 0

    def handle(self):
        self.server.asked.append(self.socks() if self.rfile.read(1) == b"\5" else self.http())
        with socket.create_connection(self.server.target) as target:
            other = {target: self.request, self.request: target}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)

    def field(self):
        return self.rfile.read(self.rfile.read(1)[0]).decode()

    def socks(self):
        login, has_login = None, "\2" in self.field()
        self.wfile.write(b"\5\2" if has_login else b"\5\0")
        if has_login:
            self.rfile.read(1)
            login = f"{self.field()}:{self.field()}"
            self.wfile.write(b"\1\0")
        is_name = self.rfile.read(4)[3] == 3
        host = self.field() if is_name else socket.inet_ntoa(self.rfile.read(4))
        port = int.from_bytes(self.rfile.read(2))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        return f"{host}:{port}", login

    def http(self):
        first, *headers = iter(self.rfile.readline, b"\r\n")
        logins = (line.split()[-1] for line in headers if b"proxy-authorization" in line.lower())
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return first.split()[1].decode(), base64.b64decode(next(logins, b"")).decode() or None


@pytest.fixture
def proxy(server):
    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy)) as proxy:
        proxy.asked, proxy.target = [], server.server_address
        proxy.address = f"127.0.0.1:{proxy.server_address[1]}"
        yield proxy


def test_what_a_pod_says_first_arrives_even_in_one_tls_record_with_the_upgrade(connect, server):
    use_in_every_way(connect())
    assert not any("Impersonate" in str(request.headers) for request in server.requests)


# More than the sockets on the way can hold, so that the sender has to wait.
LARGE = 32 * 2**20


@pytest.fixture
def pause(server):
    """Holds an upload up for longer than connecting may take. The event says that this is over."""
    is_over = threading.Event()

    def wait():
        is_over.wait(CONNECT_SECONDS + 1)
        is_over.set()

    server.on_upload = wait
    return is_over


def test_a_large_request_may_take_longer_to_send_than_connecting_may(connect, pause):
    assert connect().call("POST", POD, {"data": "x" * LARGE}) == {"kind": "Pod"}
    assert pause.is_set()


def test_a_forwarded_port_slows_its_sender_down_and_loses_nothing_either_way(connect, pause):
    data, was_held_up = random.Random(0).randbytes(LARGE), []

    def send():
        connection.sendall(data)
        was_held_up.append(pause.is_set())

    with connect().forward(POD, 24000) as connection, connection.makefile("rb") as answers:
        assert answers.read(5) == b"hello"
        (sender := threading.Thread(target=send)).start()
        is_whole = answers.read(LARGE) == data
        sender.join()
    assert (is_whole, was_held_up) == (True, [True])


def test_every_request_impersonates_as_the_kubeconfig_says(connect, server):
    extra = {"example.com/team": ["x", "y"]}
    user = {"as": "zoë", "as-uid": "7", "as-groups": ["a,b", "c"], "as-user-extra": extra}
    use_in_every_way(connect(user=user))
    assert len(server.requests) == 3
    for request in server.requests:
        sent = [f"{name}: {value}".encode("latin-1") for name, value in request.headers.items()]
        assert [line.decode() for line in sent if line.startswith(b"Impersonate")] == [
            "Impersonate-User: zoë",
            "Impersonate-Uid: 7",
            "Impersonate-Group: a,b",
            "Impersonate-Group: c",
            "Impersonate-Extra-example.com%2Fteam: x",
            "Impersonate-Extra-example.com%2Fteam: y",
        ]
        assert request.headers["Authorization"] == "Bearer t"


@pytest.mark.parametrize("scheme", ["socks5", "http"])
@pytest.mark.parametrize("login", ["", LOGIN])
def test_every_request_takes_the_kubeconfigs_proxy(
    connect, server, proxy, monkeypatch, scheme, login
):
    monkeypatch.setenv("no_proxy", "localhost")
    name = f"localhost:{server.server_port}"
    cluster = {"server": f"https://{name}", "proxy-url": f"{scheme}://{login}{proxy.address}"}
    use_in_every_way(connect(cluster))
    assert proxy.asked == [(name, "me:p@ss" if login else None)] * 3


@pytest.mark.parametrize(("exempt", "requests"), [("", 3), ("127.0.0.0/8", 0), ("{}:{}", 0)])
def test_a_proxy_from_the_environment_spares_exempt_hosts(
    connect, server, proxy, monkeypatch, exempt, requests
):
    monkeypatch.setenv("https_proxy", f"socks5://{proxy.address}")
    monkeypatch.setenv("no_proxy", exempt.format(*server.server_address))
    use_in_every_way(connect())
    assert len(proxy.asked) == requests


def test_a_port_is_not_forwarded_through_a_server_of_another_name(connect, proxy):
    for route in ({}, {"proxy-url": f"socks5://{proxy.address}"}):
        with pytest.raises(ClusterError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(route | {"tls-server-name": "other"}).forward(POD, 24000)


def test_a_port_is_not_forwarded_through_an_https_proxy(connect, proxy):
    with pytest.raises(ClusterError, match="use an http or socks5 one"):
        connect({"proxy-url": f"https://{proxy.address}"}).forward(POD, 24000)


def test_a_proxy_that_is_down_is_named_without_its_password(connect):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        api = connect({"proxy-url": f"socks5://{LOGIN}{address}"})
        with pytest.raises(ClusterError, match=f"through the proxy {address} "):
            api.call("GET", POD)
        with pytest.raises(ClusterError, match="cannot forward a port"):
            api.forward(POD, 24000)


@pytest.mark.parametrize(
    ("cluster", "user", "words"),
    [
        ({}, {"as-groups": ["a"]}, "need `as`"),
        ({}, {"as": "a", "as-groups": "b"}, "must be a list"),
        ({}, {"as": "a\nb"}, "one line of text"),
        ({"proxy-url": "ftp://127.0.0.1"}, {}, "http, https or socks5"),
        ({"proxy-url": "socks5://127.0.0.1:port"}, {}, "cannot use"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(connect, cluster, user, words):
    with pytest.raises(InputError, match=words):
        connect(cluster, user)
