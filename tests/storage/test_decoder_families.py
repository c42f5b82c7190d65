"""Llama's relatives, against tiny random models that transformers saved (see tests/golden/makers/decoders.py)."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.golden.own_decoders import OWN_DECODERS, own_decoder
from tests.golden.own_models import logits, own_model
from transformer_jax.errors import InputError
from transformer_jax.storage import huggingface
from transformer_jax.storage.huggingface.config_json import parse
from transformer_jax.storage.huggingface.family_choice import choose_family

GOLDEN = Path(__file__).parents[1] / "golden"
NAMES = [
    "llama3",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3-moe",
    "gemma2",
    "gemma3",
    "gemma3-images",
]
QUICK = ["llama3", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
ABSENT = object()


def slow_except(*quick, among=NAMES):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in among]


@functools.cache
def golden(name):
    return huggingface.load(GOLDEN / name)


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def parsed(name, **keys):
    """The config of a golden folder with other keys."""
    config_json = {key: value for key, value in (read(GOLDEN / name, "config") | keys).items() if value is not ABSENT}
    return parse(config_json, Path("config.json"))[1]


@pytest.mark.parametrize("name", slow_except(*QUICK))
def test_logits_are_those_of_transformers(name):
    expected = np.load(GOLDEN / name / "logits.npz")
    actual = logits(golden(name), expected)[:, -expected["logits"].shape[1] :]
    np.testing.assert_allclose(actual, expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", slow_except(*QUICK))
def test_token_ids_and_decoded_text_are_those_of_transformers(name):
    tokenizer = golden(name).tokenizer
    expected = read(GOLDEN / name, "tokens")
    assert tokenizer.encode(expected["texts"]) == expected["ids"]
    assert tokenizer.decode(expected["ids"]) == expected["decoded"]
    greedy = read(GOLDEN / name, "greedy")
    start = [tokenizer.start_id] if tokenizer.prompts_need_start else []
    assert start + tokenizer.encode([greedy["prompt"]])[0] == greedy["prompt_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_greedy_text_past_the_window_is_that_of_transformers(name):
    expected = read(GOLDEN / name, "greedy")
    assert tj.load(GOLDEN / name, dtype="float32").generate([expected["prompt"]]) == [expected["text"]]


@pytest.mark.parametrize("name", slow_except("gemma3", among=NAMES[:-1]))
def test_import_then_export_returns_the_same_family_settings_and_tensors(name, tmp_path):
    huggingface.save(golden(name), tmp_path)
    for key in "model_type", "dtype":
        assert read(tmp_path, "config")[key] == read(GOLDEN / name, "config")[key]
    assert huggingface.load(tmp_path).config == golden(name).config
    before = safetensors.numpy.load_file(GOLDEN / name / "model.safetensors")
    after = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert before.keys() == after.keys()
    for key in before:
        np.testing.assert_array_equal(after[key], before[key], strict=True, err_msg=key)


@pytest.mark.slow
def test_the_text_model_of_a_multimodal_gemma_goes_out_alone(tmp_path):
    huggingface.save(golden("gemma3-images"), tmp_path)
    assert read(tmp_path, "config")["model_type"] == "gemma3_text"
    jax.tree.map(np.testing.assert_array_equal, huggingface.load(tmp_path).params, golden("gemma3-images").params)


def test_gemmas_image_token_is_text_for_a_model_that_has_no_row_for_it():
    added = {token["content"]: token["id"] for token in read(GOLDEN / "gemma3", "tokenizer")["added_tokens"]}
    saved = golden("gemma3")
    assert added["<image_soft_token>"] == saved.config.vocab_size == saved.tokenizer.vocab_size


def test_a_mistral_without_a_window_stays_a_mistral():
    config = parsed("mistral", sliding_window=None)
    assert choose_family(config).name == "Llama"
    assert choose_family(config, golden("mistral").tokenizer).name == "Mistral"


@pytest.mark.parametrize(
    ("name", "keys", "fields"),
    [
        ("mistral", {"sliding_window": None}, {"window": None}),
        ("mistral", {"sliding_window": ABSENT}, {"window": 4096, "window_pattern": "w"}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, {"window": 5, "window_pattern": "fw"}),
        ("qwen2", {"use_sliding_window": False}, {"window": None}),
        ("qwen2", {"sliding_window": None}, {"window": None}),
        ("qwen2", {"max_window_layers": ABSENT}, {"window": None}),
        ("qwen2", {"num_key_value_heads": None}, {"kv_heads": None}),
        ("qwen2", {"num_key_value_heads": ABSENT, "num_attention_heads": 64}, {"kv_heads": 32}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, {"rope_original_length": 64, "rope_factor": 4}),
        ("qwen2", {"original_max_position_embeddings": 8}, {"rope_original_length": 8}),
        ("qwen3", {"head_dim": ABSENT}, {"head_dim": 128}),
        ("mixtral", {"sliding_window": ABSENT, "rope_theta": ABSENT}, {"window": None, "rope_base": 1e6}),
        ("mixtral", {"num_experts_per_tok": 1}, {"normalize_gates": True}),
        ("qwen3-moe", {"num_local_experts": ABSENT, "num_experts": 6}, {"experts": 6}),
        ("qwen3-moe", {"head_dim": ABSENT, "norm_topk_prob": ABSENT}, {"head_dim": None, "normalize_gates": False}),
        ("qwen3-moe", {"use_sliding_window": ABSENT, "router_aux_loss_coef": 2}, {"window": None, "balancing_loss": 3}),
        ("gemma2", {"attn_logit_softcapping": None}, {"attention_soft_cap": None}),
        ("gemma2", {"final_logit_softcapping": ABSENT}, {"logit_soft_cap": 30}),
        ("gemma2", {"query_pre_attn_scalar": ABSENT}, {"attention_scale": 1 / 16}),
        ("gemma2", {"hidden_act": "gelu"}, {"activation": "gelu_tanh"}),
        ("gemma3", {"rope_parameters": ABSENT}, {"rope_base": 1e6, "window_rope_base": 1e4, "rope_scaling": "none"}),
        ("gemma3-images", {"text_config": {}}, {"window": 4096, "window_pattern": "wwwwwf", "vocab_size": 262_208}),
    ],
)
def test_null_and_absent_keys_mean_what_they_do_in_transformers(name, keys, fields):
    assert dataclasses.asdict(parsed(name, **keys)).items() >= fields.items()


SCALED_WINDOWS = {"sliding_attention": {"rope_type": "linear", "factor": 2.0}}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama3", {"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling of type 'longrope'"),
        ("llama3", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "needs low_freq_factor"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2.0, "truncate": False}}, "truncate=false in rope_sc"),
        ("qwen2", {"rope_scaling": {"type": "default", "mrope_section": [1, 3]}}, "mrope_section="),
        ("qwen2", {"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 0}}, "original_max_position"),
        ("mistral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("mistral", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "mlp_only_layers="),
        ("qwen3-moe", {"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        ("mixtral", {"num_experts_per_tok": 4}, "experts_per_token must be from 1 to experts=3"),
        ("qwen3", {"attention_bias": True}, "attention_bias=true"),
        ("qwen3", {"use_sliding_window": False}, "sliding_window is null or switched off"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, '"linear_attention" in layer_types'),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types names 1 layers"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3", {"rope_parameters": SCALED_WINDOWS}, "scaling for sliding_attention"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "must say rope_type"),
        ("gemma3-images", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping=30.0"),
        ("gemma3-images", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_what_we_lack_is_refused_by_name(name, keys, message):
    with pytest.raises(InputError, match=f"^config.json: .*{message}"):
        parsed(name, **keys)


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_DECODERS)
def test_our_models_go_out_as_the_family_that_fits_and_compute_the_same(name, tmp_path):
    saved = own_decoder(name)
    huggingface.save(saved, tmp_path)
    assert read(tmp_path, "config")["model_type"] == name.partition("-")[0]
    inputs = {"input_ids": np.arange(20)[None]}
    np.testing.assert_allclose(logits(huggingface.load(tmp_path), inputs), logits(saved, inputs), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mistral", {"qkv_bias": True}, "Qwen2 cannot have a tokenizer other than its own"),
        ("gemma2", {"attention_scale": 0.3}, "Gemma 2 cannot have attention_scale=0.3"),
        ("gemma3_text", {"attention_soft_cap": 5.0}, "Gemma 3 cannot have attention_soft_cap=5.0"),
        ("gemma3_text", {"window_rope_base": None}, "Gemma 3 cannot have window_rope_base=None"),
        ("ministral", {"window_rope_base": 10.0}, "Ministral cannot have window_rope_base=10.0"),
    ],
)
def test_an_export_that_no_family_can_express_names_the_setting(name, change, message):
    llama = own_model("llama")
    with pytest.raises(InputError, match=message):
        choose_family(dataclasses.replace(llama.config, **OWN_DECODERS[name] | change), llama.tokenizer)
