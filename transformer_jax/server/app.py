"""The routes: those of the model's kind, and those that every server has."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from transformer_jax.inference.capacity import Capacity
from transformer_jax.inference.model import Model
from transformer_jax.server.access import Access
from transformer_jax.server.bodies import Bodies
from transformer_jax.server.completions import Completions
from transformer_jax.server.dispatcher import Call, Dispatcher
from transformer_jax.server.embeddings import Embeddings
from transformer_jax.server.endpoint import Endpoint, Handler, Json, error_response
from transformer_jax.server.errors import ApiError
from transformer_jax.server.metrics import Metrics
from transformer_jax.server.service import Service
from transformer_jax.server.translation import TranslationOptions, Translations
from transformer_jax.tasks import LanguageModel, Translation


def service_for(model: Model, name: str, capacity: Capacity, options: TranslationOptions) -> Service:
    """The service for the model's kind."""
    if model.config.kind == Translation.kind:
        return Translations(model, name, capacity, options)
    if model.config.kind == LanguageModel.kind:
        return Completions(model, name, capacity)
    return Embeddings(model, name, capacity)


def make_app(service: Service, access: Access, queue: int, max_body: int) -> Starlette:
    """The ASGI application. Up to `queue` texts wait for a row, and a body has up to `max_body` bytes."""
    metrics = Metrics()
    dispatcher = Dispatcher(service.new_engine, service.model.computing, service.rows, queue, metrics)
    bodies = Bodies(max_body)
    endpoint = functools.partial(Endpoint, access=access, dispatcher=dispatcher, metrics=metrics, bodies=bodies)
    description = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "transformer-jax"}

    async def health(_: Json, call: Call) -> Json:
        if not dispatcher.is_healthy:
            raise ApiError(503, "the engine keeps failing: see the server's log")
        return {"status": "ok"}

    async def report_metrics(_: Json, call: Call) -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def list_models(_: Json, call: Call) -> Json:
        return {"object": "list", "data": [description]}

    async def describe_model(path: Json, call: Call) -> Json:
        service.check_name(path["name"])
        return description

    def route(path: str, handler: Handler, method: str = "GET", **options: Any) -> Route:
        return Route(path, endpoint(path, handler, **options), methods=[method])

    routes = [
        route("/health", health, needs_key=False),
        route("/metrics", report_metrics),
        route("/v1/models", list_models),
        route("/v1/models/{name:path}", describe_model),
    ]
    for path, handler in service.routes.items():
        if path == "/languages":  # which LibreTranslate's clients ask without a key
            routes.append(route(path, handler, needs_key=False))
        else:
            routes.append(route(path, handler, "POST", takes_forms=path == "/translate"))

    async def no_such_route(request: Request, error: Any) -> Response:
        message = f"{error.detail}. This model's routes are {' and '.join(service.routes)}"
        response = error_response(ApiError(error.status_code, message), request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        dispatching = asyncio.create_task(dispatcher.run())
        yield
        dispatching.cancel()

    return Starlette(routes=routes, exception_handlers={HTTPException: no_such_route}, lifespan=lifespan)
