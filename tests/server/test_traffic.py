"""Access, limits, closed connections, failures and bursts."""

import collections
import concurrent.futures
import contextlib
import json
import random
import threading
import time

import pytest

from tests.golden.chat_styles import turns
from tests.inference.test_chat import chat_model
from tests.server.running import PATIENCE, answer, serving, wait_until
from tests.support import compilations
from transformer_jax.engine.fixed import FixedEngine, shapes
from transformer_jax.server import bodies, completions

PATH = "/v1/completions"
CHAT_PATH = "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
LONG = {"prompt": "a", "max_tokens": 120, "temperature": 0}


@pytest.fixture
def paused(monkeypatch):
    """A context in which the engine's steps compute nothing, so that requests stay where they are."""
    is_paused = threading.Event()
    step = FixedEngine.step

    def step_unless_paused(engine, max_steps):
        if not is_paused.is_set():
            return step(engine, max_steps)
        time.sleep(0.01)
        return []

    @contextlib.contextmanager
    def pause():
        is_paused.set()
        try:
            yield
        finally:
            is_paused.clear()

    monkeypatch.setattr(FixedEngine, "step", step_unless_paused)
    return pause


def test_only_requests_for_this_machine_and_from_its_own_pages_are_answered(client):
    def status(**headers):
        return client.ask("/v1/models", headers=headers)[0]

    assert {status(Host=host) for host in ("localhost:8000", "127.0.0.1", "[::1]:1", "LOCALHOST")} == {200}
    assert {status(Host=host) for host in ("example.com", "localhost.example.com", "127.0.0.1.example", "[")} == {400}
    assert status(Origin="http://localhost:3000") == 200
    assert status(Origin="https://example.com") == status(Origin="null") == 403


def test_a_key_guards_all_but_health(warm_model):
    with serving(warm_model, api_key="secret") as client:
        for path, body in (PATH, SHORT), ("/metrics", None), ("/v1/models", None):
            for wrong in {}, {"Authorization": "Bearer sécret"}, {"Authorization": "secret"}:
                status, reply = client.ask(path, body, wrong)
                assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
            assert client.ask(path, body, {"Authorization": "Bearer secret"})[0] == 200
        assert client.ask("/health") == (200, {"status": "ok"})


def test_a_body_that_is_too_large_or_no_object_is_refused(client):
    assert client.ask(PATH, b"", {"Content-Length": str(10**12)})[0] == 413  # before any of it is sent
    assert client.ask(PATH, iter([b" " * 2**15] * 2 + [b"{}"]))[0] == 413  # in chunks, with no length
    assert {client.ask(PATH, body)[0] for body in (b"", b"[]", b"\xff", b"[" * 50_000)} == {400}
    assert client.ask(PATH)[0] == 405


def test_a_full_queue_refuses_and_a_closed_connection_frees_its_place(warm_model, paused):
    with serving(warm_model, queue=2) as client:
        with paused():
            in_rows = [client.send(PATH, LONG), client.send(PATH, LONG | {"stream": True})]
            client.wait_for("running_texts", 2)
            leaving, staying = client.send(PATH, LONG), client.send(PATH, SHORT)
            client.wait_for("waiting_texts", 2)
            status, reply = client.ask(PATH, SHORT)
            assert (status, reply["error"]["type"]) == (429, "rate_limit_error")

            for connection in leaving, *in_rows:
                connection.close()
            client.wait_for("requests_total", 3, status="499")
            client.wait_for("running_texts", 1)
        assert answer(staying)[0] == 200
        assert client.metric("output_tokens_total") == 2


