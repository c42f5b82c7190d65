"""BERT, RoBERTa, XLM-R and DistilBERT with each head, against tiny models (see tests/golden/makers/encoders.py)."""

import dataclasses
import functools
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from transformer_jax.errors import InputError
from transformer_jax.models import build
from transformer_jax.storage import huggingface
from transformer_jax.storage.huggingface import sentence_files
from transformer_jax.storage.huggingface.family_choice import choose_family
from transformer_jax.storage.huggingface.sentence_files import settings_of
from transformer_jax.storage.model_io import export_model, load_model
from transformer_jax.tasks.encoder_inputs import encoder_inputs

GOLDEN = Path(__file__).parents[1] / "golden" / "encoders"
NAMES = sorted(folder.name for folder in GOLDEN.iterdir())
QUICK = ("roberta", "distilbert-classifier")
SOME_SLOW = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]


@functools.cache
def golden(name):
    return huggingface.load(GOLDEN / name)


def edited(name, tmp_path, file="config.json", **settings):
    folder = shutil.copytree(GOLDEN / name, tmp_path / name)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return folder


@pytest.mark.parametrize("name", SOME_SLOW)
def test_outputs_are_those_of_transformers(name):
    saved = golden(name)
    expected = np.load(GOLDEN / name / "outputs.npz")
    apply = jax.jit(build(saved.config).apply)
    outputs = apply({"params": saved.params}, expected["input_ids"], token_types=expected.get("token_type_ids"))
    if name.endswith("classifier"):
        outputs = outputs[:, 0]
    np.testing.assert_allclose(outputs, expected["outputs"], rtol=0, atol=1e-4)

    tokens = json.loads((GOLDEN / name / "tokens.json").read_text())
    assert saved.tokenizer.encode(tokens["texts"]) == tokens["ids"]


@pytest.mark.parametrize("name", SOME_SLOW)
def test_an_export_has_the_same_class_tensors_and_settings(name, tmp_path):
    export_model(golden(name), tmp_path / "native", "native")
    huggingface.save(load_model(str(tmp_path / "native")), tmp_path)

    before, after = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in (GOLDEN / name, tmp_path))
    assert after.keys() == {key for key in before if not key.startswith("pooler.")}
    for key, tensor in after.items():
        np.testing.assert_array_equal(tensor, before[key], strict=True, err_msg=key)

    before, after = (json.loads((folder / "config.json").read_text()) for folder in (GOLDEN / name, tmp_path))
    shared = [key for key in after if before.get(key) is not None]
    assert {"architectures", "max_position_embeddings", "pad_token_id"} <= set(shared)
    assert {key: after[key] for key in shared} == {key: before[key] for key in shared}
    again = huggingface.load(tmp_path)
    assert again.config == golden(name).config
    assert settings_of(again.tokenizer) == settings_of(golden(name).tokenizer)


@pytest.mark.parametrize(
    ("name", "file", "settings", "named"),
    [
        ("roberta", "config.json", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("roberta", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("xlm-roberta", "config.json", {"is_decoder": True}, "is_decoder"),
        ("distilbert", "config.json", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("distilbert", "config.json", {"architectures": ["DistilBertForTokenClassification"]}, "ForTokenClass"),
        ("bert-classifier", "config.json", {"problem_type": "ranking"}, "problem_type='ranking'"),
        ("bert-classifier", "config.json", {"id2label": {"1": "a"}}, "id2label"),
        ("distilbert-classifier", "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "Japanese"),
        ("distilbert-classifier", "tokenizer_config.json", {"additional_special_tokens": ["[E]"]}, "added tokens"),
        ("bert-headless", "1_Pooling/config.json", {"pooling_mode": "median"}, "'median'"),
        ("bert-headless", "sentence_bert_config.json", {"max_seq_length": "many"}, "max_seq_length"),
        ("bert-headless", "sentence_bert_config.json", {"query_length": 32}, "query_length=32"),
        ("roberta-headless", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(name, file, settings, named, tmp_path):
    with pytest.raises(InputError, match=re.escape(named)):
        huggingface.load(edited(name, tmp_path, file, **settings))


@pytest.mark.parametrize("module", ["sentence_transformers.models.Dense", "custom.Normalize"])
def test_a_sentence_module_that_we_lack_is_refused_by_name(module, tmp_path):
    folder = edited("bert-headless", tmp_path)
    modules = json.loads((folder / "modules.json").read_text())
    modules[2]["type"] = module
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match=f"the module {module} is not supported"):
        huggingface.load(folder)


@pytest.mark.slow
def test_a_folder_that_names_the_wrong_class_loads_without_a_head(tmp_path):
    sentence_model = edited("roberta-headless", tmp_path, architectures=["RobertaForMaskedLM"])
    assert huggingface.load(sentence_model).config == golden("roberta-headless").config

    saved_with_head = huggingface.load(edited("roberta", tmp_path, architectures=["RobertaModel"]))
    assert saved_with_head.params.keys() == {"embedding", "encoder"}
    jax.tree.map(np.testing.assert_array_equal, saved_with_head.params["encoder"], golden("roberta").params["encoder"])


@pytest.mark.parametrize("name", ["roberta", "distilbert", "xlm-roberta-headless"])
def test_a_classifier_made_from_a_model_stays_in_its_family(name):
    saved = golden(name)
    config = dataclasses.replace(saved.config, head="classifier", labels=("no", "yes"))
    family = choose_family(config, saved.tokenizer)
    assert family.model_type == name.removesuffix("-headless")
    assert family.architectures[0].endswith("ForSequenceClassification")


def test_a_tokenizer_class_that_only_config_json_names_counts(tmp_path):
    """Japanese BERT's vocab.txt needs a word splitter that we lack, and XLM-R's tokenizer also serves some BERTs."""
    japanese = edited("distilbert-classifier", tmp_path, tokenizer_class="BertJapaneseTokenizer")
    (japanese / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    with pytest.raises(InputError, match="BertJapaneseTokenizer needs a tokenizer"):
        huggingface.load(japanese)

    saved = huggingface.load(edited("roberta", tmp_path, tokenizer_class="XLMRobertaTokenizer"))
    export_model(saved, tmp_path / "out", "huggingface")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tokenizer_class"] == "XLMRobertaTokenizer"


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer.json", {"truncation": {"direction": "Left", "max_length": 9, "strategy": "LongestFirst"}}),
    ],
)
def test_a_tokenizer_that_truncates_on_the_left_keeps_the_end_of_a_text(file, settings, tmp_path):
    tokenizer = huggingface.load(edited("bert-classifier", tmp_path, file, **settings)).tokenizer
    long_text = "a " * 1000 + "the cat sat on the mat"
    long_ids, short_ids = tokenizer.encode([long_text, "a"])
    single, pair = encoder_inputs(tokenizer, [(long_text,), ("a", long_text)], max_length=8)
    assert single.tokens[1:-1] == long_ids[-6:]
    assert pair.first[1:-1] == short_ids
    assert pair.second[:-1] == long_ids[-4:]


def test_a_failed_export_leaves_no_subfolder_behind(tmp_path, monkeypatch):
    write = sentence_files.write

    def write_and_fail(files, folder):
        write(files, folder)
        raise OSError("No space left on device")

    monkeypatch.setattr(sentence_files, "write", write_and_fail)
    with pytest.raises(OSError, match="No space left"):
        export_model(golden("roberta-headless"), tmp_path / "out", "huggingface")
    assert not (tmp_path / "out").exists()
