"""Import and export, against tiny random models that transformers saved (see tests/golden/make.py)."""

import dataclasses
import functools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.golden.own_models import OURS, TEXTS, logits, own_model
from transformer_jax.config import load_config
from transformer_jax.errors import InputError
from transformer_jax.kernels.activations import ACTIVATIONS
from transformer_jax.layers.norm import Norm
from transformer_jax.layers.rotary import rotary_positions
from transformer_jax.models import param_shapes
from transformer_jax.storage import huggingface
from transformer_jax.storage.huggingface.family_choice import choose_family
from transformer_jax.tokenizers import pretrained

GOLDEN = Path(__file__).parents[1] / "golden"
VARIANTS = ["gpt2", "llama-tied", "llama-long", "bert", "marian", "t5", "t5-v1.1", "flan-t5"]


@functools.cache
def golden(name):
    return huggingface.load(GOLDEN / name)


def stored(folder):
    files = folder.glob("*.safetensors")
    return {key: x.astype(np.float32) for file in files for key, x in safetensors.numpy.load_file(file).items()}


def assert_same(a, b):
    assert a.config == b.config
    jax.tree.map(np.testing.assert_array_equal, a.params, b.params)


@pytest.fixture
def edited(tmp_path):
    """A copy of a golden folder with other settings, or with its tensors passed through a function."""

    def edit(name, tensors=None, **settings):
        folder = shutil.copytree(GOLDEN / name, tmp_path / name)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
        if tensors:
            safetensors.numpy.save_file(tensors(stored(folder)), folder / "model.safetensors")
        return folder

    return edit


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_are_those_of_transformers(name):
    saved, expected = golden(name), np.load(GOLDEN / name / "logits.npz")
    shapes = functools.partial(jax.tree.map, lambda x: x.shape)
    assert shapes(saved.params) == shapes(param_shapes(saved.config))
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(saved.params))
    actual = logits(saved, expected)[:, -expected["logits"].shape[1] :]
    np.testing.assert_allclose(actual, expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_import_then_export_returns_equal_tensors(name, tmp_path):
    huggingface.save(golden(name), tmp_path)
    before, after = stored(GOLDEN / name), stored(tmp_path)
    assert before.keys() == after.keys()
    for key in before:
        np.testing.assert_array_equal(after[key], before[key], strict=True, err_msg=key)
    again = huggingface.load(tmp_path)
    assert_same(again, golden(name))
    for file in (GOLDEN / name).iterdir():
        assert file.name not in pretrained.FILES or (tmp_path / file.name).read_bytes() == file.read_bytes()
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


@pytest.mark.parametrize("name", OURS)
def test_our_models_come_back_with_the_same_weights_and_ids(name, tmp_path):
    saved = own_model(name)
    huggingface.save(saved, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == name.partition("-")[0]
    again = huggingface.load(tmp_path)
    assert_same(again, saved)
    assert again.decode == saved.decode
    ids = saved.tokenizer.encode(TEXTS)
    assert again.tokenizer.encode(TEXTS) == ids
    assert again.tokenizer.decode(ids) == TEXTS
    for role in ("vocab_size", "start_id", "end_id", "mask_id", "special_ids"):
        assert getattr(again.tokenizer, role) == getattr(saved.tokenizer, role)
    assert saved.config.kind != "decoder" or again.tokenizer.prompts_need_start


@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        ("base", "Marian"),
        ("big", "Marian"),
        ("gpt2", "GPT-2"),
        ("llama", "Llama"),
        ("lm_tiny", "Llama"),
        ("bert", "BERT"),
    ],
)
def test_recipes_have_a_family(recipe, family):
    assert choose_family(load_config(recipe).model).name == family


