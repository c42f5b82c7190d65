"""A tokenizer in the forms that transformers loads."""

import json
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig
from transformer_jax.models.model_config import ZERO_VECTOR
from transformer_jax.storage.huggingface import cleaning
from transformer_jax.tokenizers import conventions
from transformer_jax.tokenizers.base import SPACE_MARK, Tokenizer
from transformer_jax.tokenizers.pretrained import MARIAN_FILES, PIPELINE, SETTINGS
from transformer_jax.tokenizers.trained import LANGUAGE_TAG, MASK, SentencePieceTokenizer

PAD = "<pad>"


def to_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, ensure_ascii=False, indent=2) + "\n").encode()


def exported(tokenizer: Tokenizer, config: ModelConfig, marian: bool) -> dict[str, bytes]:
    """The files of any tokenizer, cleaning a translator's sources if we do."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        files = _converted(tokenizer, config, marian)
    elif marian and config.start_token == ZERO_VECTOR:
        raise InputError("Marian cannot have start_token=-1 with a pretrained tokenizer, which has no room for <pad>")
    else:
        files = {name: content for name, content in tokenizer.files().items() if name != conventions.FILE}
    if config.kind == "encoder-decoder" and tokenizer.conventions and tokenizer.conventions.clean_sources:
        for name, clean in (PIPELINE, cleaning.in_pipeline), (MARIAN_FILES[0], cleaning.in_sentencepiece):
            if name in files:
                files[name] = clean(files[name])
    return files


def _converted(tokenizer: SentencePieceTokenizer, config: ModelConfig, marian: bool) -> dict[str, bytes]:
    """AutoTokenizer gets a tokenizer.json even for Marian, whose own class reads any leading >>text<< as one token."""
    ids = {name: i for i, name in enumerate(tokenizer.pieces(range(tokenizer.vocab_size)))}
    settings = _settings(tokenizer, config)
    pipeline = _pipeline(tokenizer, config, ids, settings)
    files = {}
    if marian:
        if config.start_token == ZERO_VECTOR:
            ids[PAD] = config.vocab_size
            settings["pad_token"] = PAD
            pipeline["added_tokens"].append(_added_token(PAD, ids[PAD]))
        files = dict(zip(MARIAN_FILES, (tokenizer.model, tokenizer.model, to_json(ids)), strict=True))
    return files | {PIPELINE: to_json(pipeline), SETTINGS: to_json(settings)}


def _pipeline(
    tokenizer: SentencePieceTokenizer, config: ModelConfig, ids: dict[str, int], settings: dict[str, Any]
) -> dict[str, Any]:
    """The same byte-pair encoding as a tokenizer.json."""
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if tokenizer.processor.normalize("a").startswith(SPACE_MARK):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "version": "1.0",
        "added_tokens": [_added_token(name, i) for name, i in ids.items() if i in tokenizer.special_ids],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "post_processor": _template(config.kind, settings["eos_token"], tokenizer.end_id),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": settings["unk_token"],
            "byte_fallback": True,
            "vocab": ids,
            "merges": _merges(tokenizer, ids),
        },
    }


def _added_token(name: str, token: int) -> dict[str, Any]:
    """A mask stands for a piece together with the space before it. A language tag takes the space after it."""
    tag = bool(LANGUAGE_TAG.fullmatch(name))
    flags = {"special": not tag, "lstrip": name == MASK, "rstrip": tag, "single_word": False, "normalized": False}
    return {"id": token, "content": name, **flags}


def _settings(tokenizer: SentencePieceTokenizer, config: ModelConfig) -> dict[str, Any]:
    end, unknown = tokenizer.pieces([tokenizer.end_id, tokenizer.processor.unk_id()])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "pad_token": end,
        "unk_token": unknown,
        "model_max_length": config.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if tokenizer.mask_id is not None:
        settings["mask_token"] = MASK
    if config.kind != "encoder-decoder":
        settings["bos_token"] = end
    return settings


def _merges(tokenizer: SentencePieceTokenizer, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the best piece, so every split of a piece is a merge."""
    processor = tokenizer.processor
    text = {name: i for name, i in ids.items() if i not in tokenizer.special_ids and not processor.is_byte(i)}
    best_first = sorted(text, key=lambda name: -processor.get_score(text[name]))
    splits = ((name[:cut], name[cut:]) for name in best_first for cut in range(1, len(name)))
    return [(left, right) for left, right in splits if left in text and right in text]


def _template(kind: str, end: str, end_id: int) -> dict[str, Any]:
    """Adds the special tokens that a model of this kind was trained with. Ours start a text with the end token."""
    mark = [{"SpecialToken": {"id": end, "type_id": 0}}]
    before, after = ([] if kind == "encoder-decoder" else mark), ([] if kind == "decoder" else mark)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*before, first, *after],
        "pair": [*before, first, *mark, second, *after],
        "special_tokens": {end: {"id": end, "ids": [end_id], "tokens": [end]}},
    }
