"""Opens a WebSocket to the API server, by the same route and as the same user as any request.

The Kubernetes client's own drops every header but the token, and knows only HTTP proxies.
"""

import socket
import ssl
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import websocket
from kubernetes.client import Configuration
from kubernetes.stream.ws_client import V4_CHANNEL_PROTOCOL, get_websocket_url

# A socket that is ready for writing takes this much at once, so a write never holds up reading.
CHUNK_BYTES = 16 * 1024
_NO_HOST = "none.invalid"


def open_websocket(
    configuration: Configuration,
    url: str,
    headers: Iterable[tuple[str, str]],
    timeout: float,
    protocols: Sequence[str] = (V4_CHANNEL_PROTOCOL,),
) -> websocket.WebSocket:
    """Connects to an `http` or `https` URL. Raises OSError, ValueError or WebSocketException."""
    server, proxy = urlsplit(url), urlsplit(configuration.proxy or "")
    tls = _tls(configuration) if server.scheme == "https" else None
    name = configuration.tls_server_name or server.hostname
    # The library goes by the proxy variables unless it is given both a proxy and hosts to exempt.
    # So the direct route is a proxy from which every host is exempt.
    route: dict[str, Any] = {"http_proxy_host": _NO_HOST, "http_no_proxy": ["*"]}
    if proxy.scheme.startswith("socks"):
        tunnel = _through_socks(proxy, server, timeout)
        route["socket"] = tls.wrap_socket(tunnel, server_hostname=name) if tls else tunnel
    elif proxy.scheme == "https":  # the library would send the proxy's password in the clear
        raise ValueError("an https proxy is not supported; use an http or socks5 one")
    elif proxy.hostname:
        route |= {"http_proxy_host": proxy.hostname, "http_proxy_port": proxy.port or 80}
        route |= {"http_proxy_auth": login_of(proxy), "http_no_proxy": [_NO_HOST]}
    return websocket.create_connection(
        get_websocket_url(url),
        timeout,
        header=[f"{header}: {value}" for header, value in headers],
        subprotocols=list(protocols),
        sslopt={"context": tls, "server_hostname": name},
        **route,
    )


def login_of(proxy: SplitResult) -> tuple[str, str] | None:
    """The user and the password in a proxy's URL, if it has any."""
    return (unquote(proxy.username), unquote(proxy.password or "")) if proxy.username else None


def _tls(configuration: Configuration) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not configuration.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif configuration.ssl_ca_cert:
        context.load_verify_locations(configuration.ssl_ca_cert)
    else:
        context.load_default_certs()
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    return context


def _through_socks(proxy: SplitResult, server: SplitResult, timeout: float) -> socket.socket:
    import socks  # as in urllib3, only those who have such a proxy load it

    user, password = login_of(proxy) or (None, None)
    tunnel: socket.socket = socks.create_connection(
        (server.hostname, server.port or (443 if server.scheme == "https" else 80)),
        timeout,
        proxy_type=socks.SOCKS5,
        proxy_addr=proxy.hostname,
        proxy_port=proxy.port,
        proxy_rdns=True,
        proxy_username=user,
        proxy_password=password,
    )
    return tunnel
