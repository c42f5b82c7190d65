"""Reading the bodies of requests, within limits on their time, on the size of each, and on the size of all."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.requests import Request

from transformer_jax.server.errors import ApiError

BODY_SECONDS = 60
LARGEST_BODIES_AT_ONCE = 16
# A body of up to this many bytes is not counted, so that large ones cannot shut it out.
SMALL_BODY = 2**16


class Bodies:
    """The bodies of one server's requests, each of up to `max_body` bytes."""

    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._large_sizes: dict[Request, int] = {}  # the bytes that have arrived

    @contextlib.contextmanager
    def counting(self, request: Request) -> Iterator[None]:
        """The block in which a request's body may be read. It counts to the end, as what is made of it stays."""
        try:
            yield
        finally:
            self._large_sizes.pop(request, None)

    async def read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    self._check_size(len(body))
                    if len(body) > SMALL_BODY:
                        self._count(request, len(body))
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise ApiError(413, f"the body has more than this server's {self._max_body:,} bytes")

    def _count(self, request: Request, size: int) -> None:
        self._large_sizes[request] = size
        if sum(self._large_sizes.values()) > LARGEST_BODIES_AT_ONCE * self._max_body:
            del self._large_sizes[request]  # at once, or others would be refused while the refusal is sent
            raise ApiError(429, "the server has too many large requests: try again soon", code="rate_limit_exceeded")
