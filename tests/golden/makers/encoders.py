"""The golden encoders beside BERT: each family with its heads, and what transformers and its users make of texts.

It also needs sentence-transformers.
"""

import json

import numpy as np
import sentence_transformers
import tokenizers
import torch
import transformers as tf
from makers.common import ENGLISH, GOLDEN, VOCAB, save_random, save_tokens, sentence_piece, trained, word_piece

SIZES = {"vocab_size": VOCAB, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = SIZES | {"intermediate_size": 12, "max_position_embeddings": 32, "layer_norm_eps": 0.01}
ROBERTA = BERT | {"max_position_embeddings": 34, "type_vocab_size": 1}
DISTILBERT = SIZES | {"hidden_dim": 12, "max_position_embeddings": 32}
LENGTH = 12
LONG = " ".join(ENGLISH * 3)
TEXTS = ["The cat sat.", "A Dog", "", LONG]
PAIRS = [["The cat", "A dog runs."], [LONG, "A dog"], ["A dog", LONG], [LONG, LONG + LONG], [LONG + LONG, LONG]]
FAIRSEQ_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]


def byte_pairs(folder):
    tokenizer = trained(
        tokenizers.models.BPE(),
        tokenizers.trainers.BpeTrainer(vocab_size=80, special_tokens=[*FAIRSEQ_TOKENS, "<mask>"]),
        pre_tokenizer=tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False),
    )
    model = json.loads(tokenizer.to_str())["model"]
    tf.RobertaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"]))).save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 32}\n')  # roberta-base's names no token


def unigram(folder):
    vocab = [*((name, 0.0) for name in FAIRSEQ_TOKENS), *sentence_piece(ENGLISH)[1], ("<mask>", 0.0)]
    tf.XLMRobertaTokenizer(vocab=vocab).save_pretrained(folder)


def word_list(folder):
    """Only a vocab.txt, as in older folders."""
    word_piece(folder)
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("".join(f"{piece}\n" for piece in sorted(ids, key=ids.get)))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}\n')


def make(name, model, write_tokenizer):
    """Writes a folder with `outputs.npz`: random inputs, and the logits or hidden states for them."""
    folder = save_random(f"encoders/{name}", model, write_tokenizer)
    model = type(model).from_pretrained(folder).eval()
    inputs = {"input_ids": torch.randint(4, VOCAB, (1, LENGTH))}  # RoBERTa gives its padding token no position
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.randint(2, (1, LENGTH))
    with torch.no_grad():
        outputs = model(**inputs)[0].numpy()
    np.savez_compressed(folder / "outputs.npz", outputs=outputs, **{k: v.int().numpy() for k, v in inputs.items()})
    save_tokens(folder)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False) + "\n")
    return folder


def save_answers(folder, answers):
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")


def classifier(name, model, write_tokenizer):
    folder = make(name, model, write_tokenizer)
    classify = tf.pipeline("text-classification", str(folder), top_k=None, truncation=True, max_length=32)
    inputs = [*TEXTS, *({"text": first, "text_pair": second} for first, second in PAIRS)]
    scores = [{entry["label"]: entry["score"] for entry in classify([item])[0]} for item in inputs]
    save_answers(folder, {"texts": TEXTS + PAIRS, "scores": scores})


def masked(name, model, write_tokenizer):
    folder = make(name, model, write_tokenizer)
    fill = tf.pipeline("fill-mask", str(folder), top_k=VOCAB)
    text = f"The {fill.tokenizer.mask_token} sat on the {fill.tokenizer.mask_token}."
    given = text.replace(" <mask>", "<mask>")  # the real RoBERTa's mask token takes the space before it
    by_token = [sorted(of_mask, key=lambda entry: entry["token"]) for of_mask in fill(given)]
    probabilities = [[round(entry["score"], 8) for entry in of_mask] for of_mask in by_token]
    save_answers(folder, {"text": text, "probabilities": probabilities})


def embedder(name, model, write_tokenizer, files):
    folder = make(name, model, write_tokenizer)
    for path, content in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(content) + "\n")
    vectors = sentence_transformers.SentenceTransformer(str(folder)).encode(TEXTS)
    save_answers(folder, {"texts": TEXTS, "vectors": vectors.astype(float).round(7).tolist()})


def modules(*names):
    paths = ["", "1_Pooling", "2_Normalize"]
    listed = [
        {"idx": index, "name": str(index), "path": paths[index], "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(names)
    ]
    return {"modules.json": listed}


def labels(*names):
    return {"id2label": dict(enumerate(names))}


def main():
    (GOLDEN / "encoders").mkdir(exist_ok=True)
    masked("roberta", tf.RobertaForMaskedLM(tf.RobertaConfig(**ROBERTA)), byte_pairs)
    masked("xlm-roberta", tf.XLMRobertaForMaskedLM(tf.XLMRobertaConfig(**ROBERTA)), unigram)
    config = tf.DistilBertConfig(**DISTILBERT, activation="relu", sinusoidal_pos_embds=True)
    masked("distilbert", tf.DistilBertForMaskedLM(config), word_piece)

    config = tf.BertConfig(**BERT, num_labels=1, hidden_act="silu")
    classifier("bert-classifier", tf.BertForSequenceClassification(config), word_piece)
    config = tf.RobertaConfig(**ROBERTA, **labels("no", "yes, mostly", "perhaps"), hidden_act="relu")
    classifier("roberta-classifier", tf.RobertaForSequenceClassification(config), byte_pairs)
    config = tf.XLMRobertaConfig(**ROBERTA, num_labels=2, problem_type="regression")
    classifier("xlm-roberta-classifier", tf.XLMRobertaForSequenceClassification(config), unigram)
    config = tf.DistilBertConfig(**DISTILBERT, **labels("b", "a", "c"), problem_type="multi_label_classification")
    classifier("distilbert-classifier", tf.DistilBertForSequenceClassification(config), word_list)

    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    older_layout = modules("Transformer", "Pooling", "Normalize") | {
        "1_Pooling/config.json": {"word_embedding_dimension": 8, **switches},
        "sentence_bert_config.json": {"max_seq_length": 16, "do_lower_case": False},
    }
    embedder("bert-headless", tf.BertModel(tf.BertConfig(**BERT)), word_piece, older_layout)

    modes = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "max"]
    newer_layout = modules("Transformer", "Pooling") | {
        "1_Pooling/config.json": {"embedding_dimension": 8, "pooling_mode": modes, "include_prompt": True},
        "sentence_bert_config.json": {"do_lower_case": True},
        "config_sentence_transformers.json": {
            "prompts": {"query": "The park "},
            "default_prompt_name": "query",
            "truncate_dim": 30,
        },
    }
    embedder("roberta-headless", tf.RobertaModel(tf.RobertaConfig(**ROBERTA)), byte_pairs, newer_layout)
    config = tf.XLMRobertaConfig(**ROBERTA | {"pad_token_id": 3, "max_position_embeddings": 36})
    make("xlm-roberta-headless", tf.XLMRobertaModel(config), unigram)
    embedder("distilbert-headless", tf.DistilBertModel(tf.DistilBertConfig(**DISTILBERT)), word_piece, {})
