"""The server's socket, and uvicorn on it."""

import ipaddress
import logging
import signal
import socket
from typing import Any

import uvicorn

from transformer_jax.errors import InputError

log = logging.getLogger(__name__)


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


class Server(uvicorn.Server):
    """uvicorn for our application, which logs only faults and that it is ready."""

    def __init__(self, app: Any) -> None:
        super().__init__(uvicorn.Config(app, lifespan="on", ws="none", log_level="warning", access_log=False))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        log.info(f"Ready at {', '.join(map(url_of, sockets or []))}")


def serve(app: Any, bound: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C. Then it takes no more connections, and finishes the requests that it has."""
    # uvicorn raises the signal again when it is done, and a shutdown that was asked for is no failure.
    earlier = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        Server(app).run([bound])
    finally:
        signal.signal(signal.SIGTERM, earlier)
