"""Real models and our exports, beside transformers and CTranslate2. PEER_PYTHON names a Python that has them."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import transformer_jax as tj
from tests.golden.own_models import OURS, TEXTS, logits, own_model
from transformer_jax.data import demo
from transformer_jax.storage import huggingface

PEER = os.environ.get("PEER_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with torch, transformers and ctranslate2"),
]

LINES = ["The house is wonderful, and it isn't far from the café.", "In 1969, three people flew to", "Thank you!"]
PREFIX = "translate English to German: "


@pytest.fixture
def ask_peers(tmp_path):
    def ask(folder, **request):
        script = Path(__file__).parents[1] / "golden" / "ask_peers.py"
        (tmp_path / "request.json").write_text(json.dumps(request))
        subprocess.run([PEER, script, folder, tmp_path / "request.json", tmp_path / "answer.pickle"], check=True)
        return pickle.loads((tmp_path / "answer.pickle").read_bytes())

    return ask


def model_inputs(model, texts):
    """The ids that our commands give the model."""
    tokenizer, kind = model.tokenizer, model.config.kind
    start = [tokenizer.start_id] * (kind == "encoder" or (kind == "decoder" and tokenizer.prompts_need_start))
    return [start + ids + [tokenizer.end_id] * (kind != "decoder") for ids in tokenizer.encode(texts)]


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "google/flan-t5-small",
    ],
)
def test_real_models_give_the_logits_and_greedy_text_of_transformers(name, ask_peers):
    model = tj.load(f"hf:{name}", dtype="float32")
    kind = model.config.kind
    texts = [PREFIX + line for line in LINES] if kind == "encoder-decoder" else LINES
    search = {"num_beams": 1, "max_new_tokens": 16 if kind == "decoder" else 64}
    peer = ask_peers(huggingface.download(name), texts=texts, **({} if kind == "encoder" else {"generate": search}))

    assert model_inputs(model, texts) == peer["ids"]
    assert model.tokenizer.decode(peer["ids"]) == peer["decoded"]
    difference = np.abs(logits(model, peer["inputs"]) - peer["logits"]).max()
    print(f"{name}: logits up to {np.abs(peer['logits']).max():.0f} differ by at most {difference:.1e}")
    assert difference < 1e-3  # float32 rounding, on logits of up to 300
    if kind == "decoder":
        assert model.generate(LINES, max_tokens=16, temperature=0) == peer["generated"]
    if kind == "encoder-decoder":
        assert model.translate(LINES, beams=1, prefix=PREFIX) == peer["generated"]


@pytest.mark.parametrize("name", OURS)
def test_transformers_gives_our_ids_and_logits_for_our_exports(name, ask_peers, tmp_path):
    saved, folder = own_model(name), tmp_path / "export"
    folder.mkdir()
    huggingface.save(saved, folder)
    peer = ask_peers(folder, texts=TEXTS)

    assert model_inputs(saved, TEXTS) == peer["ids"]
    marian = name.startswith("marian")
    assert peer["decoded"] == [text.strip() if marian else text for text in TEXTS]
    if "decoder_input_ids" in peer["inputs"]:
        peer["inputs"]["decoder_input_ids"][0][0] = saved.config.start_token
    expected = peer["logits"][..., :-1] if marian else peer["logits"]  # less <pad>
    np.testing.assert_allclose(logits(saved, peer["inputs"]), expected, rtol=0, atol=1e-4)


def test_a_trained_base_model_translates_the_same_in_transformers_and_ctranslate2(ask_peers, tmp_path):
    settings = {
        "model": {
            "width": 64,
            "heads": 4,
            "ff_width": 128,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "vocab_size": 1000,
        },
        "data": {"train": "demo:train", "val": "demo:val"},
        "optimizer": {"warmup": 100, "learning_rate": 0.005},
        "train": {"steps": 400, "batch_tokens": 1024, "average": 1, "bleu_sentences": 0},
    }
    overrides = [f"--config.{part}.{key}={x}" for part, keys in settings.items() for key, x in keys.items()]
    run, folder = tmp_path / "run", tmp_path / "export"
    for command in (
        ["train", "--config", "base", "--workdir", run, *overrides],
        ["export", run, folder, "--format", "huggingface"],
    ):
        subprocess.run([sys.executable, "-m", "transformer_jax", *command], check=True)

    lines = [*(english for english, _ in demo.pairs("test")[:50]), "the child sees a naïve 🙂."]
    ours = tj.load(run, dtype="float32").translate(lines, beams=1)
    peer = ask_peers(folder, texts=lines, generate={"num_beams": 1}, ctranslate2={"beam_size": 1})
    assert len(set(ours)) > 40, "the model has learnt too little for a comparison to mean anything"
    assert peer["generated"] == ours
    assert peer["ctranslate2"] == ours
    assert tj.load(folder, dtype="float32").translate(lines, beams=1) == ours
