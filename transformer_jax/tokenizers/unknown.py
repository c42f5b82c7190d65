"""Characters that a tokenizer lacks: finding them, naming them, and refusing text that is largely made of them."""

import collections
import logging
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from transformer_jax.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

MOST_UNKNOWN = 0.25  # a text with a larger share of unknown characters is not trained on or scored
NAMED = 8


class Tally:
    """The unknown characters of many texts: sources and documents, or with `targets` the other side of pairs."""

    def __init__(self, tokenizer: Tokenizer, targets: bool = False) -> None:
        self.tokenizer = tokenizer
        self.targets = targets
        self.counts: collections.Counter[str] = collections.Counter()
        self.characters = 0  # in all, without spaces
        self.first = ""  # where the first unknown one is

    @property
    def share(self) -> float:
        return min(self.counts.total() / max(self.characters, 1), 1.0)

    def add(self, texts: Sequence[str], where: Callable[[int], str], encoded: Sequence[list[int]] = ()) -> None:
        """Whoever has the texts' ids passes them as `encoded`, which saves tokenising some again."""
        tokenizer = self.tokenizer
        if tokenizer.knows_every_character:
            return
        frequencies = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), "<u4"))
        present = [chr(code) for code in np.flatnonzero(frequencies) if not chr(code).isspace()]
        self.characters += int(frequencies[list(map(ord, present))].sum()) - _shared_prefix_characters(texts)
        if not (lacking := "".join(c for c in present if tokenizer.lacks(c, self.targets))):
            return
        pattern = re.compile(f"[{re.escape(lacking)}]")
        encode = tokenizer.encode_targets if self.targets else tokenizer.encode
        for index, text in enumerate(texts):
            if not pattern.search(text):
                continue
            # What is unknown alone may be known in its place: in a language tag, or as an accent after its letter.
            if tokenizer.unknown_id is not None:
                [ids] = [encoded[index]] if encoded else encode([text])
                if tokenizer.unknown_id not in ids:
                    continue
            for found in pattern.finditer(text):
                with_letter = text[max(found.start() - 1, 0) : found.end()]
                if not unicodedata.combining(found[0]) or tokenizer.lacks(with_letter, self.targets):
                    self.counts[found[0]] += 1
                    self.first = self.first or where(index)

    def describe(self, of: str = "") -> str:
        names = [f"{character!r} ({count:,})" for character, count in self.counts.most_common(NAMED)]
        others = f" and {len(self.counts) - NAMED:,} others" if len(self.counts) > NAMED else ""
        return (
            f"{self.counts.total():,} character(s){of} ({100 * self.share:.3g}%) are unknown to the model's tokenizer, "
            f"the first in {self.first}: {', '.join(names)}{others}"
        )


def _shared_prefix_characters(texts: Sequence[str]) -> int:
    """A task's prefix, such as T5's "summarize: ", would water down the share of unknown characters after it."""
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
