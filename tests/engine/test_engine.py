"""The engine's promises to any client, on a tiny Transformer of each kind."""

import collections
import contextlib
import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import random_params, set_decoding_budget, small_config
from transformer_jax.decoding.beam import BeamSearch
from transformer_jax.decoding.sampling import Sampler, Sampling
from transformer_jax.engine import Engine, ModelSizes, Request, planning
from transformer_jax.engine.planning import BatchShape, Plan, Planner
from transformer_jax.engine.runners import KVCacheRunner, UncachedRunner
from transformer_jax.engine.strategies import BeamStrategy, SamplingStrategy
from transformer_jax.errors import InputError
from transformer_jax.models import build
from transformer_jax.parallel.mesh import make_mesh

END = 0
POISON = 11  # a token that no output holds, and whose embedding is NaN
VOCAB = 12
MAX_LENGTH = 20
SIZES = ModelSizes(layers=1, width=16, ff_width=24, kv_width=16, vocab_size=VOCAB)
STRATEGIES = {
    "sampling": SamplingStrategy(Sampler(END, banned_ids=frozenset({POISON}), vocab_size=VOCAB)),
    "beams": BeamStrategy(BeamSearch(END, beams=3, alpha=0.6, banned_ids=frozenset({POISON}))),
}
USUAL = [("prompt", "sampling"), ("source", "beams")]
CROSSED = [pytest.param(pair, marks=pytest.mark.slow) for pair in [("prompt", "beams"), ("source", "sampling")]]


@functools.cache
def model(start):
    kind = "decoder" if start == "prompt" else "encoder-decoder"
    shape = {"encoder_layers": 1, "decoder_layers": 1, "vocab_size": VOCAB, "max_length": MAX_LENGTH}
    config = small_config(kind=kind, positions="rope", tie_embeddings=False, **shape)
    params = random_params(config)
    params["embedding"]["tokens"][POISON] = np.nan
    return build(config), {"params": params}


def new_engine(start, strategy, runner_type=KVCacheRunner):
    module, variables = model(start)
    runner = runner_type(module, MAX_LENGTH, None if start == "prompt" else module.config.start_token)
    return Engine(runner, variables, STRATEGIES[strategy], SIZES, make_mesh(devices=jax.devices()[:1]))


@contextlib.contextmanager
def two_rows():
    """Every batch has one shape, as a server's would, so that little is compiled."""
    shape = BatchShape(rows=2, refill_rows=1, input_length=8, steps=12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", lambda _, requests, fit_every_output: Plan(list(requests), [shape]))
        patch.setattr(Planner, "shape_for_arrivals", lambda *_: shape)
        yield


def alone(setup, request, runner_type=KVCacheRunner):
    engine = new_engine(*setup, runner_type)
    engine.submit(request._replace(stream=False))
    [update] = engine.run()
    return update


def by_request(updates):
    found = collections.defaultdict(list)
    for update in updates:
        found[update.request_id].append(update)
    return found


def tokens_of(updates):
    return [token for update in updates for token in update.tokens]


REQUESTS = st.builds(
    Request,
    tokens=st.lists(st.integers(1, POISON), min_size=1, max_size=8),
    max_tokens=st.integers(1, 12),
    sampling=st.builds(Sampling, st.sampled_from([0, 1, 3]), st.sampled_from([0, 3]), st.sampled_from([1, 0.7])),
    seed=st.integers(0, 2**64 - 1),
    stream=st.booleans(),
    forced=st.just(()),
    start_token=st.none(),
    top_tokens=st.none(),
    scores_prompt=st.just(False),
)
ACTIONS = st.one_of(
    st.tuples(st.just("submit"), REQUESTS),
    st.tuples(st.just("submit"), REQUESTS),
    st.tuples(st.just("cancel"), st.integers(0, 5)),
    st.tuples(st.just("step"), st.sampled_from([1, 2, 5, None])),
)


def assert_each_gets_its_own_text(setup, actions):
    engine = new_engine(*setup)
    requests = {}
    cancelled = set()
    updates = []
    for action, argument in actions:
        if action == "submit":
            requests[engine.submit(argument)] = argument
        elif action == "step":
            updates += engine.step(argument)
        else:
            engine.cancel(argument)
            ended = {update.request_id for update in updates if update.finish_reason}
            cancelled |= {argument} & (set(requests) - ended)
    found = by_request([*updates, *engine.run()])

    assert found.keys() == requests.keys()
    for request_id, request in requests.items():
        expected = alone(setup, request)
        tokens = tokens_of(found[request_id])
        *earlier, last = (update.finish_reason for update in found[request_id])
        assert not any(earlier)
        if request_id in cancelled:
            assert last == "cancelled" and tokens == expected.tokens[: len(tokens)]
        else:
            assert (tokens, last) == (expected.tokens, expected.finish_reason)
            assert (last == "numerical_failure") == (POISON in request.tokens)


@pytest.mark.parametrize("setup", USUAL + CROSSED, ids="-".join)
@given(st.lists(ACTIONS, min_size=8, max_size=24))
def test_any_interleaving_gives_each_request_the_text_that_it_gets_alone(setup, actions):
    with two_rows():
        assert_each_gets_its_own_text(setup, actions)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [*USUAL, ("source", "sampling")], ids="-".join)
