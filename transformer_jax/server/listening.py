"""The server's socket, and uvicorn on it."""

import asyncio
import ipaddress
import logging
import signal
import socket
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

HEADER_SECONDS = 60
REPLY_SECONDS = 60


class Address:
    """Where a server will listen, resolved once, so that what is checked is what is bound."""

    def __init__(self, host: str, port: int) -> None:
        self._name = f"{host}:{port}"
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(f"{host!r} is no address to listen on: {error}") from None
        family, _, _, _, address = found[0]
        self._family: socket.AddressFamily = family
        self._address: tuple[Any, ...] = address
        self.is_loopback = ipaddress.ip_address(self._address[0]).is_loopback

    def bind(self) -> socket.socket:
        """A socket that refuses connections until it is served on. So a port in use is found before a model loads."""
        # Only if it names TCP does asyncio send each of a stream's events at once.
        bound = socket.socket(self._family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind(self._address)
        except OSError as error:
            bound.close()
            raise InputError(f"cannot listen on {self._name}: {error.strerror}") from None
        return bound


def url_of(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"http://[{host}]:{port}" if bound.family == socket.AF_INET6 else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """A connection that is dropped if its client stalls. uvicorn has a setting for neither way to do that.

    A client has `HEADER_SECONDS` to finish a request's headers, or it could keep a socket for ever.
    It has `REPLY_SECONDS` to read what is sent to it, or it could keep that in memory, and the server from ending.
    """

    _header_deadline: asyncio.TimerHandle
    _dropping: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that writing pauses for as long as any byte is left over
        self._set_header_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._header_deadline.cancel()
        self._set_header_deadline()  # uvicorn's limit on an idle connection ends at the first byte that comes

    def pause_writing(self) -> None:
        super().pause_writing()
        self._dropping = self.loop.call_later(REPLY_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._call_off_dropping()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._header_deadline.cancel()
        self._call_off_dropping()

    def _set_header_deadline(self) -> None:
        self._header_deadline = self.loop.call_later(HEADER_SECONDS, self._close_unless_answering)

    def _close_unless_answering(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def _call_off_dropping(self) -> None:
        if self._dropping:
            self._dropping.cancel()


class Server(uvicorn.Server):
    """uvicorn for our application, which logs only its own faults and that it is ready."""

    def __init__(self, app: Any) -> None:
        config = uvicorn.Config(app, http=_Connection, lifespan="on", ws="none", log_level="error", access_log=False)
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        log.info(f"Ready at {', '.join(map(url_of, sockets or []))}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A further Ctrl-C drops the connections. uvicorn would cancel their tasks, and log a traceback for each."""
        super().handle_exit(sig, frame)
        if self.force_exit:
            self.force_exit = False
            asyncio.get_running_loop().call_soon_threadsafe(self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(app: Any, bound: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C. Then it takes no more connections, and finishes the requests that it has."""
    try:
        bound.listen()
    except OSError as error:  # several servers can bind one port while they compile
        raise InputError(f"cannot listen on {url_of(bound)}: {error.strerror}") from None

    server = Server(app)
    # uvicorn raises the signal again when it is done, and a shutdown that was asked for is no failure.
    earlier = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        server.run([bound])
    finally:
        signal.signal(signal.SIGTERM, earlier)
