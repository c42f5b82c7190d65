"""`Model.score` beside lm-evaluation-harness. PEER_PYTHON names a Python that has it."""

import json
import os
import subprocess

import pytest

import transformer_jax as tj
from tests.support import ROOT

PEER = os.environ.get("PEER_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with lm-eval[hf]")]

MODEL = "distilbert/distilgpt2"
PAIRS = [
    ("The cat sat on the", " floor"),
    ("The cat sat on the ", "moon, and looked down."),
    ("The United States of", " America"),
    ("one, two, three, one, two, three, one,", " two, three,"),
    ("", "Once upon a time"),
    ("", " with a space first"),
    ("Question: why?\nAnswer:\n\n", "Because."),
    ("Spaces end this.  ", ""),
    ("She was wal", "king home at night"),  # a token spans the boundary
    ("Zoë paid €4 🙂", " for 日本茶."),
    (" ".join(f"Line {number} is here." for number in range(300)), " Line 300 is here."),  # too long
]


def test_scores_are_the_harnesss_loglikelihood(tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps(PAIRS))
    script = ROOT / "tests" / "golden" / "ask_harness.py"
    subprocess.run([PEER, script, MODEL, tmp_path / "pairs.json", tmp_path / "answer.json"], check=True)
    log_probs, are_greedy = zip(*json.loads((tmp_path / "answer.json").read_text()), strict=True)

    scores = tj.load(f"hf:{MODEL}", dtype="float32").score(*zip(*PAIRS, strict=True))
    assert [score.log_prob for score in scores] == pytest.approx(log_probs, abs=1e-3)
    assert tuple(score.is_greedy for score in scores) == are_greedy
    assert set(are_greedy) == {True, False}
