"""The socket and its connections, under an application with no model."""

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
APP = Starlette(routes=[Route("/large", Response(bytes(SIZE))), Route("/small", Response("ok"))])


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
