"""Forwarding a port, against a server on loopback."""

import base64
import hashlib
import re
import socket
import ssl
import subprocess
import threading

from kubernetes.client import Configuration
from websocket import ABNF

from rankwise_cli.client.api import Api

PORT = 24000
WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def frame(data, opcode=ABNF.OPCODE_BINARY):
    return ABNF(fin=1, opcode=opcode, mask_value=0, data=data).format()


def answer_in_one_record(listener):
    """Accepts the upgrade, opens both channels and greets, all in one write. Then answers pings."""
    with listener.accept()[0] as peer:
        key = re.search(rb"Sec-WebSocket-Key: (\S+)", peer.recv(65536))[1]
        accept = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())
        port = PORT.to_bytes(2, "little")
        peer.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Protocol: v4.channel.k8s.io\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n"
            % accept
            + b"".join(map(frame, [b"\0" + port, b"\1" + port, b"\0hello"]))
        )
        while (data := peer.recv(65536)) and data[0] & 0xF == ABNF.OPCODE_PING:
            peer.sendall(frame(b"", ABNF.OPCODE_PONG))


def test_what_a_pod_says_first_arrives_even_in_one_tls_record_with_the_upgrade(tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as listener:
        threading.Thread(target=answer_in_one_record, args=[listener], daemon=True).start()
        configuration = Configuration(f"https://127.0.0.1:{listener.getsockname()[1]}")
        configuration.ssl_ca_cert, configuration.proxy = str(certificate), None
        with Api(configuration).forward("/api/v1/namespaces/ns/pods/pod", PORT) as connection:
            connection.settimeout(20)
            assert connection.recv(100) == b"hello"
