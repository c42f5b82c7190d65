"""What the tokenizers of Hugging Face models share: their files, and the settings that name their special tokens."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sentencepiece
from etils import epath

from transformer_jax.errors import InputError
from transformer_jax.reading import parse_json
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import IMPORTED, Conventions
from transformer_jax.tokenizers.languages import language_codes

PIPELINE = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
OLD_SETTINGS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
VOCABULARY = "vocab.json"
MARIAN_FILES = ("source.spm", "target.spm", VOCABULARY)
FAIRSEQ_MODEL = "sentencepiece.bpe.model"
T5_MODEL = "spiece.model"
WORD_PIECES = "vocab.txt"
ADDED_WORDS = "added_tokens.json"
OPTIONAL_FILES = (OLD_SETTINGS, SETTINGS, CHAT_TEMPLATE)
FILES = (PIPELINE, *MARIAN_FILES, FAIRSEQ_MODEL, T5_MODEL, WORD_PIECES, ADDED_WORDS, *OPTIONAL_FILES)

# The settings that name a special token, with the names that it usually has. Older folders leave these to the
# defaults of a class in transformers.
_USUAL_TOKENS = {
    "bos_token": (),
    "eos_token": ("</s>", "<|endoftext|>"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
}
# What `clean_up_tokenization_spaces` removes the spaces from.
_SPACED_PUNCTUATION = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Template(NamedTuple):
    """The special tokens that a tokenizer puts around a single text."""

    before: list[int]
    after: list[int]


class PretrainedTokenizer(Tokenizer):
    """The base of the tokenizers that come with Hugging Face models. A subclass calls `_set_vocabulary` when built.

    Args:
        files: The content of the tokenizer's files, by name.
        folder: Where they are from, for messages.
        conventions: None for a model stored in format 2, which goes on with the special tokens it was trained with.
    """

    knows_every_character = False

    def __init__(self, files: dict[str, bytes], folder: epath.Path, conventions: Conventions | None) -> None:
        self.conventions = conventions
        self._files = files
        self._folder = folder
        self._lacks_cache: dict[tuple[str, bool], bool] = {}
        self._settings: dict[str, Any] = {}
        for name in OLD_SETTINGS, SETTINGS:
            if name in files:
                self._settings |= {key: value for key, value in self._json(name).items() if value is not None}

    def _json(self, name: str) -> dict[str, Any]:
        return parse_json(self._files[name], self._folder / name)

    def _sentencepiece(self, name: str) -> sentencepiece.SentencePieceProcessor:
        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(self._files[name])
        except (RuntimeError, ValueError):
            raise InputError(f"{self._folder / name} is damaged: it is no SentencePiece model") from None
        return processor

    def _numbered_pieces(self) -> dict[str, int]:
        """The content of vocab.json."""
        ids = self._json(VOCABULARY)
        if "<unk>" not in ids or not all(isinstance(i, int) for i in ids.values()):
            raise InputError(f"{self._folder / VOCABULARY} is damaged: it must number every piece, and <unk>")
        return ids

    @property
    def own_files(self) -> dict[str, bytes]:
        """The files that it came from, by name."""
        return dict(self._files)

    @property
    def folder(self) -> epath.Path:
        return self._folder

    @property
    def settings(self) -> dict[str, Any]:
        """The content of tokenizer_config.json."""
        return dict(self._settings)

    @property
    def spellings(self) -> dict[int, str]:
        """The name in the vocabulary file of each token."""
        return dict(self._pieces)

    def spelling(self, token: int) -> str:
        """A token's name in the vocabulary file."""
        return self._pieces[token]

    @property
    def class_name(self) -> str:
        """The tokenizer's class in transformers. Where its own settings name none, the model's config.json does."""
        config = self.conventions.config if self.conventions else {}
        return str(self._settings.get("tokenizer_class", config.get("tokenizer_class", ""))).removesuffix("Fast")

    def _set_vocabulary(
        self, ids: dict[str, int], template: Template | None, special_ids: Collection[int] = ()
    ) -> None:
        """Takes the id of each piece, and finds the special tokens among them."""
        rows = self.conventions.config.get("vocab_size") if self.conventions else None
        if rows is not None and ids.get("<mask>") == rows and rows in special_ids:  # BART's summarisers dropped its row
            ids = {piece: i for piece, i in ids.items() if i != rows}
            special_ids = [i for i in special_ids if i != rows]
        self._ids = ids
        self._pieces = {i: piece for piece, i in ids.items()}
        self.vocab_size = max(ids.values(), default=-1) + 1
        named = {}  # such as {"eos_token": 2}
        for setting in _USUAL_TOKENS:
            if (token_id := self._special_id(setting)) is not None:
                named[setting] = token_id
        self._named = named
        self.mask_id = named.get("mask_token")
        self.special_ids = frozenset({*named.values(), *special_ids})
        self.languages = language_codes(self.class_name, ids, self._settings, self.generation)
        if self.languages:
            self.special_ids |= set(self.languages.ids.values())
            template = None  # it holds whichever language was set when it was saved
        if self.conventions:
            self._set_start_and_end(named, template)
        else:
            self._set_start_and_end_of_format_2(named, template)

    def _special_id(self, setting: str) -> int | None:
        """The id of the token that a setting such as `eos_token` names, or else of the usual one."""
        if token := self._settings.get(setting):
            piece = token.get("content", "") if isinstance(token, dict) else token
            return self._ids.get(piece)
        for piece in _USUAL_TOKENS[setting]:
            if piece in self._ids and self._may_be_special(piece):
                return self._ids[piece]
        return None

    def _may_be_special(self, piece: str) -> bool:
        return piece in self._ids

    def _set_start_and_end(self, named: dict[str, int], template: Template | None) -> None:
        """As in transformers, a text gets the start token that the template adds, and no other."""
        before, after = template or Template([], [])
        if len(before) > 1 or len(after) > 1:
            raise InputError(
                f"{self._folder / PIPELINE}: several special tokens at one end of a text are not supported"
            )
        generation_ends = self._generation_end_ids()

        # The candidates, best first.
        ends = after + [named[setting] for setting in ("eos_token", "sep_token") if setting in named] + generation_ends
        starts = before + [named[setting] for setting in ("bos_token", "cls_token") if setting in named]
        if not ends:
            raise InputError(f"{self._folder / SETTINGS} must name an eos_token that is in the vocabulary")
        self.end_id = ends[0]
        self.start_id = starts[0] if starts else self.end_id
        self._end_ids = tuple(sorted({self.end_id, named.get("eos_token", self.end_id), *generation_ends}))

        self.prompts_need_start = bool(before)
        self.documents_need_start = bool(before)
        self.sources_need_start = bool(before)
        self.sources_need_end = template is None or bool(after)

    def _generation_end_ids(self) -> list[int]:
        """The end tokens in generation_config.json, which gives either one or a list."""
        listed = self.generation.get("eos_token_id", [])
        if not isinstance(listed, list):
            listed = [listed]
        return [token_id for token_id in listed if token_id in self._pieces]

    def _set_start_and_end_of_format_2(self, named: dict[str, int], template: Template | None) -> None:
        start, end = ("cls_token", "sep_token") if "cls_token" in named else ("bos_token", "eos_token")
        if end not in named:
            raise InputError(f"{self._folder / SETTINGS} must name an {end} that is in the vocabulary")
        self.end_id = named[end]
        self.start_id = named.get(start, self.end_id)
        self._end_ids = (self.end_id,)
        added = template.before + template.after if template else []
        self.prompts_need_start = added[:1] == [self.start_id]

    @property
    def end_ids(self) -> tuple[int, ...]:
        return self._end_ids

    @property
    def special_token_names(self) -> dict[str, str]:
        """How the special tokens are spelt, such as `{"eos_token": "</s>"}`."""
        names = {key: self._pieces[token_id] for key, token_id in self._named.items()}
        extra = self._settings.get("extra_special_tokens")
        for key, token in (self._settings | (extra if isinstance(extra, dict) else {})).items():
            if key.endswith("_token") and isinstance(token, str | dict):
                names[key] = token.get("content", "") if isinstance(token, dict) else token
        return names

    @property
    def chat_template(self) -> str | None:
        """The Jinja text of the model's default chat template, if it has one."""
        if CHAT_TEMPLATE in self._files:
            return self._files[CHAT_TEMPLATE].decode(errors="replace")
        template = self._settings.get("chat_template")
        if isinstance(template, list):  # several, each with a name
            by_name = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            template = by_name.get("default")
        return template if isinstance(template, str) else None

    def lacks(self, character: str, targets: bool = False) -> bool:
        if (character, targets) not in self._lacks_cache:
            self._lacks_cache[character, targets] = self._loses(character, targets)
        return self._lacks_cache[character, targets]

    def _loses(self, character: str, targets: bool) -> bool:
        encode = self.encode_targets if targets else self.encode
        [ids] = encode([character])
        if self.unknown_id is not None:
            return self.unknown_id in ids
        [text] = self.decode([ids])
        is_left_out = not text.strip()
        loses_some_bytes = "\ufffd" in text and character != "\ufffd"
        return is_left_out or loses_some_bytes

    def _text_ids(self, ids: Sequence[int]) -> list[int]:
        """The ids that stand for text. A model may have more embeddings than its tokenizer has pieces, as T5 does."""
        return [i for i in map(int, ids) if i in self._pieces and i not in self.special_ids]

    def _clean_up_spaces(self, text: str) -> str:
        if self._settings.get("clean_up_tokenization_spaces"):
            for spaced in _SPACED_PUNCTUATION:
                text = text.replace(spaced, spaced.strip())
        return text

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._pieces.get(int(i), f"<{i}>") for i in ids]

    def files(self) -> dict[str, bytes]:
        return self._files | (self.conventions.files() if self.conventions else {})

    def for_new_run(self) -> Tokenizer:
        conventions = dataclasses.replace(self.conventions or IMPORTED, clean_sources=True)
        return type(self)(self._files, self._folder, conventions)
