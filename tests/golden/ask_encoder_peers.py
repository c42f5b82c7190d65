"""What transformers and sentence-transformers make of some texts: `ask_encoder_peers.py FOLDER JOB TEXTS ANSWER`.

TEXTS and ANSWER are JSON files. The job is "embed", "classify" or "fill".
"""

import json
import sys
from pathlib import Path

import transformers


def embed(folder, texts):
    import sentence_transformers

    return sentence_transformers.SentenceTransformer(folder).encode(texts).tolist()


def classify(folder, texts):
    """The logits of each text or pair, by label."""
    pipeline = transformers.pipeline("text-classification", folder, top_k=None, function_to_apply="none")
    inputs = [text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]} for text in texts]
    return [{entry["label"]: entry["score"] for entry in pipeline([item], truncation=True)[0]} for item in inputs]


def fill(folder, texts):
    """The five likeliest tokens for the one mask of each text, each with its probability."""
    pipeline = transformers.pipeline("fill-mask", folder)
    return [[[entry["token"], entry["score"]] for entry in pipeline(text)] for text in texts]


if __name__ == "__main__":
    folder, job, texts, answer = sys.argv[1:]
    ask = {"embed": embed, "classify": classify, "fill": fill}[job]
    Path(answer).write_text(json.dumps(ask(folder, json.loads(Path(texts).read_text()))))