@given(st.lists(ACTIONS, min_size=8, max_size=24))
def test_any_interleaving_is_right_in_batches_that_grow_and_shrink(setup, actions):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "usual_steps", lambda *_: 5)
        set_decoding_budget(patch, beams=6, refill_groups=2, compilation_cost=0)
        assert_each_gets_its_own_text(setup, actions)


@pytest.mark.parametrize("setup", USUAL, ids="-".join)
def test_a_failure_spares_the_requests_that_take_over_its_row(setup):
    healthy = [("submit", Request([1 + n, 2], 6, seed=n)) for n in range(6)]
    with two_rows():
        assert_each_gets_its_own_text(setup, [("submit", Request([3, POISON], 6)), *healthy])


def test_a_sampled_tokens_log_probability_is_the_models():
    module, variables = model("prompt")
    prompt = [4, 2, 7]
    with two_rows():
        update = alone(USUAL[0], Request(prompt, 8, Sampling(temperature=3, top_k=5), seed=1))
    logits = jax.jit(module.apply)(variables, np.array([prompt + update.tokens]))[0, len(prompt) - 1 : -1, :POISON]
    expected = np.asarray(jax.nn.log_softmax(logits))[range(len(update.tokens)), update.tokens]
    np.testing.assert_allclose(update.log_probs, expected, atol=1e-5)