@pytest.mark.parametrize("name", ["gpt2", "llama"], ids=["untied", "tied"])
def test_scaled_embeddings_are_folded_into_the_weights(name, tmp_path):
    saved = dataclasses.replace(
        own_model(name), config=dataclasses.replace(own_model(name).config, scale_embeddings=True)
    )
    huggingface.save(saved, tmp_path)
    inputs = {"input_ids": saved.tokenizer.encode(TEXTS[:1])}
    np.testing.assert_allclose(logits(huggingface.load(tmp_path), inputs), logits(saved, inputs), rtol=0, atol=1e-5)


def test_marian_gets_a_last_pad_row_of_zeros_that_is_never_generated(tmp_path):
    saved = own_model("marian")
    huggingface.save(saved, tmp_path)
    pad, tensors = saved.config.vocab_size, stored(tmp_path)
    config, search, vocab = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("config", "generation_config", "vocab")
    )
    assert config["decoder_start_token_id"] == config["pad_token_id"] == vocab["<pad>"] == pad == len(vocab) - 1
    np.testing.assert_array_equal(tensors["model.shared.weight"][pad:], np.zeros((1, saved.config.width)))
    assert np.exp(tensors["final_logits_bias"][0, pad]) == 0
    assert search["suppress_tokens"] == [vocab["<unk>"], pad]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("marian", {"pre_norm": True}, "Marian cannot have pre_norm=True;"),
        ("marian", {"norm_epsilon": 1e-6, "kv_heads": 1}, "Marian cannot have kv_heads=1, norm_epsilon=1e-06;"),
        ("marian", {"tie_embeddings": False}, "Marian cannot have tie_embeddings=False;"),
        ("marian", {"head_dim": 4}, "Marian cannot have head_dim=4;"),
        ("marian", {"positions": "rope"}, "Marian cannot have positions=rope;"),
        ("marian", {"gated": True}, "T5 cannot have start_token=-1, .*, scale_embeddings=True$"),
        ("t5", {"start_token": -1}, "T5 cannot have start_token=-1;"),
        ("t5", {"head": "transform"}, "T5 cannot have head=transform;"),
        ("llama", {"window": 8, "use_bias": True}, "Llama cannot have window=8;"),
        ("llama", {"heads": 3, "use_bias": True}, "Llama cannot have 3 heads with width=16"),
        ("gpt2", {"use_bias": False}, "GPT-2 cannot have use_bias=False;"),
        ("bert", {"token_types": 0, "gated": True}, "BERT cannot have token_types=0, gated=True"),
    ],
)
def test_an_export_that_no_family_can_express_names_the_setting_and_writes_nothing(name, change, message, tmp_path):
    saved = own_model(name)
    with pytest.raises(InputError, match=message):
        huggingface.save(dataclasses.replace(saved, config=dataclasses.replace(saved.config, **change)), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("gpt2", "transformer.h.0.attn.c_proj.weight", [1, 2]),
        ("llama-tied", "model.layers.0.self_attn.o_proj.weight", [1, 3]),
    ],
)
def test_square_matrices_are_transposed_for_linear_but_not_for_conv1d(name, key, expected, edited):
    matrix = np.pad(np.float32([[1, 2], [3, 4]]), (0, 14))
    saved = huggingface.load(edited(name, lambda tensors: tensors | {key: matrix}))
    kernel = saved.params["decoder"]["layers"]["attention"]["out"]["kernel"][0]
    assert (np.eye(16)[0] @ kernel)[:2].tolist() == expected


@pytest.mark.parametrize(("name", "expected"), [("bert", 0.841345), ("gpt2", 0.841192), ("flan-t5", 0.841192)])
def test_each_family_gets_its_own_gelu(name, expected):
    assert ACTIVATIONS[golden(name).config.activation](1.0) == pytest.approx(expected, abs=1e-6)


def test_rope_turns_split_halves():
    turned = rotary_positions(np.array([[1]]), 4, golden("llama-tied").config.rope_base)(np.float32([[[[1, 0, 0, 0]]]]))
    np.testing.assert_allclose(turned.ravel(), [0.5403, 0, 0.8415, 0], atol=1e-4)


