"""A real chat model beside transformers. PEER_PYTHON names a Python that has it."""

import json
import os
import pickle
import subprocess

import numpy as np
import pytest

import transformer_jax as tj
from tests.support import ROOT
from transformer_jax.engine.prefix_cache import PrefixCache

PEER = os.environ.get("PEER_PYTHON")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about it.",
    "\nIs 2 < 3? Answer in French: é 😀",
    "Bye!",
]
MAX_TOKENS = 40


@pytest.mark.slow
@pytest.mark.skipif(not PEER, reason="set PEER_PYTHON to a Python with torch and transformers")
def test_a_conversation_has_the_ids_the_logits_and_the_greedy_replies_of_transformers(tmp_path, monkeypatch):
    questions = tmp_path / "questions.json"
    answer = tmp_path / "answer.pickle"
    questions.write_text(json.dumps(QUESTIONS))
    script = ROOT / "tests" / "golden" / "ask_peer_chat.py"
    subprocess.run([PEER, script, NAME, questions, str(MAX_TOKENS), answer], check=True)

    seen = {}
    read = PrefixCache.read

    def recording_read(self, module, variables, tokens, slots):
        logits, cache = read(self, module, variables, tokens, slots)
        seen.update(prompt=tokens, logits=np.array(logits[0]))
        return logits, cache

    monkeypatch.setattr(PrefixCache, "read", recording_read)
    model = tj.load(f"hf:{NAME}", dtype="float32")
    messages = []
    for question, expected in zip(QUESTIONS, pickle.loads(answer.read_bytes()), strict=True):
        messages.append({"role": "user", "content": question})
        reply = model.chat(messages, MAX_TOKENS, temperature=0)
        assert seen["prompt"] == expected["prompt"]
        logits = seen["logits"][: len(expected["logits"])]
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
        assert reply == expected["reply"]
        messages.append({"role": "assistant", "content": reply})
