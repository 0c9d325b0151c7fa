"""An API server on loopback for the CLI, which answers from a table and records the requests."""

import base64
import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qsl, urlsplit

from websocket import ABNF, frame_buffer

WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def frame(data, opcode=ABNF.OPCODE_BINARY):
    return ABNF(fin=1, opcode=opcode, mask_value=0, data=data).format()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        if self.headers["Content-Length"]:
            self.server.on_upload()
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.server.requests.append(self)
        if url.path.endswith("/portforward"):
            return self._greet_from_pod()
        answer = self.server.answers[url.path.rpartition("/")[2]](self)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(
            answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        )

    do_POST = do_PATCH = do_DELETE = do_GET

    def _greet_from_pod(self):
        """Accepts the upgrade, opens both channels and greets in one write. Then it echoes."""
        key = self.headers["Sec-WebSocket-Key"].encode()
        accept = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())
        port = int(self.query["ports"]).to_bytes(2, "little")
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Protocol: v4.channel.k8s.io\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n"
            % accept
            + b"".join(map(frame, [b"\0" + port, b"\1" + port, b"\0hello"]))
        )
        frames = frame_buffer(self._read, skip_utf8_validation=True)
        with contextlib.suppress(OSError):
            while (got := frames.recv_frame()).opcode != ABNF.OPCODE_CLOSE:
                if got.opcode == ABNF.OPCODE_PING:
                    self.wfile.write(frame(b"", ABNF.OPCODE_PONG))
                else:
                    self.server.on_upload()
                    self.wfile.write(frame(got.data))

    def _read(self, size):
        if not (data := self.rfile.read1(size)):
            raise ConnectionResetError
        return data

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(server):
    with server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def api_server(tls=None, **answers):
    """Each answer is a function of the request, and is named after the last part of its path.

    It calls its `on_upload` before it reads a request's body, and for each piece of forwarded data.
    """
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.answers, server.requests, server.on_upload = answers, [], lambda: None
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    return serving(server)


def write_kubeconfig(file, cluster, user=None):
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "ns"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "t", **(user or {})}}],
    }
    file.write_text(json.dumps(config))
    return str(file)
