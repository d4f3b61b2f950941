"""The HTTP server for metrics and probes. Its own threads answer even if the run is blocked."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app

from ffscan._errors import ConfigError
from ffscan._service.probes import Probe
from ffscan._text import log, printable

Probes = Mapping[str, Callable[[], Probe]]
"""What to ask for each path."""

_PLAIN_TEXT = (
    ("Content-Type", "text/plain; charset=utf-8"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
)
_LOOK_FOR_STOP = 0.1
"""Seconds between the server's checks of whether it should stop."""


def serve(
    host: str, port: int, registry: CollectorRegistry, probes: Probes
) -> contextlib.ExitStack:
    """Start serving, until the result is closed."""
    try:
        server = _WebServer(host, port)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "no host name")
        raise ConfigError(
            f"cannot serve metrics on {printable(host)}:{port} ({reason}); check host and port"
        ) from None
    server.set_app(_application(registry, probes))
    thread = threading.Thread(
        target=server.serve_forever, args=[_LOOK_FOR_STOP], name="ffscan monitor", daemon=True
    )
    thread.start()
    stop = contextlib.ExitStack()
    stop.enter_context(server)
    stop.callback(thread.join)
    stop.callback(server.shutdown)
    return stop


def _application(registry: CollectorRegistry, probes: Probes) -> WSGIApplication:
    metrics: WSGIApplication = make_wsgi_app(registry)

    def respond(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = request["PATH_INFO"].removesuffix("/")
        if path in ("", "/metrics"):
            return metrics(request, start_response)
        if path not in probes:
            status, text = "404 Not Found", f"use one of: /metrics, {', '.join(probes)}"
        else:
            probe = probes[path]()
            status = "200 OK" if probe.ok else "503 Service Unavailable"
            text = probe.reason or "ok"
        body = f"{text}\n".encode()
        start_response(status, [*_PLAIN_TEXT, ("Content-Length", str(len(body)))])
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    return respond


class _Handler(WSGIRequestHandler):
    timeout = 30  # A client that says nothing does not keep its thread for good.

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are no news."""


class _WebServer(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__((host, port), _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that hangs up or falls silent is no reason for a traceback on stderr."""
        log.debug("a request for metrics or a probe failed", exc_info=True)
