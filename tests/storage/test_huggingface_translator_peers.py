"""The real BART and our exports of translators, beside transformers. PEER_PYTHON names a Python that has it."""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess

import numpy as np
import pytest

import transformer_jax as tj
from tests.golden.own_models import logits
from tests.support import ROOT
from transformer_jax.config.schema import DecodeConfig
from transformer_jax.inference.search import Search
from transformer_jax.storage import huggingface
from transformer_jax.storage.model_io import export_model
from transformer_jax.tasks import task_for
from transformer_jax.tokenizers.direction import with_own_languages

PEER = os.environ.get("PEER_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with torch and transformers"),
]

GOLDEN = ROOT / "tests" / "golden"
ARTICLE = (
    "The town's old railway bridge reopened on Monday after two years of repairs. Engineers replaced its steel deck "
    "and strengthened both piers, which a flood had damaged. The work cost 14 million euros, a third more than "
    "planned. The mayor, who cut the ribbon, said that trains to the coast would run every hour from next week."
)
SHORT_ARTICLE = (
    "A rare white stork was seen near the lake on Sunday. Bird watchers came from three counties to see it, and the "
    "police closed a lane for an hour. The last one was recorded there in 1976."
)


def ask_transformers(tmp_path, folders, texts, extra_length, **generate):
    request = {"folders": list(map(str, folders)), "texts": texts, "extra_length": extra_length, "generate": generate}
    (tmp_path / "request.json").write_text(json.dumps(request))
    files = tmp_path / "request.json", tmp_path / "answer.pickle"
    subprocess.run([PEER, GOLDEN / "ask_translator.py", *files], check=True)
    return pickle.loads(files[1].read_bytes())


def assert_agrees(model, texts, answers, tolerance):
    prompts = task_for(model.config, model.tokenizer).prompts(texts, str)
    assert [prompt.tokens for prompt in prompts] == [answer["input_ids"][0].tolist() for answer in answers]
    assert model.translate(texts, beams=1) == [answer["text"].strip() for answer in answers]
    difference = np.abs(logits(model, answers[0]) - answers[0]["logits"]).max()
    print(f"logits up to {np.abs(answers[0]['logits']).max():.0f} differ by at most {difference:.1e}")
    assert difference < tolerance


def generated_by_transformers(tmp_path, folders, texts):
    files = tmp_path / "request.json", tmp_path / "answer.json"
    files[0].write_text(json.dumps({"folders": list(map(str, folders)), "texts": texts}))
    subprocess.run([PEER, GOLDEN / "ask_generate.py", *files], check=True)
    return json.loads(files[1].read_text())


def test_the_real_bart_gives_the_logits_and_plain_greedy_summary_of_transformers(tmp_path):
    name = "facebook/bart-large-cnn"
    folder = huggingface.download(name)
    [answers] = ask_transformers(tmp_path, [folder], [ARTICLE], 50, min_length=0, no_repeat_ngram_size=0)
    print(answers[0]["text"])
    assert len(answers[0]["text"].split()) > 10
    model = tj.load(f"hf:{name}", dtype="float32")
    model.decode = DecodeConfig(split_sentences=False)
    assert_agrees(model, [ARTICLE], answers, tolerance=1e-4)


def test_the_real_bart_summarises_as_in_transformers(tmp_path):
    name = "facebook/bart-large-cnn"
    [answers] = generated_by_transformers(tmp_path, [huggingface.download(name)], [ARTICLE, SHORT_ARTICLE])
    model = tj.load(f"hf:{name}", dtype="float32")
    summaries = model.translate([ARTICLE, SHORT_ARTICLE])
    print(*summaries, sep="\n")
    assert summaries == [text.strip() for text in model.tokenizer.decode(answers)]