def test_a_hypothesis_scores_its_log_probability_over_the_length_penalty():
    module, variables = model("source")
    with two_rows():
        update = alone(USUAL[1], Request([4, 2, 7], 8))
    target = np.array([[module.config.start_token, *update.tokens[:-1]]])
    logits = jax.jit(module.apply)(variables, np.array([[4, 2, 7]]), target)[0, :, :POISON]
    log_prob = np.asarray(jax.nn.log_softmax(logits))[range(len(update.tokens)), update.tokens].sum()
    assert update.score == pytest.approx(log_prob / ((5 + len(update.tokens)) / 6) ** 0.6, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["prompt", "source"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_either_strategy_goes_on_from_either_start_as_it_does_without_a_cache(start, strategy):
    with two_rows():
        for seed in range(6):
            request = Request([1 + seed] * seed + [3], 12, Sampling(temperature=2), seed)
            cached = alone((start, strategy), request)
            uncached = alone((start, strategy), request, UncachedRunner)
            assert (cached.tokens, cached.finish_reason) == (uncached.tokens, uncached.finish_reason)
            assert (cached.tokens[-1] == END) == (cached.finish_reason == "end_token")


@pytest.mark.slow
@pytest.mark.parametrize("window", [3, 8])  # shorter than the steps that the batch shrinks to, and longer
def test_windowed_layers_keep_their_keys_through_refills_and_a_shorter_shape(window, monkeypatch):
    shape = {"encoder_layers": 1, "vocab_size": VOCAB, "max_length": MAX_LENGTH}
    config = small_config(positions="rope", window=window, window_pattern="wf", **shape)
    shapes = [BatchShape(2, 1, input_length=8, steps=12), BatchShape(3, 1, input_length=4, steps=7)]
    requests = [Request([1 + n] * length, max_tokens=length + 3) for n, length in enumerate([8, 7, 5, 4, 4, 3, 2, 1])]
    search = BeamStrategy(BeamSearch(END, beams=3, alpha=0.6, min_length=12))

    def decode(runner_type, shapes):
        monkeypatch.setattr(Planner, "plan", lambda _, requests, fit_every_output: Plan(list(requests), list(shapes)))
        runner = runner_type(build(config), MAX_LENGTH, config.start_token)
        engine = Engine(runner, {"params": random_params(config)}, search, SIZES, make_mesh(devices=jax.devices()[:1]))
        for request in requests:
            engine.submit(request)
        return sorted(engine.run(), key=lambda update: update.request_id)

    for cached, uncached in zip(decode(KVCacheRunner, shapes), decode(UncachedRunner, shapes[:1]), strict=True):
        assert cached.tokens == uncached.tokens
        assert cached.score == pytest.approx(uncached.score, abs=1e-4)


def long_request():
    """One that runs to its limit."""
    requests = (Request([5], 12, Sampling(temperature=3), seed, stream=True) for seed in range(100))
    return next(request for request in requests if alone(USUAL[0], request).finish_reason == "length_limit")


def test_a_late_request_starts_while_an_earlier_one_runs():
    engine = new_engine(*USUAL[0])
    first = engine.submit(long_request())
    engine.step(1)
    late = engine.submit(Request([6], 1))
    assert [update.request_id for update in engine.run(max_steps=1) if update.finish_reason] == [late, first]


def test_a_cancelled_request_frees_its_row_at_once():
    with two_rows():
        engine = new_engine(*USUAL[0])
        ids = [engine.submit(long_request()) for _ in range(3)]
        assert [update.request_id for update in engine.step(1)] == ids[:2]
        engine.cancel(ids[0])
        reasons = {update.request_id: update.finish_reason for update in engine.step(1)}
    assert reasons == {ids[0]: "cancelled", ids[1]: None, ids[2]: None}


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request([], 4), "at least one token"),
        (Request([1] * MAX_LENGTH, 4), "room for one more"),
        (Request([1], 0), "asks for 0"),
        (Request([VOCAB], 4), "from 0 to 11"),
        (Request([1], 4, Sampling(top_p=0)), "top_p must be"),
        (Request([1], 4, seed=-1), "seed must be"),
    ],
)
def test_a_bad_request_is_refused_when_it_is_submitted(request_, cause):
    engine = new_engine(*USUAL[0])
    with pytest.raises(InputError, match=cause):
        engine.submit(request_)
    assert engine.is_idle and engine.step() == []


@pytest.mark.slow
def test_outputs_that_run_on_do_not_keep_the_batch_in_its_long_shape(monkeypatch):
    """No output ever ends here, and the rows are out of step, so one is always too old for the short shape."""
    module, variables = model("source")
    strategy = BeamStrategy(BeamSearch(END, beams=1, alpha=0.6, banned_ids=frozenset({END, POISON})))
    shapes = [BatchShape(4, 1, 16, 20), BatchShape(4, 1, 4, 3)]
    batches = []

    def plan(_, requests, fit_every_output):
        batches.append(len(requests))
        return Plan(list(requests), shapes[:1] if fit_every_output else shapes)

    monkeypatch.setattr(Planner, "plan", plan)
    engine = Engine(
        KVCacheRunner(module, MAX_LENGTH, 1), variables, strategy, SIZES, make_mesh(devices=jax.devices()[:1])
    )
    limits = {engine.submit(Request([2] * (16 if n < 4 else 3), 8 + 3 * (n % 4))): 8 + 3 * (n % 4) for n in range(24)}
    assert {update.request_id: len(update.tokens) for update in engine.run()} == limits
    assert batches[0] == 24 and batches[1] > 16
