"""What transformers makes of a translator's folder, told nothing but the texts. It runs in the peers' Python.

Usage: ask_translator.py REQUEST.json ANSWER.pickle. The request has `folders`, `texts` and options to `generate`.
"""

import json
import pickle
import sys
from pathlib import Path

import torch
import transformers as tf


@torch.no_grad()
def ask(folder, texts, options):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    answers = []
    for text in texts:
        source = tokenizer(text, return_tensors="pt").input_ids
        limit = source.shape[1] + options["extra_length"]
        output = model.generate(source, num_beams=1, max_new_tokens=limit, **options["generate"])
        answers.append(
            {
                "input_ids": source.numpy(),
                "decoder_input_ids": output[:, :-1].numpy(),
                "logits": model(input_ids=source, decoder_input_ids=output[:, :-1]).logits.numpy(),
                "text": tokenizer.decode(output[0], skip_special_tokens=True),
            }
        )
    return answers


def main(request_file, answer_file):
    request = json.loads(Path(request_file).read_text())
    answers = [ask(folder, request["texts"], request) for folder in request["folders"]]
    Path(answer_file).write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
