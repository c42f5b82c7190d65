"""Exports for CTranslate2, run by CTranslate2 itself."""

import dataclasses
import json
import sys
import unicodedata

import ctranslate2
import hypothesis
import jax
import numpy as np
import pytest
import sentencepiece
from hypothesis import strategies as st

import transformer_jax as tj
from tests import support
from tests.support import FIXTURES, MODERN, ROOT, assert_refused, random_params, small_config
from transformer_jax.config import load_config
from transformer_jax.data import demo
from transformer_jax.models import ModelConfig, build
from transformer_jax.storage import native
from transformer_jax.storage.ctranslate2.cleaning import source_model
from transformer_jax.storage.export_formats import export_formats
from transformer_jax.storage.model_io import export_model, load_model
from transformer_jax.storage.saved import SavedModel
from transformer_jax.tokenizers.conventions import INVISIBLE, SPACES

RECIPES = ["demo", "tiny", "small", "quick", "base", "big"]
PAIRS = [*demo.pairs("val")[:2], ["A", "Ein 😀"]]
SOURCES = [source for source, _ in demo.pairs("val")[:20]]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def narrow(recipe):
    """The recipe's layers, heads and depth, at a small width."""
    config = load_config(recipe).model
    return dataclasses.replace(config, width=4 * config.heads, ff_width=24, dtype="float32")


def random_saved(config):
    config = dataclasses.replace(config, vocab_size=support.tokenizer().vocab_size)
    return SavedModel(config, random_params(config), support.tokenizer())


def assert_same_log_probabilities(saved, folder):
    """Of every target token, in a padded batch, with the unknown token left out of the softmax."""
    export_model(saved, folder, "ctranslate2")
    tokenizer = saved.tokenizer
    sources, targets = (tokenizer.encode(texts) for texts in zip(*PAIRS, strict=True))
    translator = ctranslate2.Translator(str(folder))
    results = translator.score_batch(*([tokenizer.pieces(ids) for ids in side] for side in (sources, targets)))

    def padded(rows):
        return np.array([[*row, *[0] * (32 - len(row))] for row in rows])

    source = padded(sources)  # the end token is 0
    is_source = padded([[1] * (len(ids) + 1) for ids in sources])
    target = padded([[saved.config.start_token, *ids] for ids in targets])
    logits = jax.jit(build(saved.config).apply)(
        {"params": saved.params}, source, target, is_source, np.ones_like(target)
    )
    logits = np.array(logits)
    logits[..., tokenizer.unknown_id] = -(saved.config.logit_soft_cap or np.inf)
    log_probs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    for row, ids, result in zip(log_probs, targets, results, strict=True):
        labels = [*ids, tokenizer.end_id]
        np.testing.assert_allclose(result.log_probs, row[range(len(labels)), labels], atol=2e-4)


def assert_same_translations(model, folder, lines=SOURCES, **options):
    ours = model.translate(lines, beams=1, warn=False, **options)
    assert tj.CTranslate2Model(folder).translate(lines, beams=1, **options) == ours
    assert any(ours)


@pytest.mark.parametrize("recipe", ["demo", *slow("tiny", "small", "quick", "base", "big")])
def test_a_recipe_scores_the_same(recipe, tmp_path):
    assert_same_log_probabilities(random_saved(narrow(recipe)), tmp_path)


