"""Our SentencePiece tokenizer in the forms that transformers loads."""

import json
from typing import Any

from transformer_jax.data.pretrained_tokenizers import MARIAN_FILES, PIPELINE, SETTINGS
from transformer_jax.data.tokenizer import MASK, SPACE_MARK, SentencePieceTokenizer
from transformer_jax.models import ModelConfig
from transformer_jax.models.config import ZERO_VECTOR


def to_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, ensure_ascii=False, indent=2) + "\n").encode()


def for_marian(tokenizer: SentencePieceTokenizer, config: ModelConfig) -> dict[str, bytes]:
    ids, settings = _ids(tokenizer), _settings(tokenizer, config, "MarianTokenizer")
    if config.start_token == ZERO_VECTOR:
        ids["<pad>"], settings["pad_token"] = config.vocab_size, "<pad>"
    files = dict(zip(MARIAN_FILES, (tokenizer.model, tokenizer.model, to_json(ids)), strict=True))
    return files | {SETTINGS: to_json(settings)}


def as_pipeline(tokenizer: SentencePieceTokenizer, config: ModelConfig) -> dict[str, bytes]:
    """The same byte-pair encoding as a tokenizer.json."""
    ids, settings = _ids(tokenizer), _settings(tokenizer, config, "PreTrainedTokenizerFast")
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if tokenizer.processor.normalize("a").startswith(SPACE_MARK):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    flags = {"special": True, "single_word": False, "rstrip": False, "normalized": False}
    pipeline = {
        "version": "1.0",
        # A mask stands for a piece together with the space before it.
        "added_tokens": [
            {"id": i, "content": name, "lstrip": name == MASK, **flags}
            for name, i in ids.items()
            if i in tokenizer.special_ids
        ],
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
    if tokenizer.mask_id is not None:
        settings["mask_token"] = MASK
    if config.kind != "encoder-decoder":
        settings["bos_token"] = settings["eos_token"]
    return {PIPELINE: to_json(pipeline), SETTINGS: to_json(settings)}


def _ids(tokenizer: SentencePieceTokenizer) -> dict[str, int]:
    return {name: i for i, name in enumerate(tokenizer.pieces(range(tokenizer.vocab_size)))}


def _settings(tokenizer: SentencePieceTokenizer, config: ModelConfig, tokenizer_class: str) -> dict[str, Any]:
    end, unknown = tokenizer.pieces([tokenizer.end_id, tokenizer.processor.unk_id()])
    return {
        "tokenizer_class": tokenizer_class,
        "eos_token": end,
        "pad_token": end,
        "unk_token": unknown,
        "model_max_length": config.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }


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