def test_the_rope_base_is_read_under_its_older_name_too(edited):
    assert golden("llama-long").config.rope_base == 500_000
    assert_same(huggingface.load(edited("llama-long", rope_parameters=None, rope_theta=500_000)), golden("llama-long"))


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("gpt2", {"layer_norm_epsilon": None}, 0.3015),
        ("gpt2", {"layer_norm_epsilon": 1e-6}, 0.7071),
        ("bert", {"layer_norm_eps": None}, 1.0),
    ],
)
def test_norm_epsilon_is_the_files_or_else_the_familys(name, settings, expected, edited):
    config = huggingface.load(edited(name, **settings)).config
    y, _ = Norm(config.norm, config.norm_epsilon).init_with_output(jax.random.key(0), np.float32([-0.001, 0.001]))
    np.testing.assert_allclose(y, [-expected, expected], atol=1e-4)


def test_t5_scales_before_a_tied_head_only():
    heads = [(golden(name).config.tie_embeddings, golden(name).config.head) for name in ("t5", "t5-v1.1", "flan-t5")]
    assert heads == [(True, "scaled"), (False, "linear"), (False, "linear")]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("t5-v1.1", {"scale_decoder_outputs": None, "tie_word_embeddings": True}),
        ("t5", {"scale_decoder_outputs": False}),
    ],
    ids=["scaled with its own head", "tied and not scaled"],
)
def test_a_t5_whose_head_is_of_neither_usual_kind_is_exported(name, settings, edited, tmp_path):
    saved = huggingface.load(edited(name, **settings))
    assert saved.config.tie_embeddings != (saved.config.head == "scaled")
    (tmp_path / "export").mkdir()
    huggingface.save(saved, tmp_path / "export")
    inputs = np.load(GOLDEN / name / "logits.npz")
    again = huggingface.load(tmp_path / "export")
    np.testing.assert_allclose(logits(again, inputs), logits(saved, inputs), rtol=0, atol=1e-5)


def older_gpt2(tensors):
    extras = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "lm_head.weight": tensors["transformer.wte.weight"]}
    return {key.removeprefix("transformer."): x for key, x in tensors.items()} | extras


def older_bert(tensors):
    extras = {"bert.pooler.dense.bias": np.ones(16), "bert.embeddings.position_ids": np.arange(32)}
    renamed = (key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for key in tensors)
    return dict(zip(renamed, tensors.values(), strict=True)) | extras


def embeddings_under_another_name(tensors):
    return {key.replace("model.shared", "lm_head"): x for key, x in tensors.items()}


