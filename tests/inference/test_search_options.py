"""n-best lists, target prefixes, limits, sampling, ensembles and skipped lines."""

import dataclasses
import functools
import itertools
import json
import math
from unittest import mock

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.support import FIXTURES, ROOT, assert_refused, random_model, set_decoding_budget
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.data import demo
from transformer_jax.engine import Update, planning
from transformer_jax.inference.search import Search
from transformer_jax.tasks import task_for

EXPORT = FIXTURES / "format1" / "export"
NLLB = ROOT / "tests" / "golden" / "nllb"
SOURCES, REFERENCES = zip(*demo.pairs("val")[:24], strict=True)
TOO_LONG = "the " * 200
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return tj.load(EXPORT)


def objects(text):
    return [json.loads(line) for line in text.splitlines()]


def languages_of(folder):
    recorded = json.loads((folder / "translations.json").read_text())
    return {side: recorded[side] for side in ("source_language", "target_language")}


def assert_score_reproduces(model, lines, lists, **options):
    for line, (translations, scores) in zip(lines, lists, strict=True):
        assert len(set(translations)) == len(translations) > 1
        found = model.score([line] * len(translations), translations, **options)
        assert scores == pytest.approx([score.log_prob for score in found], abs=1e-3)


def test_an_n_best_list_starts_with_the_translation_and_score_reproduces_it(model):
    lists = model.translate(SOURCES[:2], n_best=3)
    assert [best.translations[0] for best in lists] == list(REFERENCES[:2])
    assert [len(best.translations) for best in lists] == [3, 3]
    assert_score_reproduces(model, SOURCES[:2], lists)


@slow
def test_the_commands_agree_on_the_scores_of_several_sentences(model, command, tmp_path):
    line = f"{SOURCES[0]} {SOURCES[1]}"
    (tmp_path / "in").write_text(f"{line}\n\n")
    arguments = "--input", tmp_path / "in", "--n-best", 6, "--split-sentences"
    best, blank = objects(command("translate", EXPORT, *arguments)[1])
    assert best.keys() == {"translations", "scores"} and blank["translations"] == [""]
    assert best["translations"][0] == f"{REFERENCES[0]} {REFERENCES[1]}" and len(set(best["translations"])) == 6
    assert best["scores"][0] == pytest.approx(
        sum(s.log_prob for s in model.score(SOURCES[:2], REFERENCES[:2])), abs=1e-3
    )
    (tmp_path / "a.en").write_text(f"{line}\n" * 6)
    (tmp_path / "a.de").write_text("\n".join(best["translations"]))
    scored = objects(command("score", EXPORT, f"{tmp_path}/a.en,{tmp_path}/a.de", "--split-sentences")[1])
    assert [score["log_prob"] for score in scored] == pytest.approx(best["scores"], abs=1e-3)


@slow
def test_hypotheses_that_spell_one_text_count_once(model, monkeypatch):
    decode = model.tokenizer.decode
    monkeypatch.setattr(model.tokenizer, "decode", lambda ids: [" ".join(text.split()[:2]) for text in decode(ids)])
    for translations, _ in model.translate(SOURCES[:4], n_best=4):
        assert len(set(translations)) == len(translations)


@slow
def test_score_reproduces_lists_with_languages_and_a_target_prefix():
    """The random model's tokens are seldom the usual ones for their text."""
    model = tj.load(NLLB)
    options = languages_of(NLLB) | {"prefix": "a "}
    lines = ["A dog sat", "the cat"]
    lists = model.translate(lines, n_best=3, target_prefix="the", max_tokens=8, length_penalty=1, warn=False, **options)
    assert all(text.startswith("the") for best in lists for text in best.translations)
    assert_score_reproduces(model, lines, lists, **options)


@slow
def test_placeholders_come_through_a_target_prefix_and_every_text_of_a_list():
    model = random_model(max_length=64)
    model.tokenizer = model.tokenizer.with_conventions(keeps_placeholders=True)
    lines = ["The girl sees {name} at https://example.com/a"]
    lists = model.translate(lines, n_best=3, target_prefix="{name} ist", max_tokens=12, length_penalty=1, warn=False)
    for text in lists[0].translations:
        assert text.startswith("{name} ist") and text.count("{name}") == text.count("https://example.com/a") == 1
    assert_score_reproduces(model, lines, lists)


@slow
@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}], ids=str)
def test_a_target_prefix_starts_a_line_and_not_its_later_sentences(model, options):
    lines = [SOURCES[0], f"{SOURCES[0]} {SOURCES[1]}", ""]
    one, two, blank = model.translate(lines, target_prefix="Die Lampe", split_sentences=True, **options)
    assert one.startswith("Die Lampe") and not REFERENCES[0].startswith("Die Lampe")
    assert (two, blank) == (f"{one} {model.translate([SOURCES[1]], **options)[0]}", "")
    start = " ".join(REFERENCES[0].split()[:2])
    assert model.translate(SOURCES[:1], target_prefix=start, **options) == [REFERENCES[0]]


