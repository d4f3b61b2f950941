"""redis-py's connections, which dial and log in, set up for an endpoint."""

import socket
from collections.abc import Callable
from typing import Any

import redis
from redis.connection import AbstractConnection

from ffscan._io.endpoint import Endpoint, split_address

_CONNECT_TIMEOUT = 3.0


class Line(AbstractConnection):
    """A redis-py connection that shares its socket, for cancelling and for reading in bulk.

    `_connect` is the abstract method with which every kind of redis-py connection gets its socket.
    """

    stream: socket.socket
    """There once `connect` has returned."""

    def __init__(
        self, endpoint: Endpoint, on_dialled: Callable[[socket.socket], None], **place: Any
    ) -> None:
        super().__init__(
            db=endpoint.db,
            protocol=2,
            credential_provider=endpoint.credentials,  # type: ignore[arg-type]
            socket_timeout=endpoint.timeout,
            socket_connect_timeout=min(_CONNECT_TIMEOUT, endpoint.timeout),
            **place,
        )
        # No CLIENT SETINFO is sent. Releases differ in which of these asks for it.
        self.driver_info = self.lib_name = self.lib_version = None
        self._endpoint = endpoint
        self._on_dialled = on_dialled
        self._server_name = endpoint.server_name or place.get("host")

    def _connect(self) -> socket.socket:
        stream: socket.socket = super()._connect()  # type: ignore[no-untyped-call,safe-super]
        self._on_dialled(stream)
        # `redis.SSLConnection` cannot expect another name than the one that it dials, and it
        # trusts the system's authorities even beside `ssl_ca_certs`.
        if self._endpoint.tls:
            with stream:
                stream.settimeout(self.socket_connect_timeout)
                stream = self._endpoint.tls.wrap_socket(stream, server_hostname=self._server_name)
            stream.settimeout(self.socket_timeout)
        self.stream = stream
        return stream


class _TcpLine(Line, redis.Connection):
    pass


class _UnixLine(Line, redis.UnixDomainSocketConnection):
    pass


def line_to(endpoint: Endpoint, address: str, on_dialled: Callable[[socket.socket], None]) -> Line:
    """A line that is not connected yet. `on_dialled` sees its socket before anything is sent."""
    if address.startswith("/"):
        return _UnixLine(endpoint, on_dialled, path=address)  # type: ignore[abstract]
    host, port = split_address(address)
    return _TcpLine(endpoint, on_dialled, host=host, port=port, socket_keepalive=True)
