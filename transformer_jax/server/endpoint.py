"""What every route does around its own work: access, the body, errors, events, and noticing a closed connection."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import parse_qs

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from transformer_jax.server.access import Access
from transformer_jax.server.bodies import Bodies
from transformer_jax.server.dispatcher import Call, Dispatcher
from transformer_jax.server.errors import ApiError, as_api_error
from transformer_jax.server.metrics import Metrics

T = TypeVar("T")
Json = dict[str, Any]
Answer = Json | list[Json] | AsyncIterator[Json] | Response  # an iterator's items are sent as events
Handler = Callable[[Json, Call], Awaitable[Answer]]  # from a POST's body, or from the parameters in a GET's path

OTHER_FORM_FIELDS = 16  # that a form may have besides its texts
CLIENT_CLOSED = 499  # nginx's status for a request that its client gave up. Only the metrics see it.


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """The ASGI application of one route."""

    route: str  # its name in the metrics
    handler: Handler
    access: Access
    dispatcher: Dispatcher
    metrics: Metrics
    bodies: Bodies
    needs_key: bool = True
    takes_forms: bool = False  # as LibreTranslate does, which also has the API key among the fields

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        start = time.monotonic()
        status = CLIENT_CLOSED
        with self.dispatcher.call() as call, self.bodies.counting(request):
            try:
                response = await self._response(request, call)
                await response(scope, receive, send)
                status = response.outcome if isinstance(response, _Events) else response.status_code
            except ClientDisconnect:
                pass
        self.metrics.requests.labels(self.route, int(status)).inc()
        self.metrics.seconds.labels(self.route).observe(time.monotonic() - start)

    async def _response(self, request: Request, call: Call) -> Response:
        try:
            fields = await self._checked_fields(request)
            answer = await _unless_closed(request, self.handler(fields, call))
        except ClientDisconnect:
            raise
        except Exception as error:
            return error_response(as_api_error(error), self.route)
        if isinstance(answer, AsyncIterator):
            return _Events(answer, self.route)
        return answer if isinstance(answer, Response) else _json_response(answer)

    async def _checked_fields(self, request: Request) -> Json:
        self.access.check_origin(request.headers)
        if self.needs_key and not self.takes_forms:
            self.access.check_key(request.headers)
        if request.method != "POST":
            return request.path_params

        body = await self.bodies.read(request)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type == "multipart/form-data":
            raise ApiError(415, "a multipart body is not read here: send JSON")
        is_form = self.takes_forms and media_type == "application/x-www-form-urlencoded"
        fields = _form_fields(body, self.dispatcher.queue + OTHER_FORM_FIELDS) if is_form else _json_fields(body)
        if self.takes_forms:
            self.access.check_key(request.headers, fields.pop("api_key", None))
        return fields


class _Events(StreamingResponse):
    """Server-sent events. Their status has gone out before any error, so that is an event too."""

    def __init__(self, events: AsyncIterator[Json], route: str) -> None:
        self.outcome = CLIENT_CLOSED  # until they end
        super().__init__(self._lines(events, route), 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    async def _lines(self, events: AsyncIterator[Json], route: str) -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield b"data: %b\n\n" % pydantic_core.to_json(event)
        except Exception as error:
            refusal = as_api_error(error)
            self.outcome = refusal.status
            yield b"data: %b\n\n" % pydantic_core.to_json(refusal.body(route))
        else:
            self.outcome = 200
            yield b"data: [DONE]\n\n"


def error_response(error: ApiError, path: str) -> Response:
    return _json_response(error.body(path), error.status, error.headers)


def _json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


def _json_fields(body: bytes) -> Json:
    try:
        fields = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return fields


def _form_fields(body: bytes, most: int) -> Json:
    """A field that comes several times is a list."""
    try:
        fields = parse_qs(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=most)
    except UnicodeDecodeError:
        raise ApiError(400, "the form is not in UTF-8") from None
    except ValueError:
        raise ApiError(400, f"the form has more than {most:,} fields") from None
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


async def _unless_closed(request: Request, work: Awaitable[T]) -> T:
    """Does the work, but gives it up with `ClientDisconnect` as soon as the client closes its connection."""

    async def until_closed() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(until_closed())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
