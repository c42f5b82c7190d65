"""Choosing a multilingual translator's languages: in inference, in fine-tuning, and in what a run leaves behind."""

import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest

import transformer_jax as tj
from tests.golden.own_models import CORPUS
from tests.support import ROOT, assert_refused
from transformer_jax.data.corpus import Example
from transformer_jax.errors import InputError
from transformer_jax.storage import huggingface
from transformer_jax.storage.model_io import load_model
from transformer_jax.tasks import Translation, task_for
from transformer_jax.tasks.prefixes import Prefixes
from transformer_jax.tasks.texts import line_number
from transformer_jax.tokenizers.trained import SentencePieceTokenizer

GOLDEN = ROOT / "tests" / "golden"


@functools.cache
def task_of(folder):
    saved = huggingface.load(GOLDEN / folder)
    return task_for(saved.config, saved.tokenizer)


def prompt(task, text="A cat"):
    return task.prompts([text], line_number)[0]


def pieces(task, *ids):
    return task.tokenizer.pieces(ids)


def with_settings(name, tmp_path, file, **settings):
    folder = shutil.copytree(GOLDEN / name, tmp_path / name)
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    return folder


@pytest.fixture
def tagged_marian(tmp_path):
    """The golden Marian has >>de<< alone, and rows to spare."""
    return with_settings("marian", tmp_path, "vocab.json", **{">>fra<<": 93, ">>fry<<": 94})


@pytest.mark.parametrize(
    ("name", "source", "target", "message"),
    [
        ("nllb", "eng_Latn", "de", "target language 'de' is not among this model's 6. The nearest are deu_Latn, "),
        ("nllb", "zh", "eng_Latn", "source language 'zh' .* nearest are zho_Han[st], zho_Han[st]"),
        ("mbart-50", "en_XX", "fr_FR", "nearest are fr_XX, "),
        ("m2m-100", "en", "deu_Latn", "nearest are de, "),
        ("m2m-100", "en", "", "knows 100 languages.* no target language of its own: choose one with --target-language"),
        ("mbart", "", "de_DE", "no source language of its own: choose one with --source-language"),
        ("marian", "en", "de", "only a target language"),
        ("marian", "", "fra", "nearest are de$"),
        ("bart", "", "de", "no language tokens"),
    ],
)
def test_an_unknown_or_missing_language_is_refused(name, source, target, message):
    with pytest.raises(InputError, match=message):
        task_of(name).in_direction(source, target)


def test_the_commands_refuse_a_language_before_they_read_anything(command):
    assert_refused(command("translate", GOLDEN / "nllb", "--source-language", "eng_Latn"), "--target-language")
    assert_refused(command("evaluate", GOLDEN / "nllb", "missing.tsv", "--target-language", "deu"), "deu_Latn")
    assert_refused(command("evaluate", GOLDEN / "gpt2", "missing.txt", "--target-language", "de"), "encoder-decoder")


@pytest.mark.parametrize(("name", "key"), [("mbart", "decoder_start_token_id"), ("mbart-50", "forced_bos_token_id")])
def test_a_models_own_languages_hold_until_others_are_chosen(name, key, tmp_path):
    ids = task_of(name).tokenizer.languages.ids
    folder = with_settings(name, tmp_path, "tokenizer_config.json", src_lang="fr_XX")
    (folder / "generation_config.json").write_text(json.dumps({key: ids["ro_RO"]}))
    assert prompt(task_of(folder)) == prompt(task_of(name).in_direction("fr_XX", "ro_RO"))
    assert prompt(task_of(folder).in_direction("", "de_DE")) == prompt(task_of(name).in_direction("fr_XX", "de_DE"))


def test_a_language_code_in_the_text_is_text():
    for name, code in ("nllb", "deu_Latn"), ("mbart", "de_DE"), ("mbart-50", "de_DE"), ("m2m-100", "__de__"):
        tokenizer = task_of(name).tokenizer
        assert not set(tokenizer.encode([f"{code} cat"])[0]) & set(tokenizer.languages.ids.values())


def test_marians_target_language_is_a_tag_that_a_line_can_overrule(tagged_marian):
    plain = task_of(tagged_marian)
    french = plain.in_direction("", "fra")
    assert pieces(french, prompt(french).tokens[0]) == [">>fra<<"]
    assert prompt(french) == prompt(plain, ">>fra<< A cat")
    assert prompt(french, ">>de<< A cat") == prompt(plain, ">>de<< A cat")


