"""BART, mBART, M2M-100, NLLB and mT5, against tiny random models that transformers saved and ran."""

import dataclasses
import functools
import json
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.golden.own_models import logits
from transformer_jax.data.corpus import Example
from transformer_jax.errors import InputError
from transformer_jax.storage import huggingface
from transformer_jax.tasks import task_for

GOLDEN = Path(__file__).parents[1] / "golden"
NAMES = ["bart", "mbart", "mbart-50", "m2m-100", "nllb", "mt5"]
EXTRA_LENGTH = 4  # as in the maker


@functools.cache
def golden(name):
    return huggingface.load(GOLDEN / name)


def expected(name):
    """The languages, as keyword arguments, and what transformers made of each pair."""
    languages = json.loads((GOLDEN / name / "translations.json").read_text())
    return languages, languages.pop("pairs")


def edited(name, tmp_path, file="config.json", **settings):
    folder = shutil.copytree(GOLDEN / name, tmp_path / name)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return folder


def tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    "name", [name if name in ("bart", "nllb") else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_logits_are_those_of_transformers(name):
    recorded = np.load(GOLDEN / name / "logits.npz")
    np.testing.assert_allclose(logits(golden(name), recorded), recorded["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_training_and_inference_frame_a_pair_as_transformers_does(name):
    saved = golden(name)
    languages, pairs = expected(name)
    task = task_for(saved.config, saved.tokenizer).in_direction(**languages)
    for pair in pairs:
        [prompt] = task.prompts([pair["source"]], str)
        [encoded] = task.encode([Example((pair["source"], pair["target"]), "here", 1)])
        assert prompt.tokens == encoded.context == pair["input_ids"]
        assert prompt.start_token == pair["greedy_ids"][0]
        # transformers also has mBART predict the language after the end token, which no translation reaches.
        assert encoded.target == (pair["labels"][:-1] if name == "mbart" else pair["labels"])
        assert saved.tokenizer.decode([pair["greedy_ids"]]) == [pair["greedy"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_greedy_text_and_perplexity_are_those_of_transformers(name, tmp_path):
    languages, pairs = expected(name)
    model = tj.load(GOLDEN / name, dtype="float32")
    model.decode = dataclasses.replace(model.decode, beams=1, extra_length=EXTRA_LENGTH)
    translations = model.translate([pair["source"] for pair in pairs], **languages)
    assert translations == [pair["greedy"].strip() for pair in pairs]

    (tmp_path / "pairs.tsv").write_text("".join(f"{pair['source']}\t{pair['target']}\n" for pair in pairs))
    log_probs = np.concatenate([pair["log_probs"][: -1 if name == "mbart" else None] for pair in pairs])
    scores = model.evaluate(tmp_path / "pairs.tsv", header=False, **languages)
    assert scores["perplexity"] == pytest.approx(np.exp(-log_probs.mean()), rel=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_has_the_same_family_tensors_and_tokenizer(name, tmp_path):
    saved = golden(name)
    huggingface.save(saved, tmp_path)
    jax.tree.map(np.testing.assert_array_equal, tensors(tmp_path), tensors(GOLDEN / name))
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (GOLDEN / name, tmp_path))
    for key in "model_type", "architectures", "pad_token_id", "eos_token_id":
        assert after[key] == before[key]
    again = huggingface.load(tmp_path)
    assert (again.config, again.decode) == (saved.config, saved.decode)
    assert again.tokenizer.languages == saved.tokenizer.languages


def test_a_bart_without_its_head_has_no_output_bias(tmp_path):
    folder = edited("bart", tmp_path, architectures=["BartModel"])
    bare = {name.removeprefix("model."): x for name, x in tensors(folder).items() if name != "final_logits_bias"}
    safetensors.numpy.save_file(bare, folder / "model.safetensors")
    params = huggingface.load(folder).params
    jax.tree.map(np.testing.assert_array_equal, params, golden("bart").params | {"head": {"bias": np.zeros(96)}})


def test_a_bart_may_lack_the_row_of_its_mask_token(tmp_path):
    mask = golden("bart").tokenizer.vocab_size - 1
    folder = edited("bart", tmp_path, vocab_size=mask)
    assert golden("bart").tokenizer.pieces([mask]) == ["<mask>"]
    cut = tensors(folder)
    cut["model.shared.weight"] = cut["model.shared.weight"][:mask]
    cut["final_logits_bias"] = cut["final_logits_bias"][:, :mask]
    safetensors.numpy.save_file(cut, folder / "model.safetensors")
    saved = huggingface.load(folder)
    for tokenizer in saved.tokenizer, saved.tokenizer.for_new_run():
        assert max(tokenizer.special_ids) < tokenizer.vocab_size == mask
        assert max(tokenizer.encode(["a <mask>"])[0]) < mask


def test_a_summarisers_settings_are_applied_and_exported(tmp_path, caplog):
    settings = {
        "length_penalty": 2.0,
        "min_length": 9,
        "max_length": 22,
        "no_repeat_ngram_size": 3,
        "early_stopping": True,
    }
    with caplog.at_level(logging.WARNING):
        saved = huggingface.load(edited("bart", tmp_path, **settings))
    assert not caplog.messages
    ours = {"length_penalty": 2.0, "min_tokens": 8, "max_tokens": 21, "no_repeat_ngram_size": 3, "early_stopping": True}
    assert saved.decode == dataclasses.replace(golden("bart").decode, extra_length=saved.config.max_length, **ours)
    assert saved.decode.split_sentences is False
    huggingface.save(saved, tmp_path)
    assert settings.items() <= json.loads((tmp_path / "generation_config.json").read_text()).items()
    assert huggingface.load(tmp_path).decode == saved.decode


def test_an_export_keeps_the_papers_search_beside_constraints(tmp_path):
    saved = huggingface.load(edited("bart", tmp_path, length_penalty=2.0, min_length=9, max_length=22))
    decode = dataclasses.replace(
        saved.decode, length_penalty=None, min_tokens=1, max_tokens=None, no_repeat_ngram_size=2
    )
    huggingface.save(dataclasses.replace(saved, decode=decode), tmp_path)
    settings = json.loads((tmp_path / "generation_config.json").read_text())
    assert (settings["no_repeat_ngram_size"], settings["max_length"]) == (2, saved.config.max_length)
    assert not settings.keys() & {"length_penalty", "min_length"}
    assert huggingface.load(tmp_path).decode == decode


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bart", {"tie_word_embeddings": False}, "tie_word_embeddings=false"),
        ("bart", {"architectures": ["BartForSequenceClassification"]}, "BartForSequenceClassification"),
        ("mbart", {"decoder_ffn_dim": 20}, "decoder_ffn_dim=20"),
        ("mbart", {"decoder_attention_heads": 4}, "decoder_attention_heads=4"),
        ("mbart-50", {"tokenizer_class": "BarthezTokenizer"}, "needs tokenizer.json"),
        ("nllb", {"tie_word_embeddings": False}, "tie_word_embeddings=false"),
        ("nllb", {"decoder_start_token_id": 1}, "decoder_start_token_id=1"),
        ("nllb", {"d_model": 9}, "d_model=9"),
        ("nllb", {"model_type": "nllb-moe"}, "nllb-moe"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(name, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        huggingface.load(edited(name, tmp_path, **settings))


def test_a_users_added_token_is_not_cut_into_pieces_in_silence(tmp_path):
    added = {"51": {"content": "__af__"}, "151": {"content": "<sep>"}}
    with pytest.raises(InputError, match="the added token <sep> is not supported"):
        huggingface.load(edited("m2m-100", tmp_path, "tokenizer_config.json", added_tokens_decoder=added))


def test_m2m_refuses_an_export_in_which_a_word_would_be_padding(tmp_path):
    saved = golden("nllb")
    shifted = dataclasses.replace(saved, config=dataclasses.replace(saved.config, first_position=20))
    with pytest.raises(InputError, match="token 19 for padding"):
        huggingface.save(shifted, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_early_nllb_has_the_source_language_last(tmp_path):
    saved = huggingface.load(edited("nllb", tmp_path, "tokenizer_config.json", legacy_behaviour=True))
    languages, [pair, *_] = expected("nllb")
    [prompt] = task_for(saved.config, saved.tokenizer).in_direction(**languages).prompts([pair["source"]], str)
    language, *text = pair["input_ids"]
    assert prompt.tokens == [*text, language]
    assert prompt.forced_token == pair["labels"][0]
