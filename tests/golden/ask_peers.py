"""What transformers and CTranslate2 make of a Hugging Face folder. The slow tests run it in the peers' Python.

Usage: ask_peers.py FOLDER REQUEST.json ANSWER.pickle. The request has `texts`, and may have `generate` (options for
transformers), `ctranslate2` (options for its translator), `tokenizer` (a class in place of AutoTokenizer) and `score`.
"""

import json
import math
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import transformers as tf

HEADS = {"bert": tf.AutoModelForMaskedLM, "marian": tf.AutoModelForSeq2SeqLM, "t5": tf.AutoModelForSeq2SeqLM}


def generate(model, tokenizer, text, options):
    inputs = tokenizer(text, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, **options)[0]
    new = output if model.config.is_encoder_decoder else output[inputs.input_ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


@torch.no_grad()
def perplexity(model, sequences):
    losses = [model(x, labels=x).loss * (x.shape[1] - 1) for x in (torch.tensor([ids]) for ids in sequences)]
    return math.exp(sum(losses) / sum(len(ids) - 1 for ids in sequences))


def convert_and_translate(folder, tokenizer, texts, options):
    import ctranslate2

    with tempfile.TemporaryDirectory() as converted:
        ctranslate2.converters.TransformersConverter(folder).convert(converted, force=True)
        sources = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in texts]
        results = ctranslate2.Translator(converted).translate_batch(sources, **options)
    return [tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0])) for result in results]


def main(folder, request_file, answer_file):
    request = json.loads(Path(request_file).read_text())
    texts, tokenizer = request["texts"], getattr(tf, request.get("tokenizer", "AutoTokenizer")).from_pretrained(folder)
    head = HEADS.get(tf.AutoConfig.from_pretrained(folder).model_type, tf.AutoModelForCausalLM)
    model, loading = head.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"], loading

    ids = tokenizer(texts).input_ids
    inputs = {"input_ids": ids[:1]}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = [[model.config.decoder_start_token_id, *ids[0][:-1]]]
    with torch.no_grad():
        logits = model.eval()(**{key: torch.tensor(x) for key, x in inputs.items()}).logits.numpy()
    decoded = tokenizer.batch_decode(ids, skip_special_tokens=True)
    answer = {"ids": ids, "decoded": decoded, "inputs": inputs, "logits": logits}
    if "generate" in request:
        answer["generated"] = [generate(model, tokenizer, text, request["generate"]) for text in texts]
    if "score" in request:
        answer["perplexity"] = perplexity(model, [[*row, tokenizer.eos_token_id] for row in ids])
    if tokenizer.chat_template:
        answer["chat"] = tokenizer.apply_chat_template([{"role": "user", "content": texts[0]}], tokenize=False)
    if "ctranslate2" in request:
        answer["ctranslate2"] = convert_and_translate(folder, tokenizer, texts, request["ctranslate2"])
    Path(answer_file).write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
