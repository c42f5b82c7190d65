"""What the makers share: small tokenizers, and `make`, which writes one golden folder."""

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

GOLDEN = Path(__file__).parents[1]
VOCAB, KEPT = 96, 20  # logits are kept for the last KEPT positions
ENGLISH = ["The cat sat on the mat.", "A dog runs in the park, and the cat doesn't!", "Is 12 < 3/4 > x? A café."]
GERMAN = ["Die Katze saß auf der Matte.", "Ein Hund läuft im Park, und die Katze nicht!"]
ENDS = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24, **ENDS}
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


def sentence_piece(lines, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=50,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **options,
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
    """Writes the model with random weights, its tokenizer, its logits and its token ids."""
    folder = save_random(name, model, write_tokenizer, dtype, edit, **save_options)
    save_logits(folder, type(model).from_pretrained(folder, dtype=torch.float32).eval(), length)
    save_tokens(folder, [*TEXTS, GERMAN[0], ">>de<< A cat"] if name == "marian" else TEXTS)
    return folder


def save_random(name, model, write_tokenizer, dtype=torch.float32, edit=dict, **save_options):
    """`edit` changes config.json."""
    folder = GOLDEN / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if "embed_positions" not in key or model.config.model_type != "marian":  # its sinusoids
                tensor.copy_(0.3 * torch.randn_like(tensor) + ("norm" in key.lower() or "ln_" in key))
    model.to(dtype).save_pretrained(folder, **save_options)
    (folder / "generation_config.json").unlink(missing_ok=True)
    config = edit(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    write_tokenizer(folder)
    return folder


def save_logits(folder, model, length=KEPT, first_token=0):
    inputs = {"input_ids": torch.randint(first_token, VOCAB, (1, length))}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(first_token, VOCAB, (1, KEPT - 3))
    if model.config.model_type == "bert":
        inputs["token_type_ids"] = torch.randint(2, (1, length))
    with torch.no_grad():
        logits = model(**inputs).logits[:, -KEPT:].numpy()
    np.savez_compressed(folder / "logits.npz", logits=logits, **{k: v.int().numpy() for k, v in inputs.items()})


def save_tokens(folder, texts=TEXTS):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, add_special_tokens=False).input_ids
    expected = {
        "texts": texts,
        "ids": ids,
        "target_ids": tokenizer(text_target=texts, add_special_tokens=False).input_ids,
        "decoded": tokenizer.batch_decode(ids, skip_special_tokens=True),
    }
    (folder / "tokens.json").write_text(json.dumps(expected) + "\n")