SEARCHES = [
    ("bart", {"length_penalty": 2.0, "min_length": 9, "no_repeat_ngram_size": 3, "early_stopping": True}),
    ("bart", {"length_penalty": 0.5, "forced_eos_token_id": None, "begin_suppress_tokens": list(range(20, 60))}),
    ("bart", {"length_penalty": -1.0, "min_length": 6, "num_beams": 2}),
    ("bart", {"repetition_penalty": 1.6, "num_beams": 1}),
    ("marian", {"length_penalty": 1.2, "early_stopping": "never", "repetition_penalty": 1.3}),
    ("marian", {"no_repeat_ngram_size": 1, "min_length": 15}),
    ("t5", {"no_repeat_ngram_size": 2, "num_beams": 6}),
    ("t5", {"length_penalty": 0.0, "max_length": 8}),
    ("mbart-50", {"early_stopping": True, "no_repeat_ngram_size": 2}),
    ("m2m-100", {"length_penalty": 0.8, "repetition_penalty": 2.0}),
]


def with_likely_end(saved, seed):
    """A random model hardly ever ends a text. This one does, after some tokens and not after others."""
    params = saved.params
    if "bias" not in params.get("head", {}):
        return saved
    bias = params["head"]["bias"].copy()
    bias[saved.tokenizer.end_id] += 1 + seed % 3
    return dataclasses.replace(saved, params=params | {"head": params["head"] | {"bias": bias}})


def test_an_imported_models_settings_give_the_tokens_of_transformers(tmp_path):
    texts = ["A dog sat", "The cat runs in the park", "a", "the dog and the cat", "in the park a cat sat"]
    folders = []
    models = []
    for number, (name, settings) in enumerate(SEARCHES):
        settings = {"num_beams": 4, "max_length": 22, "min_length": 3} | settings
        folder = shutil.copytree(GOLDEN / name, tmp_path / f"{number}")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
        saved = with_likely_end(huggingface.load(folder), number)
        if name in ("mbart-50", "m2m-100"):
            recorded = json.loads((folder / "translations.json").read_text())
            languages = recorded["source_language"], recorded["target_language"]
            saved = dataclasses.replace(saved, tokenizer=with_own_languages(saved.tokenizer, *languages))
        # The export has the same settings, and also bans the special tokens that we never generate.
        folders.append(tmp_path / f"{number}-export")
        export_model(saved, folders[-1], "huggingface")
        exported = json.loads((folders[-1] / "generation_config.json").read_text())
        assert {key: exported.get(key) for key in settings} == settings
        if name == "t5":  # whose export leaves the sentinels possible
            exported["suppress_tokens"] = sorted({*exported["suppress_tokens"], *saved.tokenizer.banned_ids})
            (folders[-1] / "generation_config.json").write_text(json.dumps(exported))
        models.append(tj.Model(saved))

    found = []
    for model in models:
        task = task_for(model.config, model.tokenizer)
        with model.computing() as on_device:
            found.append(
                [update.tokens for update in Search(model.decode).run(on_device, task, task.prompts(texts, str))]
            )
    print([list(map(len, outputs)) for outputs in found])
    assert found == generated_by_transformers(tmp_path, folders, texts)


def test_transformers_translates_with_a_fine_tuned_export_in_its_languages(tmp_path):
    names = ["bart", "mbart", "mbart-50", "m2m-100", "nllb", "mt5"]
    texts = ["A dog sat", "The ca\u00adt runs in the\u00a0 park"]
    models = []
    for name in names:
        recorded = json.loads((GOLDEN / name / "translations.json").read_text())
        saved = huggingface.load(GOLDEN / name)
        tokenizer = saved.tokenizer.for_new_run()
        tokenizer = with_own_languages(tokenizer, recorded["source_language"], recorded["target_language"])
        saved = dataclasses.replace(
            saved, tokenizer=tokenizer, decode=dataclasses.replace(saved.decode, extra_length=4)
        )
        export_model(saved, tmp_path / name, "huggingface")
        models.append(tj.Model(saved))

    answers = ask_transformers(tmp_path, [tmp_path / name for name in names], texts, 4, forced_eos_token_id=None)
    for name, model, answer in zip(names, models, answers, strict=True):
        print(name)
        # transformers keeps the cleaning only within a normalisation table, which these two have only when real.
        count = 1 if name in ("mbart", "nllb") else 2
        assert_agrees(model, texts[:count], answer[:count], tolerance=1e-4)