@slow
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"length_penalty": 1}], ids=str)
def test_limits_and_bans_hold(model, options):
    def lengths(texts):
        return [len(ids) for ids in model.tokenizer.encode(texts)]

    short = model.translate(SOURCES[:4], max_tokens=3, details=True, warn=False, **options)
    assert max(lengths([text for text, _ in short])) <= 3 and {reason for _, reason in short} == {"length_limit"}
    long = model.translate(SOURCES[:4], min_tokens=30, no_repeat_ngram_size=2, warn=False, **options)
    assert min(lengths(long)) > max(lengths(REFERENCES[:4]))
    for words in map(str.split, long):
        assert len(set(itertools.pairwise(words))) == len(words) - 1


@slow
@pytest.mark.parametrize("options", [{"temperature": 1.5, "seed": 3}, {"length_penalty": 1, "n_best": 2}], ids=str)
def test_a_line_gets_the_same_in_any_company_and_any_batch(model, monkeypatch, options):
    def texts(lines):
        results = model.translate(lines, target_prefix="Die", no_repeat_ngram_size=3, warn=False, **options)
        return [getattr(result, "translations", result) for result in results]

    lines = [*(" ".join(SOURCES[i : i + 3]) for i in range(3)), *SOURCES * 2]
    together = texts(lines)
    assert texts(lines[5:6]) == together[5:6]
    set_decoding_budget(monkeypatch, beams=8, refill_groups=2, compilation_cost=1e4)
    monkeypatch.setattr(planning, "usual_steps", lambda *_: 14)
    assert texts(lines[::-1]) == together[::-1]


@slow
def test_sampling_follows_its_seed_and_keeps_the_language():
    model = tj.load(NLLB)
    options = languages_of(NLLB) | {"max_tokens": 8, "warn": False}
    lines = ["A dog sat", "the cat"]
    samples = [model.translate(lines, temperature=2, seed=seed, **options) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert model.translate(lines, top_k=1, **options) == model.translate(lines, beams=1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_best": 0}, "n_best must be"),
        ({"n_best": 3, "beams": 2}, "at least 3 beams"),
        ({"n_best": 2, "details": True}, "do not go with n_best"),
        ({"n_best": 2, "top_k": 5}, "n_best is for beam search, and top_k"),
        ({"beams": 2, "temperature": 1}, "beams is for beam search"),
        ({"seed": 1}, "draws nothing"),
        ({"temperature": -1}, "temperature must be"),
        ({"alpha": 11}, "alpha must be"),
        ({"alpha": 1, "length_penalty": 1}, "only one"),
        ({"early_stopping": True}, "give a length_penalty"),
        ({"alpha": 1, "beams": 1}, "alpha does nothing in greedy"),
        ({"early_stopping": True, "length_penalty": 1, "beams": 1}, "early_stopping does nothing in greedy"),
        ({"min_tokens": 5, "max_tokens": 5}, "no room"),
        ({"target_prefix": "Die Frau kauft", "max_tokens": 2}, "the target prefix has"),
    ],
)
def test_an_option_that_cannot_work_is_refused(model, options, message):
    with pytest.raises(tj.InputError, match=message):
        model.translate(SOURCES[:1], **options)


def test_a_forced_end_is_a_length_limit_and_hides_no_failure(model):
    tokenizer = model.tokenizer.with_conventions(generation={"forced_eos_token_id": model.tokenizer.end_id})
    task = task_for(model.config, tokenizer)
    device_model = mock.Mock()
    device_model.new_engine().run.return_value = [
        Update(0, [5, 0], finish_reason="end_token"),
        Update(1, [5, 5, 0], finish_reason="end_token"),
        Update(2, [5, 5, 5], finish_reason="numerical_failure"),
    ]
    search = Search(DecodeConfig(length_penalty=1, max_tokens=3))
    updates = search.run(device_model, task, task.prompts(SOURCES[:3], str))
    assert [update.finish_reason for update in updates] == ["end_token", "length_limit", "numerical_failure"]


def test_a_misspelt_option_is_a_type_error(model):
    with pytest.raises(TypeError, match="'aplha'"):
        model.translate([], aplha=None)


@pytest.fixture(scope="module")
def ensemble():
    members = [random_model(), random_model(decoder_layers=1, width=32, positions="learned", max_length=24)]
    members[0].decode = DecodeConfig(beams=1, max_tokens=6)
    return tj.Ensemble(members)


@functools.partial(jax.jit, static_argnums=0)
def logits_of(module, params, source, target):
    return module.apply({"params": params}, source, target)


def mean_probabilities(ensemble, source, target):
    """Of the token after each of `target`, and of the first."""
    shifted = np.zeros((1, 16), int)
    shifted[0, : len(target) + 1] = ensemble.config.start_token, *target
    logits = [logits_of(member.module, member.params, np.array([source]), shifted) for member in ensemble.members]
    return np.mean([jax.nn.softmax(x[0]) for x in logits], axis=0)[: len(target) + 1]


