"""Servers for the tests, on a free port of 127.0.0.1: on a thread of this process, or as the command."""

import contextlib
import http.client
import json
import socket
import threading
import time

from prometheus_client.parser import text_string_to_metric_families

from tests import support
from transformer_jax.inference.search import Search
from transformer_jax.server import listening
from transformer_jax.server.access import Access
from transformer_jax.server.app import make_app, service_for
from transformer_jax.server.translation import TranslationOptions

NAME = "org/tiny"
PATIENCE = 120  # seconds, after which a test that hangs fails


class Client:
    """Plain HTTP to one server."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path, body=None, headers=None):
        """The connection, once a request is on it. Without a body it is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return answer(self.send(path, body, headers))

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def metric(self, name, **labels):
        _, text = self.ask("/metrics")
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == f"transformer_jax_{name}" and labels.items() <= s.labels.items()
        )

    def wait_for(self, name, value, **labels):
        wait_until(lambda: self.metric(name, **labels) == value)

    def openai(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE)


def answer(connection):
    """The status, and the body: parsed if it is JSON, and as a list if it is events."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    kind = response.headers.get_content_type()
    if kind == "text/event-stream":
        lines = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
        return response.status, [line if line == "[DONE]" else json.loads(line) for line in lines]
    return response.status, json.loads(text) if kind == "application/json" else text


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def serving(model, api_key=None, queue=256, max_body=2**16, **translation):
    """A context with a `Client` of a model that has been warmed up."""
    options = TranslationOptions(Search(model.decode), **translation)
    service = service_for(model, NAME, model.capacity, options)
    return serving_app(make_app(service, Access(True, api_key), queue, max_body))


@contextlib.contextmanager
def serving_app(app, port=0):
    """A `Client` of an ASGI application. At the end, the server shuts down as it does at SIGTERM."""
    server = listening.Server(app)
    with listening.Address("127.0.0.1", port).bind() as bound:
        client = Client(bound.getsockname()[1])
        thread = threading.Thread(target=server.run, args=[[bound]])
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


@contextlib.contextmanager
def command_serving(*arguments, devices=1):
    """The process of `serve`, once it is ready, and a `Client` of it."""
    with support.start("serve", *arguments, "--port", 0, devices=devices) as process:
        try:
            log = ""
            while not (line := process.stderr.readline()).startswith("Ready at http://127.0.0.1:"):
                assert line, log
                log += line
            yield process, Client(int(line.rpartition(":")[2]))
        finally:
            process.kill()
