"""The tokens that transformers generates with a translator's folder and its own settings. It runs in the peers' Python.

Usage: ask_generate.py REQUEST.json ANSWER.json. The request has `folders` and `texts`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf


@torch.no_grad()
def ask(folder, texts):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    return [model.generate(tokenizer(text, return_tensors="pt").input_ids)[0, 1:].tolist() for text in texts]


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([ask(folder, request["texts"]) for folder in request["folders"]]))
