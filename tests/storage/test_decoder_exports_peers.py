"""Our exports of Llama's relatives, run by transformers. PEER_PYTHON names a Python that has it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.golden.own_decoders import OWN_DECODERS, own_decoder
from tests.golden.own_models import logits
from tests.storage.test_decoder_families import GOLDEN, NAMES, golden
from transformer_jax.storage.model_io import export_model

PEER = os.environ.get("PEER_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with transformers")]

PROMPT = "The cat sat on the mat."  # the golden folders' own, and longer than every window


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A folder of all the exports, each with transformers' answer."""
    root = tmp_path_factory.mktemp("exports")
    models = {f"imported-{name}": golden(name) for name in NAMES}
    models |= {f"own-{name}": own_decoder(name) for name in OWN_DECODERS}
    for name, saved in models.items():
        export_model(saved, root / name, "huggingface")
    script = Path(__file__).parents[1] / "golden" / "ask_decoders.py"
    subprocess.run([PEER, script, PROMPT, *root.iterdir()], check=True)
    return root


def assert_same_ids_and_logits(saved, answer):
    tokenizer = saved.tokenizer
    start = [tokenizer.start_id] if tokenizer.prompts_need_start else []
    assert answer["input_ids"].tolist() == [start + tokenizer.encode([PROMPT])[0]]
    assert answer["input_ids"].size > (saved.config.window or 0)
    np.testing.assert_allclose(logits(saved, answer), answer["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_an_imported_model_goes_out_with_its_logits_and_greedy_text(name, exports):
    answer = np.load(exports / f"imported-{name}" / "answer.npz")
    assert_same_ids_and_logits(golden(name), answer)
    assert answer["greedy"].item() == json.loads((GOLDEN / name / "greedy.json").read_text())["text"]


@pytest.mark.parametrize("name", OWN_DECODERS)
def test_a_model_from_scratch_goes_out_with_our_ids_and_logits(name, exports):
    assert_same_ids_and_logits(own_decoder(name), np.load(exports / f"own-{name}" / "answer.npz"))