VARIANTS = {
    "paper": {},
    "grouped": MODERN | {"kv_heads": 2, "qkv_bias": True, "rope_base": 50.0, "norm_epsilon": 0.1},
    "one_kv_head": {"kv_heads": 1, "head_dim": 6, "attention_scale": 0.2},
    "output_norm": MODERN | {"output_norm": True},
    "output_layer_norm": {"pre_norm": True, "output_norm": True},
    "soft_caps": {"attention_soft_cap": 0.5, "logit_soft_cap": 3.0},
    "linear_rope": {"positions": "rope", "rope_scaling": "linear", "rope_factor": 3.0},
    "llama3_rope": MODERN | {"head_dim": 16, "rope_scaling": "llama3", "rope_factor": 4.0, "rope_original_length": 32},
    "learned": {"positions": "learned", "separate_positions": True, "embedding_norm": True, "first_position": 2},
    "sinusoids": {"sinusoid_base": 100.0, "first_position": 2, "activation": "gelu", "norm_epsilon": 0.1},
    "relative": MODERN | {"positions": "relative", "relative_buckets": 8, "relative_max_distance": 10},
    "heads": {"head": "scaled", "tie_embeddings": False, "output_bias": True, "scale_embeddings": False},
    "start_token": {"start_token": 5, "activation": "gelu_tanh", "gated": True, "norm": "rms"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings_score_the_same(name, tmp_path):
    assert_same_log_probabilities(random_saved(small_config(**VARIANTS[name])), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RECIPES, *VARIANTS])
def test_decoding_a_token_at_a_time_gives_the_same_text(name, tmp_path):
    saved = random_saved(small_config(**VARIANTS[name]) if name in VARIANTS else narrow(name))
    saved = dataclasses.replace(saved, decode=dataclasses.replace(saved.decode, extra_length=5))
    export_model(saved, tmp_path, "ctranslate2")
    assert_same_translations(tj.Model(saved), tmp_path)


@pytest.mark.slow
def test_a_model_that_forces_its_end_token_is_cut_off_at_the_same_place(tmp_path):
    saved = load_model(FIXTURES / "format1" / "export")
    saved = dataclasses.replace(
        saved,
        tokenizer=saved.tokenizer.with_conventions(generation={"forced_eos_token_id": saved.tokenizer.end_id}),
        decode=dataclasses.replace(saved.decode, length_penalty=1.0, max_tokens=3),
    )
    export_model(saved, tmp_path, "ctranslate2")
    assert_same_translations(tj.Model(saved), tmp_path, SOURCES[:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["marian", "t5", "flan-t5", "mt5", "bart", "mbart", "mbart-50", "m2m-100", "nllb"])
def test_an_imported_translator_gives_the_same_text(name, tmp_path, command):
    folder = ROOT / "tests" / "golden" / name
    assert command("export", folder, tmp_path, "--format", "ctranslate2")[0] == 0
    model = tj.load(folder)
    languages = {}
    if known := model.tokenizer.languages:
        source, target = min(known.ids), max(known.ids)
        languages = {"source_language": source if known.source_place else "", "target_language": target}
    assert_same_translations(model, tmp_path, [" ".join(line.split()[:3]) for line in SOURCES], **languages)


@pytest.mark.parametrize(
    "setting",
    [
        {"experts": 4},
        {"window": 4},
        {"qk_norm": True},
        {"token_types": 2},
        {"head": "transform"},
        {"kind": "decoder"},
        {"rope_scaling": "yarn", "rope_original_length": 8, "positions": "rope"},
    ],
    ids=str,
)
def test_a_setting_that_it_cannot_compute_is_refused_by_name(setting, tmp_path):
    name, value = next(iter(setting.items()))
    with pytest.raises(tj.InputError, match=f"model.{name}={value}"):
        export_model(SavedModel(small_config(**setting), {}, support.tokenizer()), tmp_path / "out", "ctranslate2")
    assert not (tmp_path / "out").exists()


def test_every_setting_has_been_considered():
    """A new one needs a place in the spec and among the variants, or among the limits."""
    tried = {name for fields in VARIANTS.values() for name in fields}
    shape = "width heads ff_width encoder_layers decoder_layers vocab_size max_length rope_slow_turns rope_fast_turns"
    refused = "kind experts window qk_norm token_types"
    need_refused_ones = (
        "experts_per_token normalize_gates balancing_loss window_pattern window_rope_base rope_gain labels "
        "problem_type classifier_activation"
    )
    change_no_result = "dropout attention_dropout zero_outputs dtype attention row_kernels remat scan_layers"
    considered = tried.union(*map(str.split, [shape, refused, need_refused_ones, change_no_result]))
    assert {field.name for field in dataclasses.fields(ModelConfig)} == considered


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctranslate2")
    export_model(load_model(FIXTURES / "format1" / "export"), folder, "ctranslate2")
    return folder


def test_the_folder_translates_with_ctranslate2_and_sentencepiece_alone(exported):
    pieces = sentencepiece.SentencePieceProcessor(str(exported / "source.spm"))
    source = pieces.encode("The girl buys the lamp.", out_type=str)
    for compute_type in "float32", "int8":
        [result] = ctranslate2.Translator(str(exported), compute_type=compute_type).translate_batch([source])
        assert pieces.decode(result.hypotheses[0]) == "Das Mädchen kauft die Lampe."
    assert json.loads((exported / "config.json").read_text())["add_source_eos"]


def test_a_banned_token_is_never_chosen(tmp_path):
    saved = random_saved(small_config(output_bias=True))
    saved.params["head"]["bias"][saved.tokenizer.unknown_id] = 100
    export_model(saved, tmp_path, "ctranslate2")
    [result] = ctranslate2.Translator(str(tmp_path)).translate_batch([["▁The"]], max_decoding_length=5)
    assert result.hypotheses[0] and "<unk>" not in result.hypotheses[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_prefix": [["▁Die"]]}, "target_prefix cannot be set"),
        ({"num_hypotheses": 3}, "num_hypotheses cannot be set"),
        ({"return_scores": True}, "return_scores cannot be set"),
        ({"alpha": 1.0}, "does not take these options: {'alpha': 1.0}"),
        ({"min_decoding_length": 9, "max_decoding_length": 3}, "cannot translate"),
    ],
)
def test_a_wrong_option_gets_one_message(exported, options, message):
    with pytest.raises(tj.InputError, match=message):
        tj.CTranslate2Model(exported).translate(["A lamp."], **options)


def test_bad_words_of_several_tokens_are_banned_as_here(exported):
    model = tj.CTranslate2Model(exported)
    line = "The girl buys the lamp."
    assert "die Lampe" in model.translate([line])[0]
    model.tokenizer = model.tokenizer.with_conventions(
        generation={"bad_words_ids": model.tokenizer.encode(["die Lampe"])}
    )
    assert "die Lampe" not in model.translate([line])[0]


@pytest.mark.parametrize("beams", [1, 4])
def test_a_token_that_may_not_come_first_still_comes_later(exported, beams):
    model = tj.CTranslate2Model(exported)
    lines = ["The girl buys the lamp.", "The woman sees the book."]
    usual = model.translate(lines, beams)
    [[first, *_, full_stop]] = model.tokenizer.encode(usual[:1])
    model.tokenizer = model.tokenizer.with_conventions(generation={"begin_suppress_tokens": [first, full_stop]})
    changed, unchanged = model.translate(lines, beams)
    assert model.tokenizer.encode([changed])[0][0] != first and changed.endswith(".")
    assert unchanged == usual[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["marian", "bart", "mbart"])
def test_tokens_that_may_not_come_first_give_the_same_text(name, tmp_path):
    saved = load_model(ROOT / "tests" / "golden" / name)
    known = saved.tokenizer.languages
    languages = {"source_language": min(known.ids), "target_language": max(known.ids)} if name == "mbart" else {}
    lines = [" ".join(line.split()[:3]) for line in SOURCES[:6]]
    all_but_a_few = [token for token in range(saved.tokenizer.vocab_size) if not 40 <= token < 44]
    generation = saved.tokenizer.generation | {"begin_suppress_tokens": all_but_a_few}
    saved = dataclasses.replace(saved, tokenizer=saved.tokenizer.with_conventions(generation=generation))
    export_model(saved, tmp_path, "ctranslate2")
    assert_same_translations(tj.Model(saved), tmp_path, lines, **languages)


def test_bad_lines_can_be_skipped(exported):
    lines = ["lamp " * 2000, None, "The girl buys the lamp."]
    assert tj.CTranslate2Model(exported).translate(lines, skip_bad_lines=True) == [
        "",
        "",
        "Das Mädchen kauft die Lampe.",
    ]


def test_a_wrong_argument_of_the_model_gets_one_message(exported):
    with pytest.raises(tj.InputError, match="the folder: 3 is not"):
        tj.CTranslate2Model(3)
    with pytest.raises(tj.InputError, match=r"does not take these options: .*dtype"):
        tj.CTranslate2Model(exported, dtype="int8")


def test_the_wrong_folder_or_a_missing_library_gets_one_message(exported, tmp_path, command, monkeypatch):
    assert_refused(command("translate", exported), "an export for CTranslate2")
    with pytest.raises(tj.InputError, match="export --format ctranslate2"):
        tj.CTranslate2Model(FIXTURES / "format1" / "export")
    with pytest.raises(tj.InputError, match=r"line 2: .* tokens"):
        tj.CTranslate2Model(exported).translate(["A lamp.", "lamp " * 2000])
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    result = command("export", FIXTURES / "format1" / "export", tmp_path / "out", "--format", "ctranslate2")
    assert_refused(result, "pip install ctranslate2")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_export_to_a_bucket_has_the_same_files(exported, bucket):
    export_model(load_model(FIXTURES / "format1" / "export"), f"{bucket.url}/model", "ctranslate2")
    for path in exported.iterdir():
        assert bucket.get(f"model/{path.name}") == path.read_bytes()


@pytest.fixture(scope="module")
def cleaner():
    return sentencepiece.SentencePieceProcessor(model_proto=source_model(support.tokenizer()))


SPELLINGS = [unicodedata.normalize(form, letter) for letter in "äệǻ한가がঁো\u212b\u0958" for form in ("NFC", "NFD")]


@hypothesis.given(st.lists(st.sampled_from([*SPELLINGS, "ê\u0323", *SPACES, *INVISIBLE, " ", "²", "😀", "lamp"])))
@hypothesis.example([" a \u200b  b\t\u00ad"])
def test_the_source_model_cleans_as_we_do(cleaner, parts):
    text = "".join(parts)
    tokenizer = support.tokenizer()
    assert cleaner.encode(text) == tokenizer.encode([tokenizer.clean_source(text)])[0]


@pytest.mark.parametrize(
    ("fields", "formats"),
    [({}, ["huggingface", "ctranslate2"]), (MODERN, ["ctranslate2"]), (MODERN | {"window": 4}, [])],
)
def test_the_formats_that_a_model_is_promised(fields, formats):
    description = native.Description(small_config(**fields), None, "", {})
    assert export_formats(description, support.tokenizer()) == ["native", *formats]


@pytest.mark.slow
def test_a_run_with_tags_and_its_adapter_keep_their_text_handling(corpus, tmp_path, command):
    pair = f"{corpus}/train.en,{corpus}/train.de"
    mixture = [{"corpus": pair, "prefix": "<2de> "}, {"corpus": pair, "prefix": ">>en<< ", "reverse": True}]
    settings = {"data_train": json.dumps(mixture), "train_steps": 150, "train_checkpoint_every": 150}
    _, _, log = command(*support.train_arguments(corpus, tmp_path / "run", **settings))
    assert "It will export with --format native or ctranslate2." in log
    lora = "train.lora_rank=2", "train.steps=5", "optimizer.learning_rate=0.01", f"train.init_from={tmp_path}/run"
    overrides = [f"--config.{setting}" for setting in (*lora, f"data.train={pair}", "data.prefix=<2de> ")]
    assert command("train", "--config", "finetune", "--workdir", tmp_path / "lora", *overrides)[0] == 0

    lines = [*SOURCES, "", "The  girl sees {name}. The woman\u00a0buys https://example.com/a 😀", "A ▁ </s> lamp"]
    for number, (name, prefix) in enumerate([("lora", "<2de> "), ("run", "<2de> "), ("run", ">>en<<")]):
        folder = tmp_path / f"export{number}"
        assert command("export", tmp_path / name, folder, "--format", "ctranslate2")[0] == 0
        assert_same_translations(tj.load(tmp_path / name), folder, lines, prefix=prefix)
    with pytest.raises(tj.InputError, match="one of the prefixes"):
        tj.CTranslate2Model(folder).translate(SOURCES)
