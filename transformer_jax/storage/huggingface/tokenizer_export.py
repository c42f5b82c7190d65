"""A tokenizer as the files that transformers loads."""

import base64
from typing import Any

from transformer_jax.storage.huggingface.folder_layout import json_bytes
from transformer_jax.tokenizers import conventions, pipelines
from transformer_jax.tokenizers.base import SPACE_MARK, Tokenizer, pattern_of
from transformer_jax.tokenizers.pretrained import PIPELINE, SETTINGS
from transformer_jax.tokenizers.trained import LANGUAGE_TAG, MASK, SentencePieceTokenizer


def original_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The files that a pretrained tokenizer came from."""
    return {name: content for name, content in tokenizer.files().items() if name != conventions.FILE}


class ConvertedTokenizer:
    """A SentencePiece tokenizer as a tokenizer.json that gives the same ids, and its tokenizer_config.json.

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
        end = (end_name, tokenizer.end_id)
        self._pipeline: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [_added_token(names[token], token) for token in sorted(tokenizer.special_ids)],
            "normalizer": normalizer,
            "pre_tokenizer": _symbol_splitter(tokenizer),
            "post_processor": pipelines.template_processor(end, end, marks_start, marks_end),
            "decoder": decoder,
            "model": _model(tokenizer, self.vocabulary),
        }

    def add_pad_token(self, name: str, token: int) -> None:
        """Pads with a new token in place of the end token."""
        self.vocabulary[name] = token
        if self._pipeline["model"]["type"] == "Unigram":
            self._pipeline["model"]["vocab"].append((name, 0.0))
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
    normalizers = _own_normalizers(tokenizer) + normalizers
    return {"type": "Sequence", "normalizers": normalizers}, {"type": "Sequence", "decoders": decoders}


def _own_normalizers(tokenizer: SentencePieceTokenizer) -> list[dict[str, Any]]:
    """What a SentencePiece model from elsewhere does to a text first. Those that we train do nothing."""
    spec = tokenizer.proto.normalizer_spec
    normalizers: list[dict[str, Any]] = []
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if spec.remove_extra_whitespaces:
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z| (?= )"}, "content": ""})
    return normalizers


def _model(tokenizer: SentencePieceTokenizer, vocabulary: dict[str, int]) -> dict[str, Any]:
    processor = tokenizer.processor
    byte_fallback = tokenizer.knows_every_character
    if tokenizer.model_type == "unigram":
        scored = [(name, processor.get_score(token)) for name, token in vocabulary.items()]
        return {"type": "Unigram", "unk_id": processor.unk_id(), "byte_fallback": byte_fallback, "vocab": scored}
    model = {
        "type": "BPE",
        "unk_token": processor.id_to_piece(processor.unk_id()),
        "byte_fallback": byte_fallback,
        "vocab": vocabulary,
        "merges": _merges(tokenizer),
    }
    if tokenizer.symbols:
        model["ignore_merges"] = True  # so a symbol that was cut out is looked up whole
    return model if byte_fallback else model | {"fuse_unk": True}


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


def _symbol_splitter(tokenizer: SentencePieceTokenizer) -> dict[str, Any] | None:
    """The pre-tokeniser that cuts out the symbols. As added tokens, they would give what follows a leading space."""
    if not tokenizer.symbols:
        return None
    pattern = {"Regex": pattern_of(tokenizer.symbols).pattern}
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}


def _merges(tokenizer: SentencePieceTokenizer) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the best token, so every split of a token is a merge."""
    scores = {name: tokenizer.processor.get_score(token) for name, token in tokenizer.text_pieces.items()}
    best_first = sorted(scores, key=lambda name: -scores[name])
    splits = ((name[:cut], name[cut:]) for name in best_first for cut in range(1, len(name)))
    return [(left, right) for left, right in splits if left in scores and right in scores]
