"""The tokenizers that come with Hugging Face models: `tokenizer.json`, and Marian's two SentencePiece models."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sentencepiece
from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.tokenizers import pipelines
from transformer_jax.tokenizers.base import SPACE_MARK, Tokenizer
from transformer_jax.tokenizers.conventions import IMPORTED, Conventions
from transformer_jax.tokenizers.pipelines import Template

PIPELINE = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
OLD_SETTINGS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
MARIAN_FILES = ("source.spm", "target.spm", "vocab.json")
OPTIONAL_FILES = (OLD_SETTINGS, SETTINGS, CHAT_TEMPLATE)
FILES = (PIPELINE, *MARIAN_FILES, *OPTIONAL_FILES)

# Older folders leave these to the defaults of a class in transformers.
_USUAL_TOKENS = {
    "eos_token": ("</s>", "<|endoftext|>"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("[MASK]",),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
}
_TIDY_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def load(folder: epath.Path, conventions: Conventions | None = IMPORTED) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, or of any folder that holds its `files()`."""
    for kind, names in (MarianTokenizer, MARIAN_FILES), (PipelineTokenizer, (PIPELINE,)):
        if (folder / names[0]).exists():
            present = [name for name in OPTIONAL_FILES if (folder / name).exists()]
            return kind({name: read_bytes(folder / name) for name in (*names, *present)}, folder, conventions)
    raise InputError(
        f"{folder} has no tokenizer: it needs {PIPELINE}, which transformers writes with save_pretrained, "
        f"or Marian's {', '.join(MARIAN_FILES)}"
    )


def read_json(path: epath.PathLike) -> dict[str, Any]:
    return _parse_json(read_bytes(path), path)


def _parse_json(text: bytes, path: epath.PathLike) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object")
    return content


def read_bytes(path: epath.PathLike) -> bytes:
    try:
        return epath.Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


class _Pretrained(Tokenizer):
    """What both kinds share: a vocabulary, and settings that name its special tokens."""

    knows_every_character = False

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        """`folder` is where the files are from, for messages."""
        self.conventions = conventions
        self._files = files
        self._folder = folder
        self._lacking: dict[tuple[str, bool], bool] = {}
        self._settings: dict[str, Any] = {}
        for name in OLD_SETTINGS, SETTINGS:
            if name in files:
                self._settings |= {key: value for key, value in self._json(name).items() if value is not None}

    def _json(self, name: str) -> dict[str, Any]:
        return _parse_json(self._files[name], self._folder / name)

    def _set_vocabulary(self, ids: dict[str, int], template: Template | None, special: Iterable[int] = ()) -> None:
        self._ids = ids
        self._names = {i: name for name, i in ids.items()}
        self.vocab_size = max(ids.values(), default=-1) + 1
        roles = {role: i for role in ("bos_token", *_USUAL_TOKENS) if (i := self._token_id(role)) is not None}
        self.mask_id = roles.get("mask_token")
        self.special_ids = frozenset({*roles.values(), *special})
        if self.conventions:
            self._set_ends(roles, template)
        else:
            self._set_ends_of_format_2(roles, template)

    def _set_ends(self, roles: dict[str, int], template: Template | None) -> None:
        """A text gets the start token that the template adds and no other, as in transformers."""
        before, after = template or ([], [])
        if max(len(before), len(after)) > 1:
            raise InputError(
                f"{self._folder / PIPELINE}: several special tokens at one end of a text are not supported"
            )
        listed = self.generation.get("eos_token_id", [])
        listed = [i for i in (listed if isinstance(listed, list) else [listed]) if i in self._names]
        ends = [*after, *(roles[role] for role in ("eos_token", "sep_token") if role in roles), *listed]
        if not ends:
            raise InputError(f"{self._folder / SETTINGS} must name an eos_token that is in the vocabulary")
        starts = [*before, *(roles[role] for role in ("bos_token", "cls_token") if role in roles), ends[0]]
        self.start_id = starts[0]
        self.end_id = ends[0]
        self._end_ids = tuple(sorted({self.end_id, roles.get("eos_token", self.end_id), *listed}))
        self.prompts_need_start = self.documents_need_start = self.sources_need_start = bool(before)
        self.sources_need_end = template is None or bool(after)

    def _set_ends_of_format_2(self, roles: dict[str, int], template: Template | None) -> None:
        """Runs of that format were trained with these, and go on with them."""
        start, end = ("cls_token", "sep_token") if "cls_token" in roles else ("bos_token", "eos_token")
        if end not in roles:
            raise InputError(f"{self._folder / SETTINGS} must name an {end} that is in the vocabulary")
        self.start_id = roles.get(start, roles[end])
        self.end_id = roles[end]
        self._end_ids = (self.end_id,)
        self.prompts_need_start = template is not None and [*template.before, *template.after][:1] == [self.start_id]

    @property
    def end_ids(self) -> tuple[int, ...]:
        return self._end_ids

    def for_new_run(self) -> Tokenizer:
        conventions = dataclasses.replace(self.conventions or IMPORTED, clean_sources=True)
        return type(self)(self._files, self._folder, conventions)

    def lacks(self, character: str, targets: bool = False) -> bool:
        if (character, targets) not in self._lacking:
            [ids] = self.encode_targets([character]) if targets else self.encode([character])
            if self.unknown_id is not None:
                lost = self.unknown_id in ids
            else:  # left out, whole or some of its bytes
                [text] = self.decode([ids])
                lost = not text.strip() or ("\ufffd" in text and character != "\ufffd")
            self._lacking[character, targets] = lost
        return self._lacking[character, targets]

    def _token_id(self, role: str) -> int | None:
        if token := self._settings.get(role):
            return self._ids.get(token.get("content", "") if isinstance(token, dict) else token)
        return next((self._ids[name] for name in _USUAL_TOKENS.get(role, ()) if self._may_be_special(name)), None)

    def _may_be_special(self, name: str) -> bool:
        return name in self._ids

    def _text_ids(self, ids: Sequence[int]) -> list[int]:
        """A model may have more rows than its tokenizer has pieces, as T5 does."""
        return [i for i in map(int, ids) if i in self._names and i not in self.special_ids]

    def _tidy(self, text: str) -> str:
        if self._settings.get("clean_up_tokenization_spaces"):
            for spaced in _TIDY_SPACES:
                text = text.replace(spaced, spaced.strip())
        return text

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._names.get(int(i), f"<{i}>") for i in ids]

    def files(self) -> dict[str, bytes]:
        return self._files | (self.conventions.files() if self.conventions else {})


