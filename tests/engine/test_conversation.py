"""A conversation's engine gives the tokens of the ordinary one, and reads and compiles little."""

import jax
import numpy as np
import pytest

from tests.support import random_params, small_config
from transformer_jax.decoding.constraints import Constraints
from transformer_jax.decoding.sampling import Sampler, Sampling
from transformer_jax.engine import Request, batch, conversation, prefix_cache
from transformer_jax.engine.strategies import SamplingStrategy
from transformer_jax.inference.device_model import DeviceModel
from transformer_jax.models import build
from transformer_jax.parallel.mesh import make_mesh

END = 0
SLOW = pytest.mark.slow


@pytest.fixture
def tokens_read(monkeypatch):
    """The number of tokens in each chunk that is read. Chunks and caches are made small."""
    counts = []
    extend = prefix_cache._extend

    def counting(*arguments):
        counts.append(int(arguments[-1]))
        return extend(*arguments)

    counting.compiled = extend
    monkeypatch.setattr(prefix_cache, "_extend", counting)
    monkeypatch.setattr(prefix_cache, "SHORT_CHUNK", 4)
    monkeypatch.setattr(conversation, "FEWEST_SLOTS", 32)
    return counts


def device_model(mesh=None, **fields):
    config = small_config(kind="decoder", **{"positions": "rope", "decoder_layers": 1} | fields)
    mesh = make_mesh(**mesh) if mesh else make_mesh(devices=jax.devices()[:1])
    with jax.set_mesh(mesh):
        return DeviceModel(build(config), random_params(config), config, mesh)


def strategy(constraints=None):
    return SamplingStrategy(Sampler(END, banned_ids=frozenset({END}), vocab_size=20, constraints=constraints))


def reply(engine, tokens, max_tokens=4):
    engine.submit(Request(tokens, max_tokens, Sampling(temperature=1.0), seed=len(tokens)))
    [update] = engine.run()
    return update


def test_a_turn_reads_only_what_is_new_and_compiles_nothing(tokens_read):
    model = device_model()
    text = [1, 2, 3, 4, 5, 6]
    text += reply(model.new_conversation_engine(strategy(), 32), text).tokens
    programs = prefix_cache._extend.compiled, conversation._start_from, batch._advance
    compiled = [program._cache_size() for program in programs]

    text += [7, 8, 9]
    second = reply(model.new_conversation_engine(strategy(), 32), text, max_tokens=7)
    assert tokens_read == [4, 2, 3]
    assert [program._cache_size() for program in programs] == compiled

    whole = np.array([text + second.tokens])
    logits = jax.jit(model.module.apply)(model.variables, whole)[0, len(text) - 1 : -1]
    expected = jax.nn.log_softmax(logits[:, 1:])  # without the banned end token
    np.testing.assert_allclose(second.log_probs, np.asarray(expected)[range(7), np.array(second.tokens) - 1], atol=1e-4)


@SLOW
@pytest.mark.parametrize(
    ("fields", "constraints"),
    [
        ({"positions": "learned"}, Constraints(repetition_penalty=1.5, no_repeat_ngram_size=2)),
        ({"window": 5}, None),
        ({"window": 40, "window_pattern": "wf", "decoder_layers": 2}, None),
        ({"window": 5, "window_pattern": "wf", "decoder_layers": 2, "mesh": {"data": 4, "tensor": 2}}, None),
    ],
    ids=str,
)
def test_any_edit_of_the_text_gives_the_tokens_of_a_fresh_start(fields, constraints, tokens_read):
    model = device_model(**fields)
    chosen = strategy(constraints)
    rng = np.random.default_rng(0)
    text = []
    for dropped, added in [(0, 9), (0, 3), (1, 1), (3, 6), (0, 14), (4, 0), (2, 5), (9, 2), (30, 1), (0, 30), (99, 1)]:
        text = text[: max(len(text) - dropped, 0)] + rng.integers(1, 20, added).tolist()
        found = reply(model.new_conversation_engine(chosen, 64), text)
        expected = reply(model.new_engine(chosen, None, 64), text)
        assert (found.tokens, found.finish_reason) == (expected.tokens, expected.finish_reason)
        np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-4)
        text += found.tokens


@SLOW
def test_windowed_layers_go_on_from_the_prompt_when_the_reply_is_rewritten(tokens_read):
    model = device_model(window=5)
    prompt = list(range(1, 13))
    first = reply(model.new_conversation_engine(strategy(), 32), prompt)
    tokens_read.clear()
    reply(model.new_conversation_engine(strategy(), 32), [*prompt, first.tokens[0], 0, 3])
    assert tokens_read == [3]


@SLOW
def test_a_long_text_is_read_in_long_chunks(tokens_read, monkeypatch):
    monkeypatch.setattr(prefix_cache, "LONG_CHUNK", 8)
    model = device_model()
    text = [1, 2, 3] * 15
    assert reply(model.new_conversation_engine(strategy(), 64), text).tokens == (
        reply(model.new_engine(strategy(), None, 64), text).tokens
    )
    assert tokens_read == [8] * 5 + [4, 1]
