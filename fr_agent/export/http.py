"""A small read-only HTTP listener. Metrics and pages get one each, so pages can stay private."""

import ipaddress
import logging
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from fr_agent.config import split_address
from fr_agent.errors import AgentError

MAX_CONNECTIONS = 64

log = logging.getLogger(__name__)


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


NOT_FOUND = Reply(404, b"not found\n")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Handler(BaseHTTPRequestHandler):
    server: "Listener"
    timeout = 10

    def do_GET(self) -> None:
        try:
            # A web page can point a name of its own at loopback, and would then read the answer.
            host = urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or ""
            foreign = self.server.private and not _is_loopback(host)
            reply = (
                Reply(403, b"ask for localhost\n")
                if foreign
                else self.server.route(urlsplit(self.path).path)
            )
        except ValueError:
            reply = Reply(400, b"bad request\n")
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(
        self, address: str, flag: str, route: Callable[[str], Reply], sensitive: bool = False
    ) -> None:
        host, port = split_address(address)
        self.route, self.private = route, sensitive and _is_loopback(host)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            advice = f"Choose another {flag}, or turn it off."
            raise AgentError(f"cannot listen on {address}: {error.strerror}", advice) from error
        threading.Thread(target=self.serve_forever, args=(0.2,), name="http", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            pass  # the client has gone
        finally:
            self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("an HTTP request failed")

    def close(self) -> None:
        self.shutdown()
        self.server_close()
