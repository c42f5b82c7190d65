"""What transformers makes of several decoders' folders. The slow tests run it in the peers' Python.

Usage: ask_decoders.py TEXT FOLDER... It writes answer.npz into each folder: the text's ids, their logits, and the
greedy text that follows, under the folder's own generation settings.
"""

import sys

import numpy as np
import torch
import transformers as tf


@torch.no_grad()
def answer(folder, text):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # the default attention has no soft cap
    model, loading = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    ids = tokenizer(text, return_tensors="pt").input_ids
    whole = tokenizer.decode(model.generate(ids, do_sample=False)[0])
    greedy = whole.removeprefix(tokenizer.decode(ids[0]))
    return {"input_ids": ids.numpy(), "logits": model(ids).logits.numpy(), "greedy": greedy}


if __name__ == "__main__":
    for folder in sys.argv[2:]:
        np.savez(f"{folder}/answer.npz", **answer(folder, sys.argv[1]))