class PipelineTokenizer(_Pretrained):
    """A `tokenizer.json`, run by the tokenizers library."""

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        super().__init__(files, folder, conventions)
        spec = self._json(PIPELINE)
        try:
            if conventions:
                pipelines.apply_settings(spec, self._settings)
            if conventions and conventions.clean_sources:  # `clean_source` does it, and spares the targets
                steps = pipelines.without_cleaning(spec.get("normalizer"))
                spec["normalizer"] = {"type": "Sequence", "normalizers": steps} if steps else None
            self._special = {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}
            hidden = pipelines.hide_special_pieces(spec, self._special)
            template = None if hidden and not conventions else pipelines.template(spec)  # format 2 lost a unigram's
            self._pipeline, self._options = pipelines.compiled(spec)
            ids = {hidden.get(name, name): i for name, i in self._pipeline.get_vocab().items()}
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{folder / PIPELINE} is damaged: {error!r}") from None
        self._set_vocabulary(ids, template, self._special.values())
        self.unknown_id = spec["model"].get("unk_id", ids.get(spec["model"].get("unk_token")))
        self._lossless = "merges" in spec["model"]  # transformers tidies no spaces after byte-pair encoding
        self._byte_level = (spec.get("decoder") or {}).get("type") == "ByteLevel"

    def _may_be_special(self, name: str) -> bool:
        return name in self._special

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._pipeline.encode_batch(list(texts), add_special_tokens=False, **self._options)
        return [list(encoding.ids) for encoding in encodings]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = [self._pipeline.decode(self._text_ids(ids)) for ids in sequences]
        return texts if self._lossless else [self._tidy(text) for text in texts]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        if not self._byte_level:
            return super().pieces(ids)
        # The names of byte-level pieces are unreadable outside ASCII, so whole characters are shown as text.
        texts = self.decode([[i] for i in ids])
        return [
            text.replace(" ", SPACE_MARK) if text and "\ufffd" not in text else name
            for text, name in zip(texts, super().pieces(ids), strict=True)
        ]


class MarianTokenizer(_Pretrained):
    """One SentencePiece model cuts each language, and `vocab.json` numbers the pieces of both."""

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        super().__init__(files, folder, conventions)
        if self._settings.get("separate_vocabs"):
            raise InputError(f"{folder / SETTINGS}: separate_vocabs is not supported")
        self._source, self._target = (self._processor(name) for name in MARIAN_FILES[:2])
        ids = self._json("vocab.json")
        if "<unk>" not in ids or not all(isinstance(i, int) for i in ids.values()):
            raise InputError(f"{folder / 'vocab.json'} is damaged: it must number every piece, and <unk>")
        self._set_vocabulary(ids, template=None)
        self.unknown_id = ids["<unk>"]

    def _processor(self, name: str) -> sentencepiece.SentencePieceProcessor:
        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(self._files[name])
        except (RuntimeError, ValueError):
            raise InputError(f"{self._folder / name} is damaged: it is no SentencePiece model") from None
        return processor

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._source, text) for text in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._target, text) for text in texts]

    def _encode(self, processor: sentencepiece.SentencePieceProcessor, text: str) -> list[int]:
        language = re.findall(r"^>>.*?<<", text)  # such as >>fr<<, which picks a multilingual model's target
        pieces = language + processor.encode_as_pieces(text.removeprefix("".join(language)))
        return [self._ids.get(piece, self._ids["<unk>"]) for piece in pieces]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = (self._target.decode_pieces(self.pieces(self._text_ids(ids))) for ids in sequences)
        # A piece of the other language comes back as it is, space mark included.
        return [self._tidy(text.replace(SPACE_MARK, " ").strip()) for text in texts]
