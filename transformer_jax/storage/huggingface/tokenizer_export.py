"""A tokenizer as the files that transformers loads."""

from typing import Any

from transformer_jax.storage.huggingface.folder_layout import json_bytes
from transformer_jax.tokenizers import conventions
from transformer_jax.tokenizers.base import SPACE_MARK, Tokenizer
from transformer_jax.tokenizers.pretrained import PIPELINE, SETTINGS
from transformer_jax.tokenizers.trained import LANGUAGE_TAG, MASK, SentencePieceTokenizer


def original_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files that a pretrained tokenizer came from."""
    return {name: content for name, content in tokenizer.files().items() if name != conventions.FILE}


class ConvertedTokenizer:
    """Our SentencePiece tokenizer as a tokenizer.json with the same byte-pair encoding, and its tokenizer_config.json.

    `marks_start` and `marks_end` say at which ends of a text the model was trained to see the end token.
    """

    def __init__(
        self, tokenizer: SentencePieceTokenizer, max_length: int, *, marks_start: bool, marks_end: bool
    ) -> None:
        names = tokenizer.pieces(range(tokenizer.vocab_size))
        self.vocabulary = {name: token for token, name in enumerate(names)}
        self.extra_files: dict[str, bytes] = {}

        end_name = names[tokenizer.end_id]
        unknown_name = names[tokenizer.processor.unk_id()]
        self._settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": end_name,
            "pad_token": end_name,
            "unk_token": unknown_name,
            "model_max_length": max_length,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        if tokenizer.mask_id is not None:
            self._settings["mask_token"] = MASK
        if marks_start:
            self._settings["bos_token"] = end_name

        normalizer, decoder = _space_handling(tokenizer)
        self._pipeline: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [_added_token(names[token], token) for token in sorted(tokenizer.special_ids)],
            "normalizer": normalizer,
            "pre_tokenizer": None,
            "post_processor": _template(end_name, tokenizer.end_id, marks_start, marks_end),
            "decoder": decoder,
            "model": {
                "type": "BPE",
                "unk_token": unknown_name,
                "byte_fallback": True,
                "vocab": self.vocabulary,
                "merges": _merges(tokenizer, self.vocabulary),
            },
        }

    def add_pad_token(self, name: str, token: int) -> None:
        """Pads with a new token in place of the end token."""
        self.vocabulary[name] = token
        self._settings["pad_token"] = name
        self._pipeline["added_tokens"].append(_added_token(name, token))

    def files(self) -> dict[str, bytes]:
        return self.extra_files | {PIPELINE: json_bytes(self._pipeline), SETTINGS: json_bytes(self._settings)}


def _space_handling(tokenizer: SentencePieceTokenizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """The normalizer that turns spaces into SentencePiece's mark, and the decoder that turns them back."""
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    adds_leading_space = tokenizer.processor.normalize("a").startswith(SPACE_MARK)
    if adds_leading_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "normalizers": normalizers}, {"type": "Sequence", "decoders": decoders}


def _added_token(name: str, token: int) -> dict[str, Any]:
    is_language_tag = bool(LANGUAGE_TAG.fullmatch(name))
    return {
        "id": token,
        "content": name,
        "special": not is_language_tag,
        "lstrip": name == MASK,  # a mask stands for a token together with the space before it
        "rstrip": is_language_tag,  # a tag takes the space after it
        "single_word": False,
        "normalized": False,
    }


def _merges(tokenizer: SentencePieceTokenizer, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the best token, so every split of a token is a merge."""
    processor = tokenizer.processor
    scores = {
        name: processor.get_score(token)
        for name, token in vocabulary.items()
        if token not in tokenizer.special_ids and not processor.is_byte(token)
    }
    best_first = sorted(scores, key=lambda name: -scores[name])
    splits = ((name[:cut], name[cut:]) for name in best_first for cut in range(1, len(name)))
    return [(left, right) for left, right in splits if left in scores and right in scores]


def _template(end_name: str, end_id: int, marks_start: bool, marks_end: bool) -> dict[str, Any]:
    """The post-processor that puts the end token around a text, and between the two texts of a pair."""
    mark = {"SpecialToken": {"id": end_name, "type_id": 0}}
    before = [mark] if marks_start else []
    after = [mark] if marks_end else []
    first_text = {"Sequence": {"id": "A", "type_id": 0}}
    second_text = {"Sequence": {"id": "B", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [*before, first_text, *after],
        "pair": [*before, first_text, mark, second_text, *after],
        "special_tokens": {end_name: {"id": end_name, "ids": [end_id], "tokens": [end_name]}},
    }
