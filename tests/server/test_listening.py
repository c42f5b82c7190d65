"""The socket and its connections, under an application with no model."""

import asyncio
import contextlib
import http.client
import socket
import time

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.server.running import serving_app
from transformer_jax.errors import InputError
from transformer_jax.server import listening

SIZE = 2**25  # more than a socket's buffers hold


async def late(_):
    await asyncio.sleep(0.5)
    return Response("ok")


APP = Starlette(routes=[Route("/large", Response(bytes(SIZE))), Route("/small", Response("ok")), Route("/late", late)])


def test_a_client_that_never_reads_does_not_keep_the_server_from_ending(monkeypatch):
    monkeypatch.setattr(listening, "REPLY_SECONDS", 0.1)
    with contextlib.ExitStack() as stack:
        with serving_app(APP) as client:
            response = stack.enter_context(contextlib.closing(client.send("/large"))).getresponse()
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()


@pytest.mark.slow
def test_a_client_that_has_read_its_reply_keeps_its_connection(monkeypatch):
    monkeypatch.setattr(listening, "REPLY_SECONDS", 2)
    with serving_app(APP) as client, contextlib.closing(client.send("/large")) as connection:
        assert len(connection.getresponse().read()) == SIZE
        time.sleep(2.5)
        connection.request("GET", "/small")
        assert connection.getresponse().read() == b"ok"


def test_unfinished_headers_have_a_time_limit_and_a_late_reply_has_none(monkeypatch):
    monkeypatch.setattr(listening, "HEADER_SECONDS", 0.3)
    with (
        serving_app(APP) as client,
        socket.create_connection(("127.0.0.1", client.port), timeout=10) as silent,
        contextlib.closing(client.send("/late")) as used,
    ):
        assert used.getresponse().read() == b"ok"
        used.sock.sendall(b"GET /sm")
        assert silent.recv(1) == used.sock.recv(1) == b""


def test_unfinished_headers_do_not_keep_the_server_from_ending():
    with socket.socket() as stalled:
        with serving_app(APP) as client:
            stalled.connect(("127.0.0.1", client.port))
            stalled.sendall(b"GET /sm")
            assert client.ask("/small") == (200, "ok")
            start = time.monotonic()
        assert time.monotonic() - start < listening.HEADER_SECONDS / 2


def test_of_two_servers_that_start_together_on_one_port_the_slower_is_refused():
    slower = listening.Address("127.0.0.1", 0).bind()
    with slower, serving_app(APP, slower.getsockname()[1]), pytest.raises(InputError, match="in use"):
        listening.serve(APP, slower)


def test_a_clients_faults_are_not_logged(capfd):
    with serving_app(APP) as client:
        assert client.ask("/small", headers={"Connection": "Upgrade", "Upgrade": "h2c"})[0] == 200  # as Java asks
        with socket.create_connection(("127.0.0.1", client.port)) as connection:
            connection.sendall(b"no HTTP\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 400"
    assert "WARNING" not in capfd.readouterr().err
