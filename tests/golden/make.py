"""Remakes the folders beside it: tiny random models saved by transformers, with its logits and token ids.

Run it with a Python that has torch and transformers 5: `$PEER_PYTHON tests/golden/make.py`.
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers as tf
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

HERE = Path(__file__).parent
VOCAB, KEPT = 96, 20  # logits are kept for the last KEPT positions
ENGLISH = ["The cat sat on the mat.", "A dog runs in the park, and the cat doesn't!", "Is 12 < 3/4 > x? A café."]
GERMAN = ["Die Katze saß auf der Matte.", "Ein Hund läuft im Park, und die Katze nicht!"]
TEXTS = ["The cat runs in a café , doesn't it ?", "Is 34 < 12?", "", "the  dog"]


def trained(model, trainer, **stages):
    tokenizer = tokenizers.Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.train_from_iterator(ENGLISH, trainer)
    return tokenizer


def byte_level(folder, bos=False):
    names = {"bos_token": "<s>", "eos_token": "</s>"} if bos else {"eos_token": "<|endoftext|>"}
    tokenizer = trained(
        models.BPE(),
        trainers.BpeTrainer(vocab_size=60, special_tokens=list(names.values())),
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoder=decoders.ByteLevel(),
    )
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)


def word_piece(folder):
    tokenizer = trained(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=80, special_tokens=["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]),
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
    )
    tf.BertTokenizer(vocab=tokenizer.get_vocab()).save_pretrained(folder)


def sentence_piece(lines):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=50,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [(processor.id_to_piece(i), processor.get_score(i)) for i in range(3, processor.vocab_size())]
    return model.getvalue(), pieces


def unigram(folder):
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *sentence_piece(ENGLISH)[1], ("<extra_id_0>", 0.0)]
    tf.T5Tokenizer(vocab=vocab, extra_ids=1, clean_up_tokenization_spaces=True).save_pretrained(folder)


def two_languages(folder):
    pieces = {"</s>": None, "<unk>": None, ">>de<<": None}
    for name, lines in (("source.spm", ENGLISH), ("target.spm", GERMAN)):
        model, own = sentence_piece(lines)
        (folder / name).write_bytes(model)
        pieces |= dict(own)
    ids = {piece: i for i, piece in enumerate(pieces)} | {"<pad>": VOCAB - 1}
    assert len(ids) <= VOCAB
    (folder / "vocab.json").write_text(json.dumps(ids))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "MarianTokenizer"}))


def make(name, model, write_tokenizer, length=KEPT, dtype=torch.float32, edit=dict, **save_options):
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if "embed_positions" not in key:  # Marian's sinusoids
                tensor.copy_(0.3 * torch.randn_like(tensor) + ("norm" in key.lower() or "ln_" in key))
    model.to(dtype).save_pretrained(folder, **save_options)
    (folder / "generation_config.json").unlink(missing_ok=True)
    config = edit(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    write_tokenizer(folder)

    model = type(model).from_pretrained(folder, dtype=torch.float32).eval()
    inputs = {"input_ids": torch.randint(VOCAB, (1, length))}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(VOCAB, (1, KEPT - 3))
    if model.config.model_type == "bert":
        inputs["token_type_ids"] = torch.randint(2, (1, length))
    with torch.no_grad():
        logits = model(**inputs).logits[:, -KEPT:].numpy()
    np.savez_compressed(folder / "logits.npz", logits=logits, **{k: v.int().numpy() for k, v in inputs.items()})

    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    texts = [*TEXTS, GERMAN[0], ">>de<< A cat"] if name == "marian" else TEXTS
    ids = tokenizer(texts, add_special_tokens=False).input_ids
    expected = {
        "texts": texts,
        "ids": ids,
        "target_ids": tokenizer(text_target=texts, add_special_tokens=False).input_ids,
        "decoded": tokenizer.batch_decode(ids, skip_special_tokens=True),
    }
    (folder / "tokens.json").write_text(json.dumps(expected) + "\n")


def untied(model):
    """Version 5 ties every new T5, and unties one only when its file holds a different head."""
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def like_flan(config):
    """Flan's config.json comes from version 4, which had other keys for the head and the activation."""
    dropped = ("scale_decoder_outputs", "dense_act_fn", "is_gated_act")
    return {key: value for key, value in config.items() if key not in dropped} | {"tie_word_embeddings": False}


def main():
    ends = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0}
    gpt2 = tf.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=32, layer_norm_epsilon=0.01, **ends)
    make("gpt2", tf.GPT2LMHeadModel(gpt2), byte_level)

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24, **ends}
    llama = tf.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, rms_norm_eps=0.01, **sizes)
    make("llama-tied", tf.LlamaForCausalLM(llama), byte_level, dtype=torch.bfloat16, max_shard_size="5KB")
    llama = tf.LlamaConfig(head_dim=8, attention_bias=True, mlp_bias=True, rope_theta=500_000.0, **sizes)
    make("llama-long", tf.LlamaForCausalLM(llama), lambda f: byte_level(f, bos=True), 2001, torch.float16)

    bert = tf.BertConfig(max_position_embeddings=32, layer_norm_eps=0.01, **sizes)
    make("bert", tf.BertForMaskedLM(bert), word_piece)

    sides = {f"{s}_{k}": v for s in ("encoder", "decoder") for k, v in (("attention_heads", 2), ("ffn_dim", 24))}
    pad = {"pad_token_id": VOCAB - 1, "decoder_start_token_id": VOCAB - 1}
    layers = {"encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 32}
    marian = tf.MarianConfig(
        d_model=16, activation_function="swish", scale_embedding=True, **layers, **sides, **pad, **ends
    )
    make("marian", tf.MarianMTModel(marian), two_languages)

    sizes = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 6, "num_heads": 2, "d_ff": 24, "decoder_start_token_id": 0}
    sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 14}
    make("t5", tf.T5ForConditionalGeneration(tf.T5Config(num_layers=2, **sizes)), unigram)
    sizes |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_layers": 1, "num_decoder_layers": 2}
    make("t5-v1.1", untied(tf.T5ForConditionalGeneration(tf.T5Config(**sizes))), unigram)
    make("flan-t5", untied(tf.T5ForConditionalGeneration(tf.T5Config(**sizes))), unigram, edit=like_flan)


if __name__ == "__main__":
    main()
