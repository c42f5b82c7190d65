"""The engine with fixed shapes gives what the planning engine gives, and compiles nothing once it is warm."""

import collections
import functools

import jax
import numpy as np
import pytest

from tests.support import compilations, random_params, small_config
from transformer_jax.decoding.beam import BeamSearch
from transformer_jax.decoding.sampling import Sampler, Sampling
from transformer_jax.engine import Engine, ModelSizes, Request, prefix_cache
from transformer_jax.engine.fixed import FixedEngine, scheduler, shapes
from transformer_jax.engine.fixed.shapes import Shape, Shapes
from transformer_jax.engine.runners import KVCacheRunner
from transformer_jax.engine.strategies import BeamStrategy, SamplingStrategy
from transformer_jax.errors import InputError
from transformer_jax.inference.weights import on_mesh
from transformer_jax.models import build
from transformer_jax.parallel.mesh import make_mesh

SLOW = pytest.mark.slow
END = 0
POISON = 39  # a token that no output holds, and whose embedding is NaN
VOCAB = 40
CONTEXT = 28
SIZES = ModelSizes(layers=1, width=16, ff_width=24, kv_width=16, vocab_size=VOCAB)
SAMPLING = SamplingStrategy(Sampler(END, banned_ids=frozenset({POISON}), vocab_size=VOCAB))
BEAMS = BeamStrategy(BeamSearch(END, beams=3, alpha=0.6, banned_ids=frozenset({POISON})))
WINDOWS = {"window": 10, "window_pattern": "wf", "decoder_layers": 2}  # longer than one length, shorter than the rest
SETUPS = {
    "prompts": (SAMPLING, {"kind": "decoder"}, {}),
    "windows": (SAMPLING, {"kind": "decoder", **WINDOWS}, {}),
    "learned positions": (SAMPLING, {"kind": "decoder", "positions": "learned"}, {}),
    "beams": (BEAMS, {"positions": "relative"}, {}),
    "sampled sources": (SAMPLING, {}, {}),
    "prompts on a mesh": (SAMPLING, {"kind": "decoder"}, {"data": 2, "tensor": 2}),
    "beams on a mesh": (BEAMS, {}, {"data": 1, "fsdp": 2, "tensor": 2}),
}


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    """Lengths of 8, 16 and 28, chunks of 4, and a batch that soon shrinks."""
    monkeypatch.setattr(shapes, "SHORTEST_FOR_PROMPTS", 8)
    monkeypatch.setattr(shapes, "SHORTEST_FOR_SOURCES", 8)
    monkeypatch.setattr(prefix_cache, "SHORT_CHUNK", 4)
    monkeypatch.setattr(scheduler, "STEPS_BEFORE_SHRINKING", 2)


@functools.cache
def model(setup):
    shape = {"encoder_layers": 1, "decoder_layers": 1, "vocab_size": VOCAB, "max_length": CONTEXT, "positions": "rope"}
    config = small_config(tie_embeddings=False, **shape | SETUPS[setup][1])
    params = random_params(config)
    params["embedding"]["tokens"][POISON] = np.nan
    return build(config), params


def new_engine(setup, rows=None):
    """With `rows` a fixed one, on the setup's mesh. Without, a planning one on one device."""
    strategy, _, axes = SETUPS[setup]
    module, params = model(setup)
    mesh = make_mesh(**axes, devices=jax.devices()[:4]) if axes and rows else make_mesh(devices=jax.devices()[:1])
    runner = KVCacheRunner(module, CONTEXT, None if module.config.kind == "decoder" else module.config.start_token)
    arguments = runner, on_mesh(params, mesh), strategy, SIZES, mesh
    return FixedEngine(*arguments, rows) if rows else Engine(*arguments)


def random_requests(count):
    rng = np.random.default_rng(0)
    return [
        Request(
            tokens=rng.integers(1, POISON, rng.choice([1, 3, 4, 7, 8, 9, 20, CONTEXT - 1])).tolist(),
            max_tokens=int(rng.choice([1, 3, 9, CONTEXT])),
            sampling=Sampling(temperature=float(rng.choice([0, 1]))),
            seed=seed,
            stream=bool(seed % 2),
        )
        for seed in range(count)
    ]


