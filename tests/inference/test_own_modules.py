"""Decoding with a user's module, against a loop over its plain call."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import transformer_jax as tj
from tests.support import random_params, set_decoding_budget, small_config, tokenizer
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.models.interface import example_inputs, initial_params
from transformer_jax.storage.saved import SavedModel

TEXTS = ["The", "A man sees the old lamp.", "Der Koch"]
WIDTH = 8


def decay(state, x):
    return jnp.tanh(0.9 * jnp.roll(state, 1, -1) + x)


def states(first, x):
    return jax.lax.scan(lambda state, x: (decay(state, x),) * 2, first, x.swapaxes(0, 1))[1].swapaxes(0, 1)


class Recurrent(nn.Module):
    config: tj.ModelConfig

    def setup(self):
        self.embed = nn.Embed(self.config.vocab_size, WIDTH)
        self.head = nn.Dense(self.config.vocab_size)

    def hidden_states(self, tokens):
        return states(jnp.zeros((len(tokens), WIDTH)), self.embed(tokens))

    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        return self.head(self.hidden_states(tokens))


class Steps:
    def step(self, tokens, cache):
        state = decay(cache["state"], self.embed(tokens[:, 0]))
        return self.head(state)[:, None], cache | {"state": state}


class CachedRecurrent(Steps, Recurrent):
    def prefill(self, tokens, lengths, steps):
        state = self.hidden_states(tokens)[jnp.arange(len(tokens)), lengths - 1]
        return self.head(state), {"state": state}


class ReadsPadding(CachedRecurrent):
    def prefill(self, tokens, lengths, steps):
        return super().prefill(tokens, jnp.full_like(lengths, tokens.shape[1]), steps)


class BansATokenAndReadsPadding(ReadsPadding):
    def setup(self):
        self.embed = nn.Embed(self.config.vocab_size, WIDTH)
        self.dense = nn.Dense(self.config.vocab_size)

    def head(self, x):
        return self.dense(x).at[..., 1].set(-1e9)


class HoldsTwentyTokens(Recurrent):
    """Its cache is a buffer of a fixed size, and JAX drops a write past its end without a word."""

    def read(self, tokens, lengths):
        return self.head(self.hidden_states(tokens)[jnp.arange(len(tokens)), lengths - 1])

    def prefill(self, tokens, lengths, steps):
        return self.read(tokens, lengths), (jnp.pad(tokens, ((0, 0), (0, 20)))[:, :20], lengths)

    def step(self, tokens, cache):
        text, lengths = cache
        text = text.at[jnp.arange(len(text)), lengths].set(tokens[:, 0])
        return self.read(text, lengths + 1)[:, None], (text, lengths + 1)


class SharesACounter(CachedRecurrent):
    def prefill(self, tokens, lengths, steps):
        logits, cache = super().prefill(tokens, lengths, steps)
        return logits, cache | {"position": jnp.int32(0)}


class CannotStep(CachedRecurrent):
    def step(self, tokens, cache):
        raise NotImplementedError("not yet")


class Translator(Recurrent):
    def summary(self, source, segment_ids):
        return (self.embed(source) * segment_ids[..., None]).sum(1)

    def __call__(self, source, target, source_segment_ids, target_segment_ids, dropout_seeds=None):
        return self.head(states(self.summary(source, source_segment_ids), self.embed(target)))


class CachedTranslator(Steps, Translator):
    def start(self, source, segment_ids, beams, steps):
        return {"state": self.summary(source, segment_ids)}


class Unchanged(tj.DecoderOnly):
    pass


class SmoothsOverTokens(tj.DecoderOnly):
    def hidden(self, *inputs, **named_inputs):
        x = super().hidden(*inputs, **named_inputs)
        return x + 0.05 * jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]


def own_model(module, kind="decoder"):
    config = small_config(kind=kind, vocab_size=tokenizer().vocab_size, decoder_layers=1, max_length=32)
    if issubclass(module, tj.DecoderOnly):
        params = random_params(config)
    else:
        inputs = example_inputs(len(config.stacks))
        shapes = jax.eval_shape(lambda: initial_params(module(config), jax.random.key(0), inputs))
        rng = np.random.default_rng(0)
        params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)
    return tj.Model(SavedModel(config, params, tokenizer(), DecodeConfig(beams=3, extra_length=4)), module=module)


def greedy(model, prompts, count):
    apply = jax.jit(model.module.apply)
    for prompt in prompts:
        ids = model.tokenizer.as_prompt(model.tokenizer.encode([prompt])[0])
        for _ in range(count):
            tokens = np.pad([ids], ((0, 0), (0, 32 - len(ids))))
            logits = apply({"params": model.params}, tokens, np.ones_like(tokens))
            ids.append(int(np.asarray(logits)[0, len(ids) - 1].argmax()))
            if ids[-1] == model.tokenizer.end_id:
                break
        yield model.tokenizer.decode([ids])[0].removeprefix(prompt)


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("module", "warning"),
    [
        (Recurrent, None),
        (CachedRecurrent, None),
        (ReadsPadding, "its logits under the cache differ"),
        slow(BansATokenAndReadsPadding, "its logits under the cache differ"),
        slow(SharesACounter, "an array of the shape ()"),
        slow(CannotStep, "raises NotImplementedError: not yet"),
        slow(Unchanged, None),
        slow(SmoothsOverTokens, "its logits under the cache differ"),
    ],
)
def test_a_module_generates_what_its_plain_call_gives(module, warning, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformer_jax"), "propagate", True)
    model = own_model(module)
    assert model.generate(TEXTS, 8, temperature=0) == list(greedy(model, TEXTS, 8))
    messages = {record.getMessage() for record in caplog.records if "without a cache" in record.getMessage()}
    assert [module.__name__ in text and warning in text for text in messages] == [True] * bool(warning)


def test_a_cache_that_goes_wrong_only_in_a_long_text_is_not_used():
    model = own_model(HoldsTwentyTokens)
    assert model.generate(TEXTS[:1], 26, temperature=0) == list(greedy(model, TEXTS[:1], 26))


@pytest.mark.slow
def test_a_translators_cache_that_goes_wrong_only_in_a_long_output_is_not_used():
    class Forgets(CachedTranslator):
        def start(self, source, segment_ids, beams, steps):
            return super().start(source, segment_ids, beams, steps) | {"steps": jnp.zeros((len(source), 1))}

        def step(self, tokens, cache):
            return super().step(tokens, {"state": cache["state"] * (cache["steps"] < 10), "steps": cache["steps"] + 1})

    found, expected = (own_model(module, "encoder-decoder") for module in (Forgets, Translator))
    assert found.translate(TEXTS[1:2], warn=False) == expected.translate(TEXTS[1:2], warn=False)


@pytest.mark.slow
def test_attention_written_from_scratch_decodes_without_a_cache_and_without_a_warning(caplog, monkeypatch):
    class Average(nn.Module):
        def __call__(self, x, ranges):
            return x.cumsum(1) / jnp.arange(1, x.shape[1] + 1)[:, None]

    def module(config):
        return tj.DecoderOnly(config, block=functools.partial(tj.Block, attention=Average))

    monkeypatch.setattr(logging.getLogger("transformer_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "transformer_jax")
    config = own_model(Unchanged).config
    params = initial_params(module(config), jax.random.key(0), example_inputs(len(config.stacks)))
    model = tj.Model(SavedModel(config, params, tokenizer()), module=module)
    assert model.generate(TEXTS, 8, temperature=0) == list(greedy(model, TEXTS, 8))
    assert {record.levelname for record in caplog.records if "without a cache" in record.getMessage()} == {"INFO"}


@pytest.mark.slow
def test_a_window_that_counts_the_caches_slots_is_noticed(caplog, monkeypatch):
    class Window(tj.MultiHeadAttention):
        def attend(self, queries, keys, values, seeds, mask=True, **visibility):
            is_near = jnp.arange(queries.shape[1])[:, None] - jnp.arange(keys.shape[1]) < 16
            return super().attend(queries, keys, values, seeds, mask=is_near[None, None] & mask, **visibility)

    def module(config):
        return tj.DecoderOnly(config, block=functools.partial(tj.Block, attention=Window))

    monkeypatch.setattr(logging.getLogger("transformer_jax"), "propagate", True)
    ours = own_model(Unchanged)
    model = tj.Model(SavedModel(ours.config, ours.params, tokenizer()), module=module)
    assert model.generate(TEXTS[:1], 26, temperature=0) == list(greedy(model, TEXTS[:1], 26))
    assert "its logits under the cache differ" in caplog.text


def test_a_sound_cache_is_used(monkeypatch):
    model = own_model(CachedRecurrent)
    expected = model.generate(TEXTS, 8, seed=1)
    monkeypatch.setattr(CachedRecurrent, "__call__", None)
    assert "".join(model.stream(TEXTS[0], 8, seed=1)) == expected[0]


@pytest.mark.parametrize("module", [Translator, slow(CachedTranslator)])
def test_a_translator_finds_what_the_public_beam_search_finds(module, monkeypatch):
    set_decoding_budget(monkeypatch, beams=6)  # two rows, so that one is refilled
    model = own_model(module, "encoder-decoder")
    pieces = model.tokenizer
    embeddings = model.params["embed"]["embedding"]
    head = model.params["head"]
    ban = np.where(np.isin(range(pieces.vocab_size), list(pieces.banned_ids)), -np.inf, 0)

    def step(tokens, state):
        state = decay(state, jnp.asarray(embeddings)[tokens])
        return state @ head["kernel"] + head["bias"] + ban, state

    @functools.partial(jax.jit, static_argnums=1)
    def search(state, limit):
        first = jnp.array([model.config.start_token])
        return tj.beam_search(step, state, first, end_id=pieces.end_id, max_length=limit, beams=3).tokens[0]

    lines = ["The man", "Der Koch", "The lamp"]
    sources = map(pieces.as_source, pieces.encode(lines))
    expected = [search(np.tile(embeddings[ids].sum(0), (1, 3, 1)), len(ids) + 4).tolist() for ids in sources]
    texts = [" ".join(pieces.decode(tokens)[0].splitlines()).strip() for tokens in expected]
    assert model.translate(lines, warn=False) == texts
