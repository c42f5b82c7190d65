"""The golden BART, mBART, mBART-50, M2M-100, NLLB and mT5, each with the tokenizer files of its real folders.

translations.json has, for each, transformers' framed ids, greedy translations and loss in one direction.
"""

import json

import torch
import transformers as tf
from makers.common import ENGLISH, GERMAN, save_logits, save_random, sentence_piece, trained
from makers.t5 import untied
from safetensors.torch import load_file, save_file
from tokenizers import models, pre_tokenizers, trainers
from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES as MBART_CODES

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
SOURCES = ["The cat runs in the park", "A dog sat", "Is 34 < 12 in a café?"]
TARGETS = ["Die Katze", "Ein Hund saß auf der Matte", "nicht im Park"]
MAX_LENGTH = 48
EXTRA_LENGTH = 4  # an output may be this much longer than its source


def sizes(vocab_size, **others):
    sides = {f"{s}_{k}": v for s in ("encoder", "decoder") for k, v in (("attention_heads", 2), ("ffn_dim", 12))}
    layers = {"encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": MAX_LENGTH}
    return {"vocab_size": vocab_size, "d_model": 8, **sides, **layers, **others}


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")


def byte_pairs(pre_tokenizer):
    tokenizer = trained(
        models.BPE(), trainers.BpeTrainer(vocab_size=70, special_tokens=SPECIAL), pre_tokenizer=pre_tokenizer
    )
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {"vocab": tokenizer.get_vocab(), "merges": list(map(tuple, merges))}


def compact(folder):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), separators=(",", ":")) + "\n")


def bart_tokenizer(folder):
    tf.BartTokenizer(**byte_pairs(pre_tokenizers.ByteLevel(add_prefix_space=False))).save_pretrained(folder)
    (folder / "tokenizer_config.json").unlink()
    compact(folder)


def mbart_tokenizer(folder):
    pieces = sentence_piece(ENGLISH + GERMAN)[1]
    vocab = [*((name, 0.0) for name in SPECIAL), *pieces, *((name, 0.0) for name in (*MBART_CODES, "<mask>"))]
    tf.MBartTokenizer(vocab=vocab).save_pretrained(folder)
    (folder / "tokenizer_config.json").unlink()
    compact(folder)


def mbart_50_tokenizer(folder):
    (folder / "sentencepiece.bpe.model").write_bytes(sentence_piece(ENGLISH + GERMAN)[0])
    write_settings(folder, src_lang=None, tgt_lang=None)


def m2m_tokenizer(folder):
    model, pieces = sentence_piece(ENGLISH + GERMAN)
    (folder / "sentencepiece.bpe.model").write_bytes(model)
    names = [*SPECIAL, *sorted(name for name, _ in pieces)]  # not in the model's order
    (folder / "vocab.json").write_text(json.dumps({name: token for token, name in enumerate(names)}))
    codes = tf.models.m2m_100.tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]
    write_settings(folder, additional_special_tokens=[f"__{code}__" for code in codes])


def nllb_tokenizer(folder):
    codes = ["deu_Latn", "dan_Latn", "eng_Latn", "fra_Latn", "zho_Hans", "zho_Hant"]
    tf.NllbTokenizer(**byte_pairs(pre_tokenizers.Metaspace()), additional_special_tokens=codes).save_pretrained(folder)
    write_settings(folder, tokenizer_class="NllbTokenizer", additional_special_tokens=codes)
    compact(folder)


def mt5_tokenizer(folder):
    model = sentence_piece(ENGLISH + GERMAN, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)[0]
    (folder / "spiece.model").write_bytes(model)
    write_settings(folder, extra_ids=0)


