"""The tokenizers that come with Hugging Face models: `tokenizer.json`, and Marian's two SentencePiece models."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sentencepiece
from etils import epath

from transformer_jax.data.tokenizer import SPACE_MARK, Tokenizer
from transformer_jax.errors import InputError

PIPELINE = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
OLD_SETTINGS = "special_tokens_map.json"
MARIAN_FILES = ("source.spm", "target.spm", "vocab.json")
FILES = (PIPELINE, SETTINGS, OLD_SETTINGS, *MARIAN_FILES)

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


def load(folder: epath.Path) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, or of any folder that holds its `files()`."""
    if (folder / MARIAN_FILES[0]).exists():
        return MarianTokenizer(folder)
    if (folder / PIPELINE).exists():
        return PipelineTokenizer(folder)
    raise InputError(
        f"{folder} has no tokenizer: it needs {PIPELINE}, which transformers writes with save_pretrained, "
        f"or Marian's {', '.join(MARIAN_FILES)}"
    )


def read_json(path: epath.PathLike) -> dict[str, Any]:
    try:
        content = json.loads(_read(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object")
    return content


def _read(path: epath.PathLike) -> bytes:
    try:
        return epath.Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


class _Pretrained(Tokenizer):
    """What both kinds share: a vocabulary, and settings that name its special tokens."""

    def __init__(self, folder: epath.Path, names: Iterable[str]) -> None:
        present = [name for name in (OLD_SETTINGS, SETTINGS) if (folder / name).exists()]
        self._files = {name: _read(folder / name) for name in (*names, *present)}
        self._settings = {key: value for name in present for key, value in read_json(folder / name).items() if value}
        self._folder = folder

    def _set_vocabulary(self, ids: dict[str, int], special: Iterable[int] = ()) -> None:
        self._ids, self._names = ids, {i: name for name, i in ids.items()}
        self.vocab_size = max(ids.values(), default=-1) + 1
        roles = {role: i for role in ("bos_token", *_USUAL_TOKENS) if (i := self._token_id(role)) is not None}
        start, end = ("cls_token", "sep_token") if "cls_token" in roles else ("bos_token", "eos_token")
        if end not in roles:
            raise InputError(f"{self._folder / SETTINGS} must name an {end} that is in the vocabulary")
        self.end_id, self.start_id, self.mask_id = roles[end], roles.get(start, roles[end]), roles.get("mask_token")
        self.special_ids = frozenset({*roles.values(), *special})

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
        return dict(self._files)


class PipelineTokenizer(_Pretrained):
    """A `tokenizer.json`, run by the tokenizers library."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(folder, [PIPELINE])
        spec: dict[str, Any] = read_json(folder / PIPELINE) | {"padding": None, "truncation": None}
        try:
            self._special = {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}
            hidden = _hide_special_pieces(spec, self._special)
            self._pipeline, self._options = _compile(spec)
            ids = {hidden.get(name, name): i for name, i in self._pipeline.get_vocab().items()}
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{folder / PIPELINE} is damaged: {error!r}") from None
        self._set_vocabulary(ids, self._special.values())
        self.prompts_need_start = list(self._pipeline.encode("").ids)[:1] == [self.start_id]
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


def _hide_special_pieces(spec: dict[str, Any], special: dict[str, int]) -> dict[str, str]:
    """A unigram model would find its own `</s>` in the text, but never a name with a space. Returns the old names."""
    vocabulary = spec["model"]["vocab"]
    if not isinstance(vocabulary, list):
        return {}
    hidden = {name: f"special {name}" for name in special}
    for piece in vocabulary:
        piece[0] = hidden.get(piece[0], piece[0])
    for token in spec["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    spec["post_processor"] = None  # it refers to the old names
    return {new: old for old, new in hidden.items()}


def _compile(spec: dict[str, Any]) -> tuple[Any, dict[str, bool]]:
    """A pipeline, and the options that make it read special tokens as plain text. Version 1 changed both."""
    import tokenizers

    pipeline: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if hasattr(pipeline, "compile"):
        return pipeline.compile(), {"encode_special_tokens": True}
    pipeline.encode_special_tokens = True
    return pipeline, {}


class MarianTokenizer(_Pretrained):
    """One SentencePiece model cuts each language, and `vocab.json` numbers the pieces of both."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(folder, MARIAN_FILES)
        if self._settings.get("separate_vocabs"):
            raise InputError(f"{folder / SETTINGS}: separate_vocabs is not supported")
        self._source, self._target = (self._processor(name) for name in MARIAN_FILES[:2])
        ids = read_json(folder / "vocab.json")
        if "<unk>" not in ids or not all(isinstance(i, int) for i in ids.values()):
            raise InputError(f"{folder / 'vocab.json'} is damaged: it must number every piece, and <unk>")
        self._set_vocabulary(ids)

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