def outcomes(updates):
    """By request, its tokens and why it ended."""
    tokens = collections.defaultdict(list)
    reasons = {}
    for update in updates:
        assert update.request_id not in reasons
        tokens[update.request_id] += update.tokens
        if update.finish_reason:
            reasons[update.request_id] = update.finish_reason
    return {id_: (tokens[id_], reason) for id_, reason in reasons.items()}


def test_the_shapes_are_few_and_the_least_that_fits_is_taken(monkeypatch):
    monkeypatch.undo()
    ladder = Shapes(rows=16, context=2048, reads_source=False, row_shards=1)
    assert ladder.all == [(1, 512), (1, 2048), (4, 512), (4, 2048), (16, 256), (16, 512), (16, 1024), (16, 2048)]
    assert ladder.smallest(2, 513) == Shape(4, 2048)
    assert ladder.smallest(5, 3000) == Shape(16, 2048)
    assert Shapes(rows=5, context=20, reads_source=True, row_shards=4).all == [(4, 20), (8, 20)]


@SLOW
@pytest.mark.parametrize("setup", SETUPS)
def test_requests_that_come_and_go_get_their_own_texts_and_compile_nothing(setup):
    requests = random_requests(60)
    requests[7] = requests[7]._replace(tokens=[1, POISON, 2])
    planning = new_engine(setup)
    for request in requests:
        planning.submit(request)
    expected = outcomes(planning.run())

    engine = new_engine(setup, rows=4)
    engine.warm_up()
    rng = np.random.default_rng(1)
    updates = []
    sizes = set()
    with compilations() as compiled:
        for request in requests:
            if (request_id := engine.submit(request)) % 9 == 8:
                engine.cancel(request_id - 2)
            for _ in range(rng.choice([0, 0, 1, 3, 12])):
                updates += engine.step(int(rng.choice([1, 2, 99])))
                sizes.add(engine._batch and engine._batch.size)
        updates += engine.run()
    assert compiled == []
    assert len(sizes - {None}) >= len(engine.shapes.all) - 1

    found = outcomes(updates)
    assert found.keys() == expected.keys() and found[7][1] == "numerical_failure"
    for request_id, (tokens, reason) in found.items():
        if reason == "cancelled":
            assert request_id % 9 == 6 and tokens == expected[request_id][0][: len(tokens)]
        else:
            assert (tokens, reason) == expected[request_id]


@SLOW
def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    engine = new_engine("prompts", rows=4)
    streaming = engine.submit(Request([1], 20, Sampling(0), stream=True))
    engine.step(1)
    long = engine.submit(Request([2] * 24, 2, stream=True))
    short = engine.submit(Request([3], 1))
    steps = [{update.request_id for update in engine.step(99)} for _ in range(6)]
    assert steps == [{streaming, short}, *[{streaming}] * 4, {streaming, long}]


@SLOW
def test_scores_of_a_prompt_and_of_new_tokens_are_those_of_one_plain_pass():
    module, params = model("prompts")
    prompt = list(range(1, 10))
    engine = new_engine("prompts", rows=4)
    engine.submit(Request([5], 9))
    asking = engine.submit(Request(prompt, 5, seed=1, top_tokens=3, scores_prompt=True))
    updates = [update for update in engine.run() if update.request_id == asking]
    scored = [token for update in updates for token in (*update.scored_prompt, *update.scored)]
    text = prompt + outcomes(updates)[asking][0]
    assert [token.token for token in scored] == text[1:]

    logits = np.array(module.apply({"params": params}, np.array([text]))[0])
    logits[len(prompt) - 1 :, POISON] = -np.inf  # it cannot be drawn
    for token, log_probs in zip(scored, np.asarray(jax.nn.log_softmax(logits)), strict=False):
        assert token.log_prob == pytest.approx(log_probs[token.token], abs=1e-4)
        assert list(token.top) == np.argsort(-log_probs)[:3].tolist()
        assert list(token.top.values()) == pytest.approx(log_probs[list(token.top)], abs=1e-4)


@pytest.mark.parametrize(
    ("setup", "rows", "fields"),
    [
        ("prompts", None, {"top_tokens": 1}),
        ("prompts", 4, {"top_tokens": 21}),
        ("prompts", 4, {"start_token": 1}),
        ("beams", 4, {"scores_prompt": True}),
    ],
)
def test_a_request_for_what_an_engine_cannot_do_is_refused(setup, rows, fields):
    with pytest.raises(InputError):
        new_engine(setup, rows).submit(Request([1], 1, **fields))
