"""`transformer-jax serve` itself. PEER_PYTHON names a Python that has lm-evaluation-harness."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import pytest

import transformer_jax as tj
from tests.server.running import answer, command_serving, wait_until
from tests.support import FIXTURES, ROOT, assert_refused, finish
from transformer_jax.cli.serve import KEY_VARIABLE
from transformer_jax.data import demo

SLOW = pytest.mark.slow
PEER = os.environ.get("PEER_PYTHON")
TRANSLATOR = FIXTURES / "format1" / "export"
LANGUAGE_MODEL = ROOT / "tests" / "golden" / "llama-tied"


def test_bad_arguments_are_refused_before_anything_is_compiled(command, monkeypatch, tmp_path):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    (tmp_path / "key").write_text("\n")

    def serve(*arguments):
        return command("serve", LANGUAGE_MODEL, "--port", 0, *arguments)

    assert_refused(serve("--host", "0.0.0.0"), KEY_VARIABLE, "--api-key-file")
    assert_refused(serve("--api-key-file", tmp_path / "key"), "not empty")
    assert_refused(serve("--context", 10**6), "the context must be")
    assert_refused(serve("--target-language", "de"), "encoder-decoder")
    assert_refused(serve("--temperature", 1), "encoder-decoder")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(serve("--port", taken.getsockname()[1]), "cannot listen", "in use")


@SLOW
def test_on_a_mesh_sigterm_finishes_what_has_begun():
    lines = [source for source, _ in demo.pairs("val")[:10]] * 100
    expected = tj.load(TRANSLATOR).translate(lines[:10], beams=2) * 100
    arguments = TRANSLATOR, "--mesh", "data=2,tensor=2", "--rows", 2, "--context", 64, "--beam", 2
    with command_serving(*arguments, devices=4) as (process, client):
        begun = client.send("/translate", {"q": lines, "source": "en", "target": "de"})
        wait_until(lambda: client.metric("input_tokens_total") > 300)
        assert client.metric("compilations_total") == 0 and client.metric("waiting_texts") > 0
        process.send_signal(signal.SIGTERM)
        assert answer(begun) == (200, {"translatedText": expected})
        assert finish(process) == ("", "")


@SLOW
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_in_int8_with_a_key_from_the_environment_until_ctrl_c(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    with command_serving(LANGUAGE_MODEL, "--rows", 1, "--context", 32, "--name", "llama", "--dtype", "int8") as (
        process,
        client,
    ):
        assert client.ask("/v1/models")[0] == 401
        with client.openai("secret") as api:
            assert api.completions.create(model="llama", prompt="A 日", max_tokens=3).usage.completion_tokens > 0
        assert (
            "transformer_jax_compilations_total 0.0"
            in client.ask("/metrics", None, {"Authorization": "Bearer secret"})[1]
        )
        process.send_signal(signal.SIGINT)
        assert finish(process, 130) == ("", "")  # not even a warning of the character that the model lacks


@SLOW
def test_a_further_ctrl_c_ends_it_in_the_middle_of_a_request():
    with command_serving(LANGUAGE_MODEL, "--rows", 1, "--context", 32, "--queue", 10**5) as (process, client):
        asked = {"prompt": ["A"] * 500, "n": 128, "stream": True}
        with contextlib.closing(client.send("/v1/completions", asked)) as connection:
            response = connection.getresponse()
            process.send_signal(signal.SIGINT)
            wait_until(lambda: not client.is_listening())
            process.send_signal(signal.SIGINT)
            assert finish(process, 130) == ("", "")
            response.close()


@SLOW
@pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with lm-eval[api,hf]")
def test_the_harness_scores_as_it_does_through_transformers(tmp_path):
    name = "distilbert/distilgpt2"
    script = ROOT / "tests" / "golden" / "ask_harness_tasks.py"
    with command_serving(f"hf:{name}", "--dtype", "float32", "--rows", 4, "--context", 256) as (_, client):
        subprocess.run([PEER, script, name, f"{client.url}/v1/completions", tmp_path], check=True)
        assert client.metric("compilations_total") == 0
    theirs, ours = (json.loads((tmp_path / f"{model}.json").read_text()) for model in ("hf", "local-completions"))
    print(ours["scores"], theirs["scores"])

    assert ours["texts"] == theirs["texts"] and ours["are_greedy"] == theirs["are_greedy"]
    assert set(ours["are_greedy"]) == {True, False}
    assert ours["log_probs"] == pytest.approx(theirs["log_probs"], abs=1e-3)
    assert ours["scores"] == pytest.approx(theirs["scores"], rel=1e-4)
