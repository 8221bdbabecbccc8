"""A proxy on loopback in front of an S3 server, which fails requests when it is told to."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

_CODES = {403: "AccessDenied", 500: "InternalError", 501: "NotImplemented", 503: "SlowDown"}
_OF_ONE_CONNECTION = ("connection", "content-length", "expect", "transfer-encoding")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]  # with names in lower case


class FlakyStore(ThreadingHTTPServer):
    """A context manager. Put its `url` in AWS_ENDPOINT_URL."""

    request_queue_size = 128

    def __init__(self, upstream: str) -> None:
        """`upstream` is the address of the real server, such as moto's."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failed = 0
        """How many requests it has failed so far."""
        self.before_forwarding: Callable[[Request], object] = lambda _: None
        self._lock = threading.Lock()
        self.fail(0)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def fail(
        self,
        count: int,
        status: int = 503,
        only: Callable[[Request], bool] = lambda _: True,
        *,
        after_forwarding: bool = False,
    ) -> None:
        """Answer the next `count` requests that `only` picks with `status`. 0 ends an outage.

        With `after_forwarding`, such a request takes effect all the same.
        """
        with self._lock:
            self._left = count
            self._status = status
            self._only = only
            self.forwards_failures = after_forwarding

    def failure_for(self, request: Request) -> int | None:
        with self._lock:
            if not (self._left and self._only(request)):
                return None
            self._left -= 1
            self.failed += 1
            return self._status

    def handle_error(self, *_: Any) -> None:
        """Clients hang up when they are killed, or when an error's text outgrows their buffer."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FlakyStore

    def do_GET(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers)
        body = self._body()
        status = self.server.failure_for(request)
        if not status:
            self._reply(*self._forward(request, body))
            return
        if self.server.forwards_failures:
            self._forward(request, body)
        code = _CODES.get(status, "Unknown")
        text = f"<Error><Code>{code}</Code><Message>The proxy says so.</Message></Error>".encode()
        self._reply(status, {"content-type": "application/xml"}, text)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():  # trailers
            pass
        return b"".join(chunks)

    def _forward(self, request: Request, body: bytes) -> tuple[int, dict[str, str], bytes]:
        self.server.before_forwarding(request)
        passed = {k: v for k, v in request.headers.items() if k not in _OF_ONE_CONNECTION}
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request(request.method, request.path, body, passed)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            return response.status, headers, response.read()

    def _reply(self, status: int, headers: dict[str, str], body: bytes) -> None:
        is_head = self.command == "HEAD"
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in _OF_ONE_CONNECTION:
                self.send_header(name, value)
        length = headers.get("content-length", "0") if is_head else str(len(body))
        self.send_header("Content-Length", length)
        self.end_headers()
        if not is_head:
            self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
