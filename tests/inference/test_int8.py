"""Models in int8, against the same models in float32."""

import functools
import json
import logging
import re

import jax
import numpy as np
import pytest
from flax import linen as nn

import transformer_jax as tj
from tests.support import FIXTURES, ROOT, assert_trees_close, random_like, small_config, tokenizer
from transformer_jax.engine import batch
from transformer_jax.engine.runners import KVCacheRunner
from transformer_jax.inference import int8
from transformer_jax.kernels.int8 import is_int8
from transformer_jax.layers.stack import Stack
from transformer_jax.models import build, param_shapes
from transformer_jax.storage import modules
from transformer_jax.storage.model_io import export_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.weights import lazy

GOLDEN = ROOT / "tests" / "golden"
RUN = FIXTURES / "format3" / "run"
SOURCES = ["The man sees the old lamp.", "A cook"]
TARGETS = ["Der Mann sieht die alte Lampe.", "Ein Koch"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def exported(folder, module=build, **fields):
    """A random model in a folder."""
    shape = {"width": 64, "ff_width": 96, "vocab_size": tokenizer().vocab_size, "encoder_layers": 1}
    config = small_config(**shape | fields)
    params = random_like(param_shapes(config, module), scale=0.2)
    name = None if module is build else modules.describe(module(config))
    export_model(SavedModel(config, params, tokenizer(), module_name=name), folder)
    return folder


def results(model):
    """The log-probability of a token, for some texts, or an encoder's vectors."""
    if model.config.kind == "encoder":
        return model.embed(SOURCES)
    return np.array([score.log_prob / score.tokens for score in model.score(SOURCES, TARGETS)])


def assert_rounded(found, expected):
    """Close, but not so close that nothing was rounded."""
    assert 1e-6 < np.abs(found - expected).max() / np.abs(expected).max() < 0.03


def weights_on_device(model):
    with model.computing() as on_device:
        leaves = jax.tree.leaves_with_path(on_device.decoding_variables, is_leaf=is_int8)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): weight for path, weight in leaves}


@pytest.mark.parametrize(
    "family",
    ["mixtral", *map(slow, ["bert", "t5", "gpt2", "llama-tied", "gemma3", "qwen3-moe", "marian", "bart"])],
)
def test_every_kind_of_model_is_close_to_float32(family):
    model = tj.load(GOLDEN / family, dtype="int8")
    assert_rounded(results(model), results(tj.load(GOLDEN / family)))
    for path, weight in weights_on_device(model).items():
        assert is_int8(weight) == path.endswith(("kernel", "tokens", "unembedding")), path


@pytest.mark.parametrize("family", ["t5", *map(slow, ["marian", "bart"])])
def test_a_translator_on_a_cpu_has_an_int8_cache_that_is_close_to_a_float_one(family, monkeypatch):
    def two_steps(runner, variables):
        cache = runner.start(variables, np.array([[5, 6, 7, 0]]), np.array([3]), 2, 4).cache
        _, cache = runner.step(variables, np.array([[8, 9]]), cache)
        return runner.step(variables, np.array([[10, 11]]), runner.follow(cache, np.array([[1, 0]])))

    with tj.load(GOLDEN / family, dtype="int8").computing() as on_device:
        runner = KVCacheRunner(on_device.module, 16, 0)
        logits, cache = jax.jit(functools.partial(two_steps, runner))(on_device.variables)
        monkeypatch.setattr(Stack, "_translator_cache_dtype", nn.nowrap(lambda _: np.float32))
        expected, _ = jax.jit(functools.partial(two_steps, runner))(on_device.variables)
    assert_rounded(np.asarray(logits), np.asarray(expected))
    assert all(layer.keys.dtype == layer.values.dtype == np.int8 for layer in (*cache.layers, *cache.memory))


def test_a_step_neither_widens_nor_copies_a_matrix(tmp_path, monkeypatch):
    model, programs = tj.load(exported(tmp_path, kind="decoder", decoder_layers=1), dtype="int8"), []
    advance = batch._advance
    monkeypatch.setattr(batch, "_advance", lambda *args: programs.append(advance.lower(*args)) or advance(*args))
    model.generate(["The man"], 4)
    vocab = model.config.vocab_size
    shapes = f"64,64|64,96|96,64|{vocab},64|64,{vocab}"
    made = set(re.findall(rf"= (\w+)\[(?:{shapes})\]\S* ([\w-]+)\(", programs[0].compile().as_text()))
    assert made == {("s8", "parameter"), ("s8", "get-tuple-element")}


@pytest.mark.slow
@pytest.mark.parametrize("has_one_byte", [False, True])
def test_only_with_one_byte_would_a_language_model_magnify_its_last_bits(tmp_path, monkeypatch, has_one_byte):
    """Those differ between two shapes of batch."""
    if has_one_byte:
        monkeypatch.setitem(int8.INPUT_BYTES, "decoder", 1)
    model = tj.load(exported(tmp_path, kind="decoder"), dtype="int8")
    tokens = np.arange(512).reshape(8, 64)
    with model.computing() as on_device:
        nudged = jax.tree.map(lambda x: x * (1 + 1e-6) if x.dtype == np.float32 else x, on_device.variables)
        logits, other = (jax.jit(model.module.apply)(variables, tokens) for variables in (on_device.variables, nudged))
    assert (np.abs(logits - other).max() > 1e-3) == has_one_byte