def save_translations(folder, model, source_language, target_language):
    languages = {"src_lang": source_language, "tgt_lang": target_language} if source_language else {}
    tokenizer = tf.AutoTokenizer.from_pretrained(folder, **languages)
    options = {}
    if languages:
        [token] = set(tokenizer(text_target="").input_ids) - {tokenizer.eos_token_id}
        options = {
            "decoder_start_token_id" if isinstance(tokenizer, tf.MBartTokenizer) else "forced_bos_token_id": token
        }
    taught = {*tokenizer(text_target="").input_ids} - {*options.values()}
    never = {*tokenizer.all_special_ids, *range(max(tokenizer.get_vocab().values()) + 1, model.config.vocab_size)}
    never = sorted(never - taught - {options.get("forced_bos_token_id")})

    rows = []
    for source, target in zip(SOURCES, TARGETS, strict=True):
        pair = tokenizer(source, text_target=target, return_tensors="pt")
        output = model.generate(
            pair.input_ids,
            max_new_tokens=pair.input_ids.shape[1] + EXTRA_LENGTH,
            suppress_tokens=never,
            forced_eos_token_id=None,
            **options,
        )[0]
        with torch.no_grad():
            log_probs = model(**pair).logits[0].log_softmax(-1).gather(1, pair.labels.T)
        rows.append(
            {
                "source": source,
                "target": target,
                "input_ids": pair.input_ids[0].tolist(),
                "labels": pair.labels[0].tolist(),
                "log_probs": [round(x, 5) for x in log_probs[:, 0].tolist()],
                "greedy_ids": output.tolist(),
                "greedy": tokenizer.decode(output, skip_special_tokens=True),
            }
        )
    assert len({tuple(row["greedy_ids"][:12]) for row in rows}) > 1, f"{folder.name} ignores its source"
    expected = {"source_language": source_language, "target_language": target_language, "pairs": rows}
    (folder / "translations.json").write_text(json.dumps(expected) + "\n")


def sharpen(folder):
    """Larger matrices and smaller biases, without which every source gives one token over and over."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("bias"):
            tensor *= 0.2
        elif ".layers." in name and tensor.ndim == 2:
            gain = 4 if "encoder_attn" in name else 2.5
            # BART's sharper attention would magnify float32's rounding past the tests' tolerance.
            tensor *= 1.5 if folder.name == "bart" and ("q_proj" in name or "k_proj" in name) else gain
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def make(name, model, write_tokenizer, languages=("", ""), edit=dict):
    folder = save_random(name, model, write_tokenizer, edit=edit)
    sharpen(folder)
    model = type(model).from_pretrained(folder).eval()
    save_logits(folder, model, first_token=4)  # M2M-100 gives <pad> no position
    save_translations(folder, model, *languages)


def main():
    torch.manual_seed(0)
    bart = tf.BartConfig(**sizes(96, activation_function="silu"))
    forced = {"forced_bos_token_id": 0}
    make("bart", tf.BartForConditionalGeneration(bart), bart_tokenizer, edit=lambda config: config | forced)

    mbart = tf.MBartConfig(**sizes(96, scale_embedding=True))
    make("mbart", tf.MBartForConditionalGeneration(mbart), mbart_tokenizer, ("fr_XX", "de_DE"))
    mbart = tf.MBartConfig(**sizes(104, activation_function="relu", decoder_start_token_id=2))
    named = {"tokenizer_class": "MBart50Tokenizer"}
    model = tf.MBartForConditionalGeneration(mbart)
    make("mbart-50", model, mbart_50_tokenizer, ("fr_XX", "sl_SI"), edit=lambda config: config | named)

    m2m = tf.M2M100Config(**sizes(160))
    make("m2m-100", tf.M2M100ForConditionalGeneration(m2m), m2m_tokenizer, ("fr", "zu"))
    nllb = tf.M2M100Config(**sizes(96, activation_function="gelu", scale_embedding=False))
    make("nllb", tf.M2M100ForConditionalGeneration(nllb), nllb_tokenizer, ("fra_Latn", "deu_Latn"))

    relative = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 14}
    mt5 = tf.MT5Config(vocab_size=96, d_model=8, d_kv=6, num_heads=2, d_ff=12, num_layers=2, **relative)
    make("mt5", untied(tf.MT5ForConditionalGeneration(mt5)), mt5_tokenizer)
