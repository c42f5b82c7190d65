"""BERT's tokenizer from an older folder, which has only a `vocab.txt`: the `tokenizer.json` that it stands for."""

import io
import json

from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.reading import parse_json
from transformer_jax.tokenizers.pipelines import Spec, apply_settings
from transformer_jax.tokenizers.pretrained import ADDED_WORDS, OLD_SETTINGS, PIPELINE, SETTINGS, WORD_PIECES

_CLASSES = ("BertTokenizer", "DistilBertTokenizer")  # others, such as the Japanese one, split words in other ways
_SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}


def with_pipeline(files: dict[str, bytes], folder: epath.Path, model_config: Spec) -> dict[str, bytes]:
    """A tokenizer's files, with a `tokenizer.json` in place of its `vocab.txt`.

    `model_config` is from config.json, which names the tokenizer's class if the tokenizer's own settings do not.
    """
    settings: Spec = {key: value for key, value in model_config.items() if key == "tokenizer_class"}
    for name in OLD_SETTINGS, SETTINGS:
        if name in files:
            stated = parse_json(files[name], folder / name)
            settings |= {key: value for key, value in stated.items() if value is not None}

    try:
        lines = io.StringIO(files[WORD_PIECES].decode(), newline=None)
    except UnicodeDecodeError as error:
        raise InputError(f"{folder / WORD_PIECES} is damaged: {error}") from None
    ids = {line.removesuffix("\n"): index for index, line in enumerate(lines)}
    special = {key: _spelling(settings.get(key, usual)) for key, usual in _SPECIAL_TOKENS.items()}

    needs_pipeline = f"needs a {PIPELINE}, which transformers writes with save_pretrained"
    class_name = str(settings.get("tokenizer_class", _CLASSES[0]))
    if class_name.removesuffix("Fast") not in _CLASSES:
        raise InputError(f"{folder}: the tokenizer_class {class_name} {needs_pipeline}")
    added = [*settings.get("added_tokens_decoder", {}).values(), *settings.get("additional_special_tokens", ())]
    if (folder / ADDED_WORDS).exists() or set(map(_spelling, added)) - set(special.values()):
        raise InputError(f"{folder}: a tokenizer with added tokens {needs_pipeline}")
    if missing := [piece for piece in special.values() if piece not in ids]:
        raise InputError(f"{folder / WORD_PIECES} lacks {missing[0]}")

    pipeline = _pipeline(ids, special)
    apply_settings(pipeline, settings)
    others = {name: content for name, content in files.items() if name != WORD_PIECES}
    return others | {PIPELINE: json.dumps(pipeline, ensure_ascii=False).encode()}


def _spelling(token: str | Spec) -> str:
    return token["content"] if isinstance(token, dict) else token


def _pipeline(ids: dict[str, int], special: dict[str, str]) -> Spec:
    """The pipeline with BERT's default settings."""
    as_written = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[piece], "content": piece, **as_written} for piece in special.values()],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": [special["cls_token"], ids[special["cls_token"]]],
            "sep": [special["sep_token"], ids[special["sep_token"]]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": special["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