def test_texts_have_their_places_in_the_queue_while_they_are_tokenised(warm_model, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()
    checked_prompts = completions.checked_prompts

    def slowly_the_first_time(*args):
        if not has_begun.is_set():
            has_begun.set()
            may_end.wait(PATIENCE)
        return checked_prompts(*args)

    monkeypatch.setattr(completions, "checked_prompts", slowly_the_first_time)
    with serving(warm_model, queue=4) as client:
        too_long = client.send(PATH, {"prompt": "a" * 999, "n": 4})
        has_begun.wait(PATIENCE)
        statuses = [client.ask(PATH, SHORT | {"n": n})[0] for n in (3, 2)]
        may_end.set()
        assert (statuses, answer(too_long)[0]) == ([429, 200], 400)
        assert client.ask(PATH, SHORT | {"n": 4})[0] == 200


def test_large_bodies_share_a_limit_that_does_not_shut_out_small_ones(warm_model, monkeypatch):
    monkeypatch.setattr(bodies, "LARGEST_BODIES_AT_ONCE", 1)
    monkeypatch.setattr(bodies, "SMALL_BODY", 100)
    large = json.dumps(SHORT).ljust(1000)
    with serving(warm_model, max_body=1000) as client:
        with contextlib.closing(client.send(PATH, large[:-1], {"Content-Length": "1000"})):
            assert client.ask(PATH, SHORT)[0] == 200
            assert client.ask(PATH, large)[0] == 429
        client.wait_for("requests_total", 1, status="499")
        assert [client.ask(PATH, large)[0] for _ in range(2)] == [200, 200]


def test_a_request_with_many_texts_does_not_hold_up_one_with_few(client, paused, monkeypatch):
    order = []
    submit = FixedEngine.submit
    monkeypatch.setattr(
        FixedEngine, "submit", lambda e, request: order.append(request.max_tokens) or submit(e, request)
    )
    with paused():
        many = client.send(PATH, SHORT | {"n": 20})
        client.wait_for("waiting_texts", 18)
        one = client.send(PATH, SHORT | {"max_tokens": 1})
        client.wait_for("waiting_texts", 19)
    assert answer(many)[0] == answer(one)[0] == 200
    assert order.index(1) == 3


def test_the_server_outlives_a_failure_of_the_engine(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FixedEngine, "step", lambda *_: 1 / 0)
        status, reply = client.ask(PATH, SHORT)
        assert (status, reply["error"]["type"]) == (500, "server_error") and "division" not in str(reply)
        assert client.ask(PATH, SHORT | {"stream": True}) == (200, [reply])
    assert client.ask(PATH, SHORT)[0] == 200
    assert client.metric("requests_total", status="500") == 2


def test_the_server_is_unhealthy_while_every_step_fails(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FixedEngine, "step", lambda *_: 1 / 0)
        statuses = [(client.ask(PATH, SHORT)[0], client.ask("/health")[0]) for _ in range(3)]
    assert statuses == [(500, 200), (500, 200), (500, 503)]
    assert client.ask(PATH, SHORT)[0] == client.ask("/health")[0] == 200


def test_log_probabilities_are_limited_in_number(client, monkeypatch):
    monkeypatch.setattr(completions, "MOST_SCORED_TOKENS", 8)
    assert client.ask(PATH, SHORT | {"n": 5})[0] == client.ask(PATH, SHORT | {"n": 4, "logprobs": 1})[0] == 200
    for more in {"n": 5}, {"n": 4, "echo": True}:
        status, reply = client.ask(PATH, SHORT | {"logprobs": 1} | more)
        assert (status, reply["error"]["param"]) == (400, "logprobs")


@pytest.mark.slow
def test_a_burst_with_closed_connections_and_bad_requests_gets_the_offline_replies(offline, monkeypatch):
    monkeypatch.setattr(shapes, "SHORTEST_FOR_PROMPTS", 64)  # so that the batch changes its length too
    model = chat_model.__wrapped__()
    rng = random.Random(0)

    def request(seed):
        text = "".join(rng.choices("abcd\n", k=rng.choice([1, 9, 30, 70])))
        settings = {"max_tokens": rng.choice([1, 7, 25]), "temperature": rng.choice([0, 1, 2]), "seed": seed}
        settings["stop"] = rng.choice([None, "ab"])
        if seed % 3:
            return PATH, {"prompt": text} | settings, offline.generate([text], **settings)[0]
        return CHAT_PATH, {"messages": turns(text)} | settings, offline.chat(turns(text), **settings)

    def text_of(choice):
        return choice.get("text") or choice.get("message", choice.get("delta", {})).get("content", "")

    def ask(path, body, expected, fate):
        if fate == "bad":
            assert client.ask(path, body | {"top_p": 7})[0] == 400
        elif fate == "closed":
            client.send(path, body).close()
        elif fate == "closed in a stream":
            with contextlib.closing(client.send(path, body | {"stream": True})) as connection:
                assert connection.getresponse().readline().startswith(b"data: ")
        elif fate == "streamed":
            *events, end = client.ask(path, body | {"stream": True})[1]
            assert ("".join(text_of(event["choices"][0]) for event in events), end) == (expected, "[DONE]")
        else:
            assert text_of(client.ask(path, body)[1]["choices"][0]) == expected
        return fate

    fates = rng.choices(["whole", "streamed", "closed", "closed in a stream", "bad"], [7, 7, 2, 3, 1], k=200)
    requests = [(*request(seed), fate) for seed, fate in enumerate(fates)]
    model.warm_up(rows=16)
    with serving(model) as client, compilations() as compiled, concurrent.futures.ThreadPoolExecutor(200) as pool:
        outcomes = collections.Counter(pool.map(ask, *zip(*requests, strict=True)))
        wait_until(lambda: sum(client.metric("requests_total", route=path) for path in (PATH, CHAT_PATH)) == 200)
        assert client.metric("running_texts") == client.metric("waiting_texts") == 0
        assert client.metric("requests_total", status="499") > 0
    assert compiled == [] and len(outcomes) == 5
