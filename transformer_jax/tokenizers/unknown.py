"""Characters that a tokenizer lacks: finding them, naming them, and refusing text that is largely made of them."""

import collections
import logging
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

import numpy as np

from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

MOST_UNKNOWN = 0.25  # a text with a larger share of unknown characters is not trained on or scored
NAMED = 8  # so many of them are named in a message


class Tally:
    """A count of the unknown characters in many texts: sources and documents, or with `targets` the other side."""

    def __init__(self, tokenizer: Tokenizer, targets: bool = False) -> None:
        self.tokenizer = tokenizer
        self.targets = targets
        self.counts: collections.Counter[str] = collections.Counter()
        self.characters = 0  # in all, without spaces
        self.first = ""  # where the first unknown one is

    @property
    def share(self) -> float:
        return min(self.counts.total() / max(self.characters, 1), 1.0)

    def add(self, texts: Sequence[str], where: Callable[[int], str], encoded: Sequence[Collection[int]] = ()) -> None:
        """Counts more texts. `where` names the place of each. Their ids, as `encoded`, save tokenising some again."""
        if self.tokenizer.knows_every_character:
            return
        frequencies = _character_frequencies(texts)
        self.characters += sum(frequencies.values()) - _shared_prefix_characters(texts)
        lacking = "".join(character for character in frequencies if self.tokenizer.lacks(character, self.targets))
        if not lacking:
            return
        pattern = re.compile(f"[{re.escape(lacking)}]")
        for index, text in enumerate(texts):
            if not pattern.search(text) or self._is_known_in_context(text, encoded[index] if encoded else None):
                continue
            for match in pattern.finditer(text):
                if not self._is_accent_of_known_letter(text, match.start()):
                    self.counts[match[0]] += 1
                    self.first = self.first or where(index)

    def _is_known_in_context(self, text: str, ids: Collection[int] | None) -> bool:
        """Whether a text has no unknown token after all. A character may be known only as part of a language tag."""
        if self.tokenizer.unknown_id is None:
            return False
        if ids is None:
            encode = self.tokenizer.encode_targets if self.targets else self.tokenizer.encode
            [ids] = encode([text])
        return self.tokenizer.unknown_id not in ids

    def _is_accent_of_known_letter(self, text: str, position: int) -> bool:
        with_letter = text[max(position - 1, 0) : position + 1]
        return bool(unicodedata.combining(text[position])) and not self.tokenizer.lacks(with_letter, self.targets)

    def describe(self, of: str = "") -> str:
        names = [f"{character!r} ({count:,})" for character, count in self.counts.most_common(NAMED)]
        others = f" and {len(self.counts) - NAMED:,} others" if len(self.counts) > NAMED else ""
        return (
            f"{self.counts.total():,} character(s){of} ({100 * self.share:.3g}%) are unknown to the model's tokenizer, "
            f"the first in {self.first}: {', '.join(names)}{others}"
        )


def _character_frequencies(texts: Sequence[str]) -> dict[str, int]:
    """How often each character but white space occurs. NumPy counts a whole corpus much faster than a Counter."""
    counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), "<u4"))
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts) if not chr(code).isspace()}


def _shared_prefix_characters(texts: Sequence[str]) -> int:
    """The characters in a prefix of all texts, such as T5's "summarize: ", which would water down the share."""
    prefix = "".join(texts[0].partition(": ")[:2]) if texts else ""
    if not prefix.endswith(": ") or not all(text.startswith(prefix) for text in texts):
        return 0
    return len("".join(prefix.split())) * len(texts)


def warn(tokenizer: Tokenizer, texts: Sequence[str], where: Callable[[int], str]) -> None:
    """Logs one warning if the model cannot read some characters of its input."""
    tally = Tally(tokenizer)
    tally.add(texts, where)
    if tally.counts:
        log.warning(tally.describe())
