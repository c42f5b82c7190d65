"""Refusals, and the bodies in which OpenAI's and LibreTranslate's clients expect them."""

import logging
from http import HTTPStatus
from typing import Any

from transformer_jax.errors import InputError

log = logging.getLogger(__name__)

HEADERS = {HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"}, HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"}}


class ApiError(Exception):
    """The end of one request. `param` is the field at fault, and `code` OpenAI's name for the fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)
        self.param = param
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        return HEADERS.get(self.status, {})

    def body(self, path: str) -> dict[str, Any]:
        """The error as the API of that path has it."""
        if path in ("/translate", "/languages"):
            return {"error": str(self)}
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            kind = "rate_limit_error"
        else:
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    """What a client is told of any error. One that is not its own fault is logged, and it gets no details."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    log.error("The server failed on a request.", exc_info=error)
    return ApiError(500, "the server failed on this request, and its log says why")