def test_params_are_the_stored_weights_and_are_read_only_when_asked_for():
    model = tj.load(f"{RUN}@1000", dtype="int8")
    assert all(isinstance(weight, lazy.LazyArray) for weight in jax.tree.leaves(model._params))
    assert_trees_close(model.params, tj.load(f"{RUN}@1000").params, rtol=0)

    model.params["embedding"]["tokens"] = 2 * model.params["embedding"]["tokens"]
    doubled = weights_on_device(model)["params/embedding/tokens"]
    np.testing.assert_allclose(doubled.a[:, 0], model.params["embedding"]["tokens"].mean(axis=0), atol=1e-6)


def test_an_unknown_dtype_is_refused():
    with pytest.raises(tj.InputError, match="auto, float32, bfloat16, int8, not 'int4'"):
        tj.load(RUN, dtype="int4")


class FlaxLayers(nn.Module):
    config: tj.ModelConfig

    @nn.compact
    def __call__(self, tokens, segment_ids, dropout_seeds=None):
        x = nn.Embed(self.config.vocab_size, 64)(tokens)
        return nn.Dense(self.config.vocab_size)(self.inner(nn.Dense(64, name="square")(x)))

    def inner(self, x):
        return x


class WithOurFeedForward(FlaxLayers):
    def inner(self, x):
        return tj.FeedForward(64, 96, name="ours")(x)


class FlaxFeedForward(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(64, name="down")(nn.relu(nn.Dense(64, name="up")(x)))


def test_a_module_without_our_layers_is_refused(tmp_path):
    with pytest.raises(tj.InputError, match="FlaxLayers cannot run in int8"):
        tj.load(exported(tmp_path, FlaxLayers, kind="decoder"), dtype="int8", module=FlaxLayers)


def test_a_users_module_has_our_layers_in_int8_and_names_the_others(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformer_jax"), "propagate", True)
    load = functools.partial(tj.load, exported(tmp_path, WithOurFeedForward, kind="decoder"), module=WithOurFeedForward)
    model = load(dtype="int8")
    in_int8 = {path for path, weight in weights_on_device(model).items() if is_int8(weight)}
    assert in_int8 == {"params/ours/up/kernel", "params/ours/down/kernel"}
    assert "Embed_0/embedding" in caplog.text and "square/kernel" in caplog.text
    assert_rounded(results(model), results(load()))


@pytest.mark.slow
def test_our_model_with_a_users_part_keeps_its_cache(tmp_path):
    module = functools.partial(tj.DecoderOnly, block=functools.partial(tj.Block, feed_forward=FlaxFeedForward))
    load = functools.partial(tj.load, exported(tmp_path, module, kind="decoder", scan_layers=True), module=module)
    model = load(dtype="int8")
    weights = weights_on_device(model)
    assert is_int8(weights["params/decoder/layers/1/attention/query/kernel"])
    assert not is_int8(weights["params/decoder/layers/1/feed_forward/up/kernel"])
    assert_rounded(results(model), results(load()))
    with model.computing() as on_device:
        assert isinstance(on_device.runner(None, 64), KVCacheRunner)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "fields"),
    [
        ({"fsdp": 2, "tensor": 4}, {}),
        ({"fsdp": 8}, {"kind": "decoder", "width": 36, "heads": 2}),  # which pads the weights
        ({"data": 2, "expert": 2, "tensor": 2}, {"kind": "decoder", "experts": 4, "gated": True}),
    ],
)
def test_a_mesh_holds_parts_of_the_integers(tmp_path, mesh, fields):
    model = tj.load(exported(tmp_path, **fields), dtype="int8", mesh=mesh)
    assert_rounded(results(model), results(tj.load(tmp_path)))
    for path, weight in weights_on_device(model).items():
        if path.endswith("kernel"):
            [values] = jax.tree.leaves(weight.values)
            assert values.dtype == np.int8 and not values.sharding.is_fully_replicated
    if model.config.kind == "decoder":
        assert model.generate(SOURCES, 2, temperature=0) == tj.load(tmp_path).generate(SOURCES, 2, temperature=0)


@pytest.mark.slow
def test_a_lora_run_and_an_ensemble(monkeypatch):
    monkeypatch.chdir(RUN.parent)
    for name, options in ("lora", {"base": "run"}), (["run", "run@1000"], {}):
        model, in_float32 = (tj.load(name, dtype=dtype, **options) for dtype in ("int8", "float32"))
        assert_rounded(results(model), results(in_float32))
        assert model.translate(SOURCES, max_tokens=3) == in_float32.translate(SOURCES, max_tokens=3)


@pytest.mark.slow
def test_attention_masks_and_classes():
    def all_of(dtype):
        classifier = tj.load(GOLDEN / "encoders" / "bert-classifier", dtype=dtype)
        [[candidates]] = tj.load(GOLDEN / "bert", dtype=dtype).fill_masks(["The [MASK]"], 3)
        return (
            tj.load(GOLDEN / "gpt2", dtype=dtype).attention(SOURCES[0])["decoder"].weights,
            np.log([candidate.probability for candidate in candidates]),
            np.array(list(classifier.classify(SOURCES)[0].values())),
        )

    for found, expected in zip(all_of("int8"), all_of("float32"), strict=True):
        assert_rounded(found, expected)


@pytest.mark.slow
def test_evaluate_takes_the_option(command, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(SOURCES * 5))

    def perplexity(dtype):
        status, out, _ = command("evaluate", GOLDEN / "gpt2", tmp_path / "text.txt", "--dtype", dtype, "--json")
        assert status == 0
        return np.array(json.loads(out)["perplexity"])

    assert_rounded(perplexity("int8"), perplexity("float32"))