@pytest.mark.parametrize(
    ("name", "tensors"), [("gpt2", older_gpt2), ("bert", older_bert), ("marian", embeddings_under_another_name)]
)
def test_older_names_buffers_and_copies_of_tied_weights_load(name, tensors, edited):
    assert_same(huggingface.load(edited(name, tensors)), golden(name))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt2", {"model_type": "mamba"}, "model_type 'mamba' is not supported"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation 'quick_gelu' is not supported"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=true is not supported"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("gpt2", {"n_head": 3}, "3 heads do not divide"),
        ("gpt2", {"n_layer": "two"}, "must be a whole number"),
        ("llama-long", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling of type 'dynamic'"),
        ("llama-long", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5}}, "'llama3' needs factor"),
        ("llama-long", {"mlp_bias": False}, "mlp_bias=False with attention_bias=True"),
        ("bert", {"position_embedding_type": "relative_key"}, 'position_embedding_type="relative_key"'),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification is not supported"),
        ("marian", {"decoder_attention_heads": 4}, "decoder_attention_heads=4 with encoder_attention_heads=2"),
        ("marian", {"share_encoder_decoder_embeddings": False}, "share_encoder_decoder_embeddings=false"),
        ("marian", {"decoder_start_token_id": 96}, "start_token must be -1 or a token below 96, not 96"),
        ("flan-t5", {"feed_forward_proj": "gated-mish"}, "activation 'mish' is not supported"),
    ],
)
def test_what_we_lack_is_refused_by_name(name, settings, message, edited):
    folder = edited(name, **settings)
    with pytest.raises(InputError, match=f"^{re.escape(str(folder / 'config.json'))}: .*{message}"):
        huggingface.load(folder)


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "message"),
    [
        ("gpt2", None, {"tie_word_embeddings": False}, "model.safetensors lacks lm_head.weight"),
        ("llama-tied", None, {"tie_word_embeddings": False}, "index.json lacks lm_head.weight"),
        ("gpt2", None, {"n_layer": 1}, "model.safetensors holds transformer.h.1.attn.c_attn.bias, "),
        ("gpt2", None, {"n_positions": 64}, "wpe.weight has the shape [32, 16], but config.json implies [64, 16]"),
        ("gpt2", None, {"vocab_size": 50}, "the tokenizer has 60 pieces, but the model only 50 rows"),
        ("gpt2", lambda t: t | {"transformer.ln_f.bias": np.ones(16, np.int8)}, {}, "ln_f.bias has the type I8"),
        ("marian", lambda t: t | {"lm_head.weight": -t["model.shared.weight"]}, {}, "lm_head.weight differs from"),
    ],
)
def test_tensors_that_do_not_fit_are_named(name, tensors, settings, message, edited):
    folder = edited(name, tensors, **settings)
    with pytest.raises(InputError, match=f"^{re.escape(str(folder))}.*{re.escape(message)}"):
        huggingface.load(folder)


@pytest.mark.parametrize("damage", ["cut short", "removed"])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [("gpt2", "config.json"), ("gpt2", "*.safetensors"), ("llama-tied", "*.index.json"), ("llama-tied", "*-00002-*")],
)
def test_a_damaged_or_missing_file_is_named(name, pattern, damage, edited):
    [path] = edited(name).glob(pattern)
    path.unlink() if damage == "removed" else path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError) as error:
        huggingface.load(path.parent)
    assert str(path.parent) in str(error.value)
    assert path.name.removesuffix(".index.json") in str(error.value)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves a local folder in place of the Hub, into the cache folder that it returns."""

    def serve(source):
        cache = tmp_path / "cache"
        cache.mkdir()

        def snapshot(name, revision, allow_patterns):
            for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
                shutil.copy(path, cache)
            return str(cache)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda _, filename, revision: shutil.copy(source / filename, cache)
        )
        return cache

    return serve


@pytest.mark.parametrize("name", ["llama-tied", "marian"])
def test_download_takes_all_that_loading_needs_and_no_code(name, hub, edited):
    source = edited(name)
    for other in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (source / other).touch()
    cache = hub(source)
    assert_same(huggingface.load(huggingface.download("some/model")), golden(name))
    assert all(path.stat().st_size for path in cache.iterdir())


def test_download_refuses_pickled_weights(hub, edited):
    source = edited("gpt2")
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    hub(source)
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        huggingface.download("some/model")


def test_download_refuses_an_unknown_architecture_before_its_weights(hub, edited):
    cache = hub(edited("gpt2", model_type="mamba"))
    with pytest.raises(InputError, match="mamba"):
        huggingface.download("some/model")
    assert [path.name for path in cache.iterdir()] == ["config.json"]


@pytest.mark.parametrize(("name", "message"), [("some/model", "cannot be reached"), ("not a name", "no such model")])
def test_download_explains_a_failure(name, message, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=f"cannot download hf:{name}: .*{message}"):
        huggingface.download(name)


def test_importing_loads_no_heavy_library():
    code = "import sys, transformer_jax.storage.huggingface; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"huggingface_hub", "tokenizers", "torch", "transformers"} & set(loaded)