@slow
def test_an_ensemble_decodes_and_scores_by_the_mean_probability(ensemble, tmp_path):
    pieces = ensemble.tokenizer
    source = pieces.as_source(pieces.encode(["The girl"])[0])
    greedy = []
    while len(greedy) < 6 and pieces.end_id not in greedy:
        p = mean_probabilities(ensemble, source, greedy)[-1]
        p[[*pieces.banned_ids, *([] if greedy else [pieces.end_id])]] = 0
        greedy.append(int(p.argmax()))
    assert ensemble.translate(["The girl"], warn=False) == [" ".join(pieces.decode([greedy])[0].splitlines()).strip()]

    labels = pieces.as_target(pieces.encode(["Die Frau"])[0])
    log_prob = np.log(mean_probabilities(ensemble, source, labels[:-1])[range(len(labels)), labels]).sum()
    assert ensemble.score(["The girl"], ["Die Frau"])[0].log_prob == pytest.approx(log_prob, rel=1e-4)
    (tmp_path / "a.tsv").write_text("The girl\tDie Frau\n")
    perplexity = ensemble.evaluate(tmp_path / "a.tsv", header=False)["perplexity"]
    assert perplexity == pytest.approx(np.exp(-log_prob / len(labels)), rel=1e-3)


@slow
@pytest.mark.parametrize("mesh", [(), ("--mesh", "data=4,tensor=2")], ids=str)
def test_an_ensemble_of_copies_is_the_model_itself(model, command, tmp_path, monkeypatch, mesh):
    lines = [" ".join(SOURCES[:3]), *SOURCES]
    expected = model.translate(lines, warn=False)
    set_decoding_budget(monkeypatch, beams=8, refill_groups=2, compilation_cost=1e4)
    (tmp_path / "in").write_text("\n".join(lines))
    assert command("translate", EXPORT, EXPORT, "--input", tmp_path / "in", *mesh)[1].splitlines() == expected


def test_models_that_do_not_fit_together_are_refused_by_name(model, command):
    assert_refused(command("translate", EXPORT, NLLB), f"{EXPORT} and {NLLB}", "vocabularies")
    with pytest.raises(tj.InputError, match="model 2: an ensemble needs a model of the kind encoder-decoder"):
        tj.Ensemble([model, random_model(kind="decoder")])
    other = tj.load(EXPORT)
    other.config = dataclasses.replace(other.config, start_token=3)
    with pytest.raises(tj.InputError, match="start_token"):
        tj.Ensemble([model, other])


def test_an_ensemble_needs_a_list_of_models_and_as_many_names(model):
    with pytest.raises(tj.InputError, match="needs a list of one or more models"):
        tj.Ensemble(model)
    with pytest.raises(tj.InputError, match="needs as many names"):
        tj.Ensemble([model, model], names=["one"])


def test_bad_lines_stop_a_translation_or_are_skipped_and_counted(model, command, tmp_path):
    (tmp_path / "in").write_bytes(f"{SOURCES[0]}\n{TOO_LONG}\n".encode() + b"caf\xe9\n" + SOURCES[1].encode())
    assert_refused(command("translate", EXPORT, "--input", tmp_path / "in"), "line 3")
    status, out, err = command("translate", EXPORT, "--input", tmp_path / "in", "--skip-bad-lines")
    assert (status, out) == (0, f"{REFERENCES[0]}\n\n\n{REFERENCES[1]}\n")
    assert "in, line 2: " in err and "2 of 4 lines were skipped" in err
    assert model.translate([None, TOO_LONG], skip_bad_lines=True, details=True) == [("", "skipped")] * 2
    assert model.translate([None, TOO_LONG], skip_bad_lines=True, n_best=2) == [([], [])] * 2


@slow
@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl"])
def test_broken_rows_stop_scoring_or_are_skipped_in_their_places(model, command, tmp_path, name):
    pairs = [*zip(SOURCES[:8], REFERENCES, strict=False)]
    pairs[2] = TOO_LONG, REFERENCES[2]
    if name == "a.tsv":
        rows = ["\t".join(pair) for pair in pairs]
        rows[4:6] = "only one column", "one\ttoo\tmany"
    else:
        rows = [json.dumps({"source": source, "target": target}) for source, target in pairs]
        rows[4:6] = '{"source": "cut', '{"source": "no target"}'
    (tmp_path / name).write_text("\n".join(rows))
    assert_refused(command("score", EXPORT, tmp_path / name), "line 5")
    assert_refused(command("evaluate", EXPORT, tmp_path / name), "line 5")

    _, out, err = command("score", EXPORT, tmp_path / name, "--skip-bad-lines")
    scores = [score["log_prob"] for score in objects(out)]
    assert [index for index, score in enumerate(scores) if score is None] == [2, 4, 5] and "3 line(s)" in err
    good = model.score(*zip(*(pairs[index] for index in (0, 1, 3, 6, 7)), strict=True))
    assert list(filter(None, scores)) == pytest.approx([score.log_prob for score in good], abs=1e-4)

    result = json.loads(command("evaluate", EXPORT, tmp_path / name, "--skip-bad-lines", "--json")[1])
    assert result["skipped"] == 3 and 50 < result["bleu"] < 95  # the long line counts as untranslated
    loss = -sum(score.log_prob for score in good) / sum(score.tokens for score in good)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
