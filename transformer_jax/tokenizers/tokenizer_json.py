"""The tokenizer of most Hugging Face models: a `tokenizer.json`, run by the tokenizers library."""

import functools
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.tokenizers import pipelines
from transformer_jax.tokenizers.base import SPACE_MARK
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.markers import MarkerEncoder
from transformer_jax.tokenizers.pretrained import PIPELINE, PretrainedTokenizer

FALLBACK_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# GPT-2's spelling of the 256 bytes: the printable ones as themselves, and the others from U+0100 on.
BYTE_LEVEL_BYTES = frozenset(map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]))


class PipelineTokenizer(PretrainedTokenizer):
    """A tokenizer that runs the pipeline of a `tokenizer.json`: normaliser, pre-tokeniser, model and decoder."""

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        super().__init__(files, folder, conventions)
        spec = self._json(PIPELINE)
        try:
            self._amend(spec)
            self.added_tokens = {token["content"]: token["id"] for token in spec["added_tokens"]}
            self._special = {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}
            original_names = pipelines.hide_special_pieces(spec, self._special)
            if conventions:  # format 2 took the file as it is
                pipelines.drop_special_merges(spec, self._special)
            lost_its_template = original_names and not conventions  # as a unigram model did in format 2
            template = None if lost_its_template else pipelines.template(spec)
            self.pair_separator, self.second_text_type = pipelines.pair_template(spec)
            self.cuts_start = pipelines.truncation_side(spec, self._settings) == "left"
            self._pipeline, self._encode_options = pipelines.compiled(spec)
            ids = {original_names.get(piece, piece): i for piece, i in self._pipeline.get_vocab().items()}
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{folder / PIPELINE} is damaged: {error!r}") from None
        self._set_vocabulary(ids, template, self._special.values())
        self.unknown_id = spec["model"].get("unk_id", ids.get(spec["model"].get("unk_token")))
        self._is_bpe = "merges" in spec["model"]
        self._is_byte_level = (spec.get("decoder") or {}).get("type") == "ByteLevel"
        self.knows_every_character = self._has_every_byte(spec, ids.keys())

    def _has_every_byte(self, spec: pipelines.Spec, pieces: Set[str]) -> bool:
        """Whether any text can be spelt in bytes. Preparing a corpus then need not search it for unknown characters."""
        if spec["model"].get("byte_fallback"):
            return self.unknown_id is not None and pieces >= FALLBACK_BYTES
        drops_nothing = spec.get("normalizer") in (None, {"type": "NFC"})
        return self._is_byte_level and drops_nothing and pieces >= BYTE_LEVEL_BYTES

    def _amend(self, spec: pipelines.Spec) -> None:
        if not self.conventions:  # format 2 took the file as it is
            return
        pipelines.apply_settings(spec, self._settings)
        if self.conventions.clean_sources:  # `clean_source` does it instead, and spares the targets
            steps = pipelines.without_cleaning(spec.get("normalizer"))
            spec["normalizer"] = {"type": "Sequence", "normalizers": steps} if steps else None

    def _may_be_special(self, piece: str) -> bool:
        return piece in self._special

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(encoding.ids) for encoding in self._encodings(texts)]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._encodings(texts)
        if encodings and hasattr(encodings[0], "ids_dlpack"):  # tokenizers 1.0 and later
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _encodings(self, texts: Sequence[str]) -> list[Any]:
        return self._pipeline.encode_batch(list(texts), add_special_tokens=False, **self._encode_options)

    def encode_with_special_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        encoder = self._special_encoder
        return [encoder.encode(text, encoder.find(text)) for text in texts]

    @property
    def special_names(self) -> dict[str, int]:
        return self._special

    @functools.cached_property
    def _special_encoder(self) -> MarkerEncoder:
        return self.marker_encoder(self._special)

    def marker_encoder(self, names: Iterable[str]) -> MarkerEncoder:
        """An encoder that reads those of the added tokens where it is told to, and nowhere else."""
        return MarkerEncoder(self.amended_pipeline(), {name: self._ids[name] for name in names})

    def amended_pipeline(self) -> pipelines.Spec:
        """The content of tokenizer.json, with the changes that its settings make."""
        spec = self._json(PIPELINE)
        self._amend(spec)
        return spec

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = [self._pipeline.decode(self._text_ids(ids)) for ids in sequences]
        if self._is_bpe:  # transformers cleans up no spaces after byte-pair encoding
            return texts
        return [self._clean_up_spaces(text) for text in texts]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        pieces = super().pieces(ids)
        if self._is_byte_level:
            # Byte-level pieces are unreadable outside ASCII, so those that are whole characters are shown as text.
            for index, text in enumerate(self.decode([[i] for i in ids])):
                if text and "\ufffd" not in text:
                    pieces[index] = text.replace(" ", SPACE_MARK)
        return pieces
