"""The direction of a translation: the languages that a user or a model chose, as the tokens that frame a pair."""

import dataclasses
import difflib
from collections.abc import Collection

from transformer_jax.errors import InputError
from transformer_jax.tokenizers.base import Tokenizer
from transformer_jax.tokenizers.conventions import Conventions
from transformer_jax.tokenizers.languages import TAG, Languages

NAMED_LANGUAGES = 5  # at most this many are listed in a message
_HOW_TO_CHOOSE = "--{side}-language, {side}_language= in Python, or data.{side}_language in training"


@dataclasses.dataclass(frozen=True)
class Direction:
    """A source and a target language, and where they go. A model without language tokens has the empty one."""

    languages: Languages | None = None
    source: str = ""
    target: str = ""

    @property
    def keeps_language(self) -> bool:
        """Whether the output is in the input's language, as a summary is."""
        return bool(self.source) and self.source == self.target

    @property
    def start_token(self) -> int | None:
        """The decoder's first input, if that names the target language."""
        return self._target_token("decoder_start")

    @property
    def first_output(self) -> int | None:
        """The first token of every target, if that names its language."""
        return self._target_token("first_output")

    def _target_token(self, place: str) -> int | None:
        if self.languages and self.target and self.languages.target_place == place:
            return self.languages.ids[self.target]
        return None

    def frame_source(self, source: list[int]) -> list[int]:
        """A source that has its end token, with a language token. A tag that was written in its text stays."""
        if not self.languages:
            return source
        ids = self.languages.ids
        if self.languages.source_place == "before":
            return [ids[self.source], *source]
        if self.languages.source_place == "after":
            return [*source, ids[self.source]]
        has_tag = bool(source) and source[0] in ids.values()
        return [ids[self.target], *source] if self.target and not has_tag else source

    def frame_target(self, target: list[int]) -> list[int]:
        return target if self.first_output is None else [self.first_output, *target]

    def check_tag(self, source: str, where: str) -> None:
        """Refuses a source for a model that needs a tag, if it has an unknown one, or none and gets none."""
        languages = self.languages
        if not (languages and languages.target_place == "tag" and languages.needs_target):
            return
        if written := TAG.match(source):
            _require_known(written[1], languages.ids, f"{where}: the target language")
        elif source.strip() and not self.target:
            example = next(iter(languages.ids))
            raise InputError(f"{where}: {_missing('target', languages)}. Or start the line with a tag: >>{example}<<")


def choose_direction(tokenizer: Tokenizer, source: str = "", target: str = "") -> Direction:
    """The direction with these languages, or else those of the model's last training, or else those of its files."""
    languages = tokenizer.languages
    if languages is None:
        if source or target:
            raise InputError(
                f"this model has no language tokens, so it cannot be told {source or target!r}: "
                "leave out the source and target language"
            )
        return Direction()

    trained = tokenizer.conventions or Conventions()
    source = source or trained.source_language or languages.default_source
    target = target or trained.target_language or languages.default_target
    if languages.source_place is None and source:
        raise InputError(f"this model takes only a target language: leave out the source language {source!r}")
    chosen = {"target": target, "source": source}
    for side, name in chosen.items():
        if name:
            _require_known(name, languages.ids, f"the {side} language")
    for side, name in chosen.items():
        if not name and languages.target_place != "tag":  # a tag may still come with each source
            raise InputError(_missing(side, languages))
    return Direction(languages, source, target)


def trained_direction(tokenizer: Tokenizer) -> Direction:
    """The direction that a model was fine-tuned in here, or the empty one."""
    trained = tokenizer.conventions
    return choose_direction(tokenizer) if trained and trained.target_language else Direction()


def with_own_languages(tokenizer: Tokenizer, source: str, target: str) -> Tokenizer:
    """The tokenizer of a run that trains in this direction. It carries the languages into the run and its exports."""
    direction = choose_direction(tokenizer, source, target)
    if not direction.target:
        return tokenizer
    return tokenizer.with_conventions(source_language=direction.source, target_language=direction.target)


def _missing(side: str, languages: Languages) -> str:
    examples = ", ".join(list(languages.ids)[:NAMED_LANGUAGES])
    return (
        f"this model knows {len(languages.ids)} languages, such as {examples}, and has no {side} language of its own: "
        f"choose one with {_HOW_TO_CHOOSE.format(side=side)}"
    )


def _require_known(name: str, known: Collection[str], role: str) -> None:
    if name not in known:
        nearest = ", ".join(_nearest(name, known))
        raise InputError(f"{role} {name!r} is not among this model's {len(known)}. The nearest are {nearest}")


def _nearest(name: str, known: Collection[str]) -> list[str]:
    """The likeliest meanings of a name. Codes for one language start alike in every scheme: de, de_DE, deu_Latn."""
    wanted = name.strip("<>_ ").lower()

    def likeness(code: str) -> tuple[bool, float]:
        code = code.lower()
        return code[:2] == wanted[:2], difflib.SequenceMatcher(None, wanted, code).ratio()

    return sorted(known, key=likeness, reverse=True)[:NAMED_LANGUAGES]
