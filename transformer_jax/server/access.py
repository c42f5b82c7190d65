"""Who may ask: on a loopback address the programs of this machine, and with an API key whoever has that."""

import dataclasses
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from transformer_jax.server.errors import ApiError


@dataclasses.dataclass(frozen=True)
class Access:
    """The checks on each request."""

    is_loopback: bool
    api_key: str | None = dataclasses.field(default=None, repr=False)

    def check_origin(self, headers: Headers) -> None:
        """A browser lets any page send to a loopback address, even under a name that the page's owner points there."""
        if not self.is_loopback:
            return
        if not _names_this_machine("//" + headers.get("host", "")):
            raise ApiError(400, "the Host header must name localhost or a loopback address")
        if "origin" in headers and not _names_this_machine(headers["origin"]):
            raise ApiError(403, "a web page from another host may not use this server")

    def check_key(self, headers: Headers, key_in_body: object = None) -> None:
        if self.api_key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else key_in_body
        if not (isinstance(given, str) and secrets.compare_digest(given.encode(), self.api_key.encode())):
            message = "the API key is missing or wrong. Send it as the header Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")


def _names_this_machine(url: str) -> bool:
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
