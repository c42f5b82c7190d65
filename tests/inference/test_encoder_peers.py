"""Real encoders and their exports, beside transformers and sentence-transformers, which PEER_PYTHON must have."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import transformer_jax as tj
from transformer_jax.storage import huggingface
from transformer_jax.storage.model_io import export_model, load_model

PEER = os.environ.get("PEER_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with transformers and sentence-transformers"),
]

LONG = "Berlin has 3.7 million inhabitants, and Zoë's café is the best in it. " * 60
TEXTS = ["The house is wonderful, and it isn't far from the café.", "  A DULL film: 東京 🙂\n", "", LONG]
PAIRS = [("How many people live in Berlin?", text) for text in TEXTS if text]


@pytest.fixture(params=["as published", "as exported"])
def ask_peers(request, tmp_path):
    def ask(name, job, texts):
        folder = huggingface.download(name)
        if request.param == "as exported":
            folder = tmp_path / "export"
            export_model(load_model(f"hf:{name}"), folder, "huggingface")
        script = Path(__file__).parents[1] / "golden" / "ask_encoder_peers.py"
        (tmp_path / "texts.json").write_text(json.dumps(texts))
        subprocess.run([PEER, script, folder, job, tmp_path / "texts.json", tmp_path / "answer.json"], check=True)
        return json.loads((tmp_path / "answer.json").read_text())

    return ask


def test_embeddings(ask_peers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    vectors = tj.load(f"hf:{name}", dtype="float32").embed(TEXTS)
    np.testing.assert_allclose(vectors, ask_peers(name, "embed", TEXTS), rtol=0, atol=1e-5)


def test_a_reranker(ask_peers):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    scores = np.array([of_pair["LABEL_0"] for of_pair in tj.load(f"hf:{name}", dtype="float32").classify(PAIRS)])
    expected = [logits["LABEL_0"] for logits in ask_peers(name, "classify", PAIRS)]
    np.testing.assert_allclose(np.log(scores / (1 - scores)), expected, rtol=0, atol=1e-4)


def test_a_classifier(ask_peers):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    scores = tj.load(f"hf:{name}", dtype="float32").classify(TEXTS)
    margins = [np.log(of_text["POSITIVE"] / of_text["NEGATIVE"]) for of_text in scores]
    expected = [logits["POSITIVE"] - logits["NEGATIVE"] for logits in ask_peers(name, "classify", TEXTS)]
    np.testing.assert_allclose(margins, expected, rtol=0, atol=1e-4)


def test_masks(ask_peers):
    name = "FacebookAI/roberta-base"
    texts = ["The capital of France is <mask>.", "Zoë paid $4.50 for a <mask> of tea.", "<mask> is a city."]
    found = tj.load(f"hf:{name}", dtype="float32").fill_masks(texts, candidates=5)
    for [candidates], expected in zip(found, ask_peers(name, "fill", texts), strict=True):
        tokens, probabilities = zip(*expected, strict=True)
        assert tuple(candidate.token for candidate in candidates) == tokens
        logs = np.log([candidate.probability for candidate in candidates])
        np.testing.assert_allclose(logs, np.log(probabilities), rtol=0, atol=1e-4)