@pytest.mark.parametrize(
    ("line", "message"), [("A cat", "knows 3 languages"), (">>fr<< A cat", "'fr' .* nearest are fra, fry, de")]
)
def test_a_multilingual_marian_refuses_a_line_without_a_known_tag(tagged_marian, line, message):
    task = task_of(tagged_marian)
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        task.prompts([">>de<< A cat", line], line_number)
    with pytest.raises(InputError, match=f"pairs.tsv.*7: .*{message}"):
        task.encode([Example((line, "Katze"), "pairs.tsv", 7)])


def test_the_tags_of_a_corpus_can_be_chosen_too():
    tokenizer = SentencePieceTokenizer.train([*CORPUS, ">>de<< a", ">>fr<< a"], 330, sentences=True)
    task = Translation(tokenizer=tokenizer, max_length=32, vocab_size=330, start_token=-1)
    assert prompt(task.in_direction("", "fr")) == prompt(task, ">>fr<< A cat")
    assert prompt(task).tokens == prompt(task, ">>fr<< A cat").tokens[1:]


def test_a_source_must_leave_room_for_its_language():
    task = dataclasses.replace(task_of("nllb"), max_length=4).in_direction("eng_Latn", "deu_Latn")
    assert len(prompt(task, "the the").tokens) == 4
    with pytest.raises(InputError, match="room for 2 tokens"):
        prompt(task, "the the the")


def test_a_line_is_split_only_between_two_languages():
    def sources(target):
        reader = task_of("mbart").in_direction("en_XX", target).reader(Prefixes(), model_splits=True, split=None)
        return reader.read("The cat sat. The dog ran.")

    assert sources("de_DE") == ["The cat sat.", "The dog ran."]
    assert sources("en_XX") == ["The cat sat. The dog ran."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source", "target"),
    [("mbart", "en_XX", "de_DE"), ("m2m-100", "en", "de"), ("nllb", "eng_Latn", "deu_Latn"), ("marian", "", "fra")],
)
def test_a_fine_tuned_model_keeps_its_languages(name, source, target, tagged_marian, command, tmp_path):
    pairs = {"The cat": "a Park", "A dog": "t an"}
    corpus = tmp_path / "pairs.tsv"
    corpus.write_text("".join(f"{a}\t{b}\n" for a, b in pairs.items()) * 8)
    base = tagged_marian if name == "marian" else GOLDEN / name
    run = tmp_path / "run"
    settings = {"train.init_from": base, "data.train": corpus, "data.val": corpus, "data.header": False}
    settings |= {"train.steps": 20, "train.batch_tokens": 64, "optimizer.learning_rate": 0.01, "decode.beams": 1}

    def train(changes=None, **languages):
        chosen = settings | (changes or {}) | {f"data.{side}_language": code for side, code in languages.items()}
        arguments = [f"--config.{key}={value}" for key, value in chosen.items()]
        return command("train", "--config", "finetune", "--workdir", run, *arguments)

    assert_refused(train(source=source), "data.target_language")
    both_ways = json.dumps([str(corpus), {"corpus": str(corpus), "reverse": True}])
    assert_refused(train({"data.train": both_ways}, source=source, target=target), "with and without reverse")
    assert train(source=source, target=target)[0] == 0
    assert_refused(train(source=source, target="it"), "data.target_language was")

    # Validation before the first step saw what `evaluate` sees with those languages.
    first_validation = next(row for row in map(json.loads, (run / "metrics.jsonl").open()) if "val_loss" in row)
    scores = tj.load(base).evaluate(corpus, beams=1, header=False, source_language=source, target_language=target)
    assert first_validation["val_loss"] == pytest.approx(np.log(scores["perplexity"]), rel=1e-4)
    assert first_validation["val_chrf"] == pytest.approx(scores["chrf"])

    expected = prompt(task_of(base).in_direction(source, target))
    for export in "native", "huggingface":
        assert command("export", run, tmp_path / export, "--format", export)[0] == 0
    for folder in run, tmp_path / "native", tmp_path / "huggingface":
        saved = load_model(folder)
        assert prompt(task_for(saved.config, saved.tokenizer)) == expected
    assert tj.load(tmp_path / "huggingface").translate(list(pairs)) == tj.load(run).translate(list(pairs))
