"""The real BART and our exports of translators, beside transformers. PEER_PYTHON names a Python that has it."""

import dataclasses
import json
import os
import pickle
import subprocess

import numpy as np
import pytest

import transformer_jax as tj
from tests.golden.own_models import logits
from tests.support import ROOT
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


def test_the_real_bart_gives_the_logits_and_plain_greedy_summary_of_transformers(tmp_path):
    name = "facebook/bart-large-cnn"
    folder = huggingface.download(name)
    [answers] = ask_transformers(tmp_path, [folder], [ARTICLE], 50, min_length=0, no_repeat_ngram_size=0)
    print(answers[0]["text"])
    assert len(answers[0]["text"].split()) > 10
    assert_agrees(tj.load(f"hf:{name}", dtype="float32"), [ARTICLE], answers, tolerance=1e-4)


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
